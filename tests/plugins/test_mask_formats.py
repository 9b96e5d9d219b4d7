"""Mask decoding across file encodings and dataset conventions."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from ppap_framework import InputError, Map, PPAPWarning
from ppap_plugins.tasks.segmentation import conventions, masks
from ppap_plugins.tasks.segmentation.conventions import IGNORED, UNLISTED

VOC = [f"class {index}" for index in range(21)]
ADE = ["wall", "building, edifice", "sky", *map(str, range(3, 150))]
CITY = ["road", "sidewalk", "building", *map(str, range(3, 19))]

# The teacher's names, the colors of four regions, the keywords, and the regions' classes.
MASKS = {
    "voc": (VOC, [(0, 0, 0), (192, 128, 128), (192, 0, 128), (224, 224, 192)], {}, [0, 15, 13, -1]),
    "voc in gray": (VOC, [(0, 0, 0), (128, 128, 128), (0, 0, 0), (128, 128, 128)], {}, [0, 7, 0, 7]),
    "ade20k": (ADE, [(120, 120, 120), (6, 230, 230), (204, 70, 3), (0, 0, 0)], {}, [0, 2, 19, -1]),
    "cityscapes": (CITY, [(128, 64, 128), (70, 130, 180), (0, 0, 142), (81, 0, 81)], {}, [0, 10, 13, -1]),
    "named colors": (
        VOC,
        [(0, 0, 0), (255, 255, 255), (255, 0, 0), (20, 90, 200)],
        {"classes": {255: 13, "#ff0000": 4}},
        [-2, 13, 4, -2],
    ),
    "named levels": (VOC, [0, 255, 128, 60], {"classes": {255: 13, "128": 4, 0: 0}}, [0, 13, 4, -2]),
    "numbers": (VOC, [0, 15, 7, 255], {}, [0, 15, 7, -1]),
}
ENCODERS = {
    "rgb.png": lambda image, path: image.convert("RGB").save(path),
    "quantized.png": lambda image, path: (
        image.convert("RGB").quantize(256, Image.Quantize.MEDIANCUT).save(path, optimize=True)
    ),
    "web.png": lambda image, path: image.convert("P").save(path),
    "plain.gif": lambda image, path: image.save(path),
    "fine.jpg": lambda image, path: image.save(path, quality=95),
    "default.jpg": lambda image, path: image.save(path),
    "lossy.webp": lambda image, path: image.save(path),
    "lossless.webp": lambda image, path: image.save(path, lossless=True),
    "shrunk.png": lambda image, path: image.resize((150, 150), Image.Resampling.LANCZOS).save(path),
    "enlarged.png": lambda image, path: image.resize((400, 400), Image.Resampling.BILINEAR).save(path),
}


def create_regions():
    image = Image.new("L", (192, 192))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 192, 44), fill=1)
    draw.ellipse((40, 25, 150, 160), fill=2)
    draw.polygon([(5, 188), (90, 110), (120, 188)], fill=3)
    return np.array(image)


def read_classes(source, names=VOC, size=(64, 64), **options):
    return masks.read_mask(Map(source, **options), names, size)[0][0].numpy()


def create_stripes(values, dtype="uint8"):
    return np.array([values], dtype).repeat(4, 0).repeat(4, 1)


def read_stripes(source, names=VOC, count=3, **options):
    return read_classes(source, names, (1, count), **options)[0].tolist()


@pytest.mark.parametrize("file_name", ENCODERS)
@pytest.mark.parametrize("mask", MASKS)
def test_classes_are_independent_of_encoding(tmp_path, mask, file_name):
    names, colors, options, classes = MASKS[mask]
    ENCODERS[file_name](Image.fromarray(np.array(colors, "uint8")[create_regions()]), tmp_path / file_name)
    if (mask, file_name) == ("numbers", "lossy.webp"):  # Lossy WebP has 220 luma levels for 256 values.
        with pytest.raises(InputError, match="too compressed"):
            read_classes(tmp_path / file_name)
        return
    actual, expected = (
        read_classes(tmp_path / file_name, names, **options),
        np.array(classes)[create_regions()[1::3, 1::3]],
    )
    assert set(actual.flat) == set(classes) and (actual == expected).mean() > 0.96


def test_lossless_mask_preserves_every_pixel():
    noise = np.random.default_rng(0).integers(0, 21, (64, 64))
    thin = np.where(create_regions()[::3, ::3] == 2, 15, 0)
    thin[:, 5], thin[40], thin[9, 9] = 7, 3, 20
    for indices in (noise, thin):
        assert np.array_equal(read_classes(indices), indices)
        assert np.array_equal(
            read_classes(conventions.create_palette(21).numpy().astype("uint8")[indices]), indices
        )


@pytest.mark.parametrize(
    "names, file, values, options, classes",
    [
        (ADE, "a.png", [0, 1, 3], {}, [-1, 0, 2]),
        (ADE, "a.png", [150, 255, 3], {}, [149, -1, 2]),
        (ADE, "a.png", [0, 255, 3], {"convention": "indices"}, [0, -1, 3]),
        (list(map(str, range(150))), "a.png", [0, 1, 3], {"convention": "ade20k"}, [-1, 0, 2]),
        (CITY, "a.png", [7, 26, 4], {}, [0, 13, -1]),
        (CITY, "a.png", [0, 13, 255], {}, [0, 13, -1]),
        (CITY, "a.png", [0, 13, 10], {}, [0, 13, 10]),
        (CITY, "a_gtFine_labelIds.png", [7, 8, 11], {}, [0, 1, 2]),
        (CITY, "a_gtFine_labelTrainIds.png", [7, 8, 11], {}, [7, 8, 11]),
        (CITY, "a.png", [7, 8, 11], {"convention": "cityscapes"}, [0, 1, 2]),
    ],
)
def test_label_values_follow_teacher_dataset(tmp_path, names, file, values, options, classes):
    Image.fromarray(create_stripes(values)).save(tmp_path / file)
    assert read_stripes(tmp_path / file, names, **options) == classes


def test_ade20k_array_requires_convention():
    with pytest.raises(InputError, match="is ambiguous"):
        read_stripes(create_stripes([0, 1, 3]), ADE)
    assert read_stripes(create_stripes([0, 1, 3]), ADE, convention="indices") == [0, 1, 3]


@pytest.mark.parametrize(
    "values, dtype", [([0, 1, 1], "uint8"), ([0, 1, 1], "bool"), ([0, 1, 255], "uint16")]
)
def test_binary_mask_requires_classes_unless_teacher_has_two(values, dtype):
    mask = create_stripes(values, dtype)
    with pytest.raises(InputError, match=r"classes=\{1: NAME\}"):
        read_classes(mask)
    assert read_stripes(mask, classes={1: 13})[:2] == [UNLISTED, 13]
    assert read_stripes(mask, convention="indices")[:2] == [0, 1]
    assert read_stripes(mask, ["not horse", "horse"])[:2] == [0, 1]


@pytest.mark.parametrize(
    "values, options, expected",
    [
        ([0, 7, 255], {"classes": {7: 3}}, [UNLISTED, 3, IGNORED]),
        ([0, 7, 255], {"classes": {7: 3}, "ignore": 0}, [IGNORED, 3, UNLISTED]),
        ([0, 255, 255], {"classes": {0: 3}}, [3, UNLISTED, UNLISTED]),
        ([(255, 0, 0), (255, 255, 255), (224, 224, 192)], {"classes": {"red": 3}}, [3, UNLISTED, IGNORED]),
    ],
)
def test_unlisted_pixels_differ_from_void_pixels(values, options, expected):
    assert read_stripes(create_stripes(values), **options) == expected


@pytest.mark.parametrize("names, values", [(CITY, [7, 8, 11]), (ADE, [0, 255, 3])])
def test_ambiguous_label_values_raise_input_error(names, values):
    with pytest.raises(InputError, match="is ambiguous"):
        read_classes(Image.fromarray(create_stripes(values)), names)


@pytest.mark.parametrize("void, dtype", [(255, "uint8"), (65535, "uint16"), (-1, "int8"), (-100, "int64")])
def test_void_value_is_ignored(void, dtype):
    assert read_stripes(create_stripes([0, void, 3], dtype)) == [0, -1, 3]


def test_custom_palette_indices_require_ordered_palette(tmp_path):
    image = Image.fromarray(create_stripes([0, 13, 4])).convert("P")
    image.putpalette(np.random.default_rng(0).integers(0, 256, 63).tolist())
    assert read_stripes(image) == [0, 13, 4]
    image.save(tmp_path / "optimized.gif")
    with pytest.raises(InputError, match="Name its class"):
        read_classes(tmp_path / "optimized.gif")
    assert read_stripes(tmp_path / "optimized.gif", convention="indices") == [0, 2, 1]


def test_integer_key_is_invariant_to_palette_order():
    colors = Image.fromarray(
        conventions.create_palette(21).numpy().astype("uint8")[create_stripes([0, 13, 1])]
    )
    for image in (colors, colors.quantize(3)):
        assert read_stripes(image, classes={13: 2, 1: 5}) == [-2, 2, 5]


def test_float_and_16_bit_colors_are_supported():
    colors = conventions.create_palette(21).numpy()[create_stripes([0, 13, 1])]
    for source in (torch.tensor(colors / 255).permute(2, 0, 1), (colors * 257).astype("uint16")):
        assert read_stripes(source) == [0, 13, 1]


def test_absent_key_raises_only_beside_unlisted_region():
    assert read_stripes(create_stripes([0, 9, 9]), classes={9: 1, 20: 2}) == [-2, 1, 1]
    with pytest.raises(InputError, match=r"no pixel .* 20\. It has .*21"):
        read_classes(create_stripes([0, 9, 21]), classes={9: 1, 20: 2})


def test_a_declared_label_offset_shifts_the_values_of_a_file(tmp_path):
    values = np.repeat(np.array([[0, 1, 2]], "uint8"), 8, 1).repeat(24, 0)
    Image.fromarray(values).save(path := tmp_path / "mask.png")

    def read_row(source, **options):
        return masks.read_mask(Map(source, **options), VOC, (3, 3), label_offset=1)[0][0, 0].tolist()

    with pytest.warns(PPAPWarning, match="class indices from 1"):
        assert read_row(path) == [IGNORED, 0, 1]
    assert read_row(path, convention="indices") == read_row(path, assume_indices=True) == [0, 1, 2]
    with pytest.raises(InputError, match='convention="one_based"'):
        read_row(values)
    assert read_row(values, convention="one_based") == [IGNORED, 0, 1]
