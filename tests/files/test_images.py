import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from ppap_framework import InputError, PPAPWarning
from ppap_framework.files import images, raster

PIXELS_16_BIT = np.arange(1000, 1048, dtype="uint16").reshape(6, 8)


def encode_16_bit_png(pixels):
    """Pillow cannot write a 16-bit PNG with several channels."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = pixels.astype(">u2").view("uint8").reshape(height, -1)
    previous_rows = np.vstack([rows[:1] * 0, rows[:-1]])
    data = zlib.compress(b"".join(b"\2" + row.tobytes() for row in rows - previous_rows))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize("color_channels, alpha_channels", [(3, 0), (3, 1), (1, 1)])
def test_multichannel_png_keeps_16_bits(tmp_path, color_channels, alpha_channels):
    pixels = np.dstack(
        [PIXELS_16_BIT] * color_channels + [np.full_like(PIXELS_16_BIT, 65535)] * alpha_channels
    )
    (tmp_path / "deep.png").write_bytes(encode_16_bit_png(pixels))
    actual = images.read_raster(tmp_path / "deep.png")
    assert actual.is_grayscale and actual.white == 65535
    assert np.array_equal(actual.apply_alpha_mask(actual.values)[0], PIXELS_16_BIT)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("mode", ["RGB", "P", "I;16", "array"])
def test_downsampling_a_large_source_preserves_nearest_neighbor_pixels(
    tmp_path, monkeypatch, mode, orientation
):
    source = np.random.default_rng(0).integers(0, 256, (250, 410), "uint8")
    if mode != "array":
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(source).convert(mode).save(source := tmp_path / "huge.png", exif=exif)
    full_size = images.read_raster(source)
    monkeypatch.setattr(raster, "WORKING_PIXELS", 5000)
    downsampled = images.read_raster(source, (10, 6))
    assert downsampled.values[0].numel() <= 5000
    assert torch.equal(
        *(
            images.center_crop_and_resize(decoded.values, (10, 6), "nearest")
            for decoded in (full_size, downsampled)
        )
    )


def test_large_photo_is_downsampled_by_averaging(monkeypatch):
    monkeypatch.setattr(raster, "WORKING_PIXELS", 100)
    checkerboard = Image.fromarray((np.indices((180, 180)).sum(0) % 2 * 255).astype("uint8"))
    assert (images.photo(checkerboard, (6, 6)) - 0.5).abs().max() < 0.01


def test_icc_profile_is_applied_to_photos_only(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    Image.new("RGBA", (4, 4), (255, 0, 0, 255)).save(tmp_path / "blue.png", icc_profile=swapped)
    assert images.photo(tmp_path / "blue.png", (1, 1)).flatten().tolist() == pytest.approx(
        [0, 0, 1], abs=0.02
    )
    assert images.read_raster(tmp_path / "blue.png").values[:, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("profile", [None, b"damaged"])
def test_cmyk_without_a_valid_profile_is_converted_directly(tmp_path, recwarn, profile):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "red.jpg", icc_profile=profile)
    assert images.photo(tmp_path / "red.jpg", (1, 1)).flatten().tolist() == pytest.approx([1, 0, 0], abs=0.02)
    assert any("ICC profile" in str(warning.message) for warning in recwarn) == bool(profile)


def test_weight_mask_is_independent_of_the_encoding(tmp_path):
    mask = np.zeros((64, 64), "uint8")
    mask[12:36, 20:44] = 255
    Image.fromarray(mask).save(tmp_path / "mask.jpg")
    expected = images.read_weight_mask(mask, (16, 16))
    assert expected[0, 6, 8] == 1 and expected[0, 0, 0] == 0
    black_on_transparent = np.dstack([255 - mask] * 3 + [mask])
    for source in (mask > 0, tmp_path / "mask.jpg", black_on_transparent, np.dstack([mask] * 4)):
        actual = images.read_weight_mask(source, (16, 16))
        assert torch.equal(actual > 0, expected > 0) and (actual - expected).abs().max() < 0.05
    with pytest.raises(InputError, match="entirely black"):
        images.read_weight_mask(mask * 0, (16, 16))


def test_image_discovery_warns_about_skipped_entries(tmp_path):
    directory, external, red = tmp_path / "photos", tmp_path / "external", Image.new("RGB", (16, 16), "red")
    (directory / "real").mkdir(parents=True)
    external.mkdir()
    for path in (directory / "a.JPG", directory / "b.tga", directory / "real" / "c.jp2", external / "d.png"):
        red.save(path)
    red.save(directory / "download", "PNG")
    heic = io.BytesIO()
    pillow_heif.from_pillow(red).save(heic)
    (directory / "e.HEIC").write_bytes(heic.getvalue())
    (directory / "notes.txt").write_text("a red square")
    links = {"far": external, "f.png": external / "d.png", "gone.png": "nowhere", "self.png": "self.png"}
    for name, target in (links | {"real/loop": directory, "up": tmp_path, "alias": "real"}).items():
        (directory / name).symlink_to(target)

    with pytest.warns(PPAPWarning) as warnings:
        actual = images.files_under(directory)
    names = ["a.JPG", "b.tga", "download", "e.HEIC", "f.png", "far/d.png", "real/c.jp2"]
    assert actual == [directory / name for name in names]
    for path in actual:
        assert images.photo(path, (1, 1)).flatten().tolist() == pytest.approx([1, 0, 0], abs=0.03)
    message = str(warnings[0].message)
    assert all(part in message for part in ("notes.txt", "2 broken links", "3 cyclic or duplicate links"))
