from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework import Map, Photo
from ppap_framework.files import images

BRIGHT = {"near": "bright"}
DISPARITY = np.linspace(0.2, 1, 16)[:, None] * np.linspace(0.5, 1, 16)


@pytest.fixture(scope="module")
def teacher():
    return toys.create_teacher("depth", toys.create_convnet(1))


def read_target(teacher, value):
    return teacher.task.make_target(value, teacher)


def compute_loss(teacher, value):
    prediction = torch.tensor(DISPARITY, dtype=torch.float32)[None, None]
    return float(teacher.task.guidance_loss(prediction, read_target(teacher, value)[None]))


@pytest.mark.parametrize(
    "name, values, options",
    [
        ("8.png", (DISPARITY * 255).astype("uint8"), {}),
        ("rgb.png", (DISPARITY[..., None].repeat(3, 2) * 255).astype("uint8"), {}),
        ("16.PNG", (DISPARITY * 65535).astype("uint16"), BRIGHT),
        ("16.tiff", (DISPARITY * 300).astype("uint16"), BRIGHT),
        ("float.tif", (DISPARITY * 40 - 7).astype("float32"), BRIGHT),
        ("tiny.npy", DISPARITY * 1e-6, BRIGHT),
        ("large.npy", DISPARITY.repeat(9, 0).repeat(9, 1)[..., None], BRIGHT),
        ("wide.npy", np.pad(DISPARITY, ((0, 0), (5, 5))), BRIGHT),
        ("dark.png", (255 - DISPARITY * 255).astype("uint8"), {"near": "dark"}),
        ("millimeters.png", (1000 / DISPARITY).astype("uint16"), {"metric": True}),
    ],
)
def test_target_is_independent_of_format_and_units(teacher, tmp_path, name, values, options):
    if name.endswith("npy"):
        np.save(tmp_path / name, values)
    else:
        Image.fromarray(values).save(tmp_path / name)
    assert compute_loss(teacher, Map(tmp_path / name, **options)) < 0.03
    assert compute_loss(teacher, Map(DISPARITY[::-1])) > 1


def test_high_precision_map_requires_direction(teacher, tmp_path):
    millimeters = (1000 / DISPARITY).astype("uint16")
    Image.fromarray(millimeters).save(tmp_path / "sensor.png")
    Image.fromarray(DISPARITY.astype("float32")).save(tmp_path / "float.tif")
    np.save(tmp_path / "float.npy", DISPARITY)
    for source in (*tmp_path.glob("*.*"), millimeters, torch.tensor(1 / DISPARITY)):
        for value in (source, Map(source), Map(source, invalid=0)):
            with pytest.raises(ppap.InputError, match=r'metric=True.*near="dark".*near="bright"'):
                read_target(teacher, value)


def test_invalid_pixels_are_ignored(teacher):
    missing = np.zeros((16, 16), bool)
    missing[3:9, 2:6] = True
    alpha = Image.fromarray(
        np.dstack([np.where(missing, 9, DISPARITY * 255), ~missing * 255]).astype("uint8")
    )
    for value in (
        Map(np.where(missing, np.nan, DISPARITY)),
        Map(torch.tensor(np.where(missing, np.inf, DISPARITY))),
        Map(np.where(missing, -1, DISPARITY), near="bright", invalid=-1),
        Map(np.where(missing, 0, 1 / DISPARITY), metric=True),
        Map(alpha),
    ):
        assert (
            np.array_equal(read_target(teacher, value)[0].isnan(), missing)
            and compute_loss(teacher, value) < 0.03
        )


def test_exif_orientation_is_applied(teacher, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(DISPARITY * 255).astype("uint8")).save(
        tmp_path / "rotated.jpg", exif=exif, quality=100
    )
    assert compute_loss(teacher, Map(tmp_path / "rotated.jpg")) < 0.03


def test_inferred_target_type_is_logged(teacher, read_log):
    assert compute_loss(teacher, DISPARITY) < 0.01 and "near is bright" in read_log()
    color = toys.get_component_images(16)[0]
    assert torch.equal(read_target(teacher, color), teacher.look(color)) and "as a photo" in read_log()
    assert torch.equal(read_target(teacher, Photo(DISPARITY)), teacher.look(DISPARITY)) and not read_log()


@pytest.mark.parametrize(
    "value, message",
    [
        (Map(toys.get_component_images()[0]), "has color"),
        (Map(np.full((4, 4), np.nan)), "no usable depth"),
        (Map(np.ones((4, 4))), "no usable depth"),
        (Map(DISPARITY, near="far"), "near"),
        (Map(DISPARITY, naer="dark"), "near"),
        (Map(np.broadcast_to(np.uint8(0), (10**4, 10**4))), "limit"),
        (np.zeros((2, 3, 8, 8)), "shaped"),
        (3, "Expected an image"),
    ],
)
def test_invalid_target_raises_input_error(teacher, value, message):
    with pytest.raises(ppap.InputError, match=message):
        read_target(teacher, value)


def test_plain_absolute_loss_preserves_units():
    teacher = toys.create_teacher("depth", toys.create_convnet(1), compare="plain", error="absolute")
    assert compute_loss(teacher, Map(DISPARITY + 2, **BRIGHT)) == pytest.approx(2)


SKY = np.zeros((16, 16), bool)
SKY[:4] = True
MILLIMETERS = (3000 - 1000 * DISPARITY).round()


@pytest.mark.parametrize("options", [{"near": "dark"}, {"metric": True}])
@pytest.mark.parametrize("far, dtype", [(1e10, "float32"), (1e300, "float64"), (65535, "uint16")])
def test_infinity_sentinels_give_equal_far_background(teacher, options, far, dtype):
    target = read_target(teacher, Map(np.where(SKY, far, MILLIMETERS).astype(dtype), **options))[0]
    assert torch.equal(target, read_target(teacher, Map(np.where(SKY, np.inf, MILLIMETERS), **options))[0])
    scene = target[4:]
    assert target[:4].max() < scene.min() and scene.max() - scene.min() > 0.2 * target.max()
    assert np.corrcoef(scene.flatten(), DISPARITY[4:].flatten())[0, 1] > 0.99


@pytest.mark.parametrize(
    "value",
    [
        Map(np.where(SKY, 1e10, DISPARITY), **BRIGHT),
        Map(np.where(SKY, -9999, DISPARITY), **BRIGHT),
        Map(np.where(SKY, 0, MILLIMETERS).astype("uint16"), near="dark"),
        Map(np.where(SKY, 65535, MILLIMETERS).astype("uint16"), metric=True, invalid=65535),
        Map(np.where(SKY, np.inf, MILLIMETERS), metric=True, invalid=np.inf),
    ],
)
def test_missing_value_sentinels_become_nan(teacher, value):
    assert np.array_equal(read_target(teacher, value)[0].isnan(), SKY) and compute_loss(teacher, value) < 0.1


def test_constant_region_is_not_a_sentinel(teacher):
    values = np.where(SKY, 255, DISPARITY * 20).astype("uint8")
    assert np.array_equal(read_target(teacher, Map(values))[0], values)
    assert np.array_equal(read_target(teacher, Map(values.astype("uint16") * 257, **BRIGHT))[0] / 257, values)
    assert np.array_equal(read_target(teacher, Map(values, near="dark"))[0], 255 - values)
    assert (
        read_target(teacher, Map(np.where(SKY, 0, MILLIMETERS), near="dark", invalid=None)).isfinite().all()
    )


@pytest.mark.parametrize("name", ["depth.jpg", "depth.webp"])
@pytest.mark.parametrize("options", [{"invalid": 0}, {"metric": True}, {"near": "dark"}])
def test_lossy_map_with_missing_values_matches_lossless_map(teacher, tmp_path, name, options):
    values = np.array(Image.fromarray((80 + 170 * DISPARITY).astype("uint8")).resize((128, 128)))
    rows, columns = np.mgrid[:128, :128]
    values[np.hypot(rows - 50, columns - 70) < 27] = 0
    Image.fromarray(values).convert("RGB").save(tmp_path / name)
    actual, expected = (
        read_target(teacher, Map(tmp_path / name, **options)),
        read_target(teacher, Map(values, **options)),
    )
    assert (actual.isnan() == expected.isnan()).float().mean() > 0.95 and actual[0, 6, 8].isnan()
    assert (actual - expected).nan_to_num(0).abs().max() < 0.05 * expected.nan_to_num(0).max()


def test_photo_is_read_once_per_run(tmp_path):
    path, settings = (
        tmp_path / "photo.png",
        toys.create_arguments(backbone=toys.create_convnet(1), **toys.MINIMAL_SETTINGS),
    )
    for image in toys.get_component_images()[:2]:
        images.to_pil(image).save(path)
        with patch.object(images, "photo", wraps=images.photo) as photo:
            (guide,) = ppap.run("depth", Photo(path), n=1, **settings).run.resolved
        assert photo.call_count == 1
        assert torch.equal(guide.targets[0], guide.teacher.look(Image.open(path)))
