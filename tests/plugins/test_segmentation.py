import numpy as np
import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework import Map
from ppap_plugins.tasks.segmentation import regions
from ppap_plugins.tasks.segmentation.conventions import create_palette

CLASSES = np.full((16, 16), 255, np.uint8)
CLASSES[:8], CLASSES[8:, :8] = 4, 1
COLORS = create_palette(256).numpy().astype("uint8")


@pytest.fixture(scope="module")
def teacher():
    return toys.create_teacher("segmentation", toys.create_convnet(6), labels=toys.CLASS_NAMES)


def read_classes(teacher, value):
    target = teacher.task.make_target(value, teacher)
    return target.nan_to_num(0).argmax(0).where(target.amax(0) == 0, 255).numpy()


def create_palette_image():
    image = Image.fromarray(CLASSES).convert("P")
    image.putpalette(COLORS.tobytes())
    return image


@pytest.mark.parametrize(
    "image, options",
    [
        (Image.fromarray(CLASSES), {}),
        (Image.fromarray(CLASSES.repeat(7, 0).repeat(7, 1)), {}),
        (create_palette_image(), {}),
        (create_palette_image(), {"classes": {"#000080": "dog", 1: "bee"}}),
        (Image.fromarray(COLORS[CLASSES]), {}),
        (Image.fromarray(COLORS[CLASSES]), {"classes": {(0, 0, 128): "DOG", "maroon": 1}}),
        (Image.fromarray(np.where(CLASSES == 255, 9, CLASSES).astype("uint16")), {"ignore": 9}),
        (Image.fromarray(np.dstack([CLASSES % 255, (CLASSES != 255) * 255]).astype("uint8")), {}),
        (
            Image.fromarray(np.choose(CLASSES % 5, [0, 128, 0, 0, 255]).astype("uint8")),
            {"classes": {"255": "dog", 128: "bee"}},
        ),
    ],
)
def test_mask_target_is_independent_of_file_format(teacher, tmp_path, image, options):
    image.save(tmp_path / "mask.png")
    assert np.array_equal(read_classes(teacher, Map(tmp_path / "mask.png", **options)), CLASSES)


def test_arrays_and_palette_images_are_read_as_masks(teacher):
    for value in (CLASSES, torch.tensor(CLASSES).long(), create_palette_image()):
        assert np.array_equal(read_classes(teacher, value), CLASSES)


@pytest.mark.parametrize(
    "value, message",
    [
        (Map(CLASSES + 9), "value 13"),
        (Map(np.dstack([CLASSES % 255, 0 * CLASSES, 0 * CLASSES])), "#040000"),
        (Map(CLASSES / 3), "non-integer"),
        (Map(COLORS[CLASSES] + 20), "#141494"),
        (Map(CLASSES, classes={4: "wolf"}), "no class"),
        (Map(CLASSES, classes={7: "dog"}), "no pixel"),
        (Map(CLASSES, classes={"reddish": "dog"}), "neither"),
        (Map(CLASSES, classes={4: "dog"}, ignore=4), "both"),
        (Map(CLASSES | 255), "Every pixel"),
        (Map((CLASSES == 4).astype("uint8") * 255), "black and white"),
    ],
)
def test_invalid_mask_raises_input_error(teacher, value, message):
    with pytest.raises(ppap.InputError, match=message):
        read_classes(teacher, value)


def test_ignored_pixels_have_zero_gradient(teacher):
    output = torch.randn(1, 6, 16, 16, requires_grad=True)
    teacher.task.guidance_loss(output, teacher.task.make_target(CLASSES, teacher)[None]).backward()
    assert np.array_equal(output.grad[0].argmin(0).where(output.grad[0].any(0), 255), CLASSES)


def test_compare_logits_is_l1_loss():
    teacher = toys.create_teacher("segmentation", toys.create_convnet(6), compare="logits")
    target = teacher.task.make_target(toys.get_component_images(16)[0], teacher)[None]
    assert float(teacher.task.guidance_loss(target + 2, target)) == pytest.approx(2)


SQUARE = np.zeros((16, 16), np.uint8)
SQUARE[4:12, 4:12] = 1


def create_segmenter(labels, **options):
    return toys.create_teacher("segmentation", toys.create_convnet(len(labels)), labels=labels, **options)


def create_output(teacher, indices):
    one_hot = torch.nn.functional.one_hot(torch.tensor(indices).long(), teacher.shape[0])
    logits = 12.0 * one_hot.permute(2, 0, 1)[None]
    return regions.factorize_logits(logits) if teacher.task.is_factorized else logits


def compute_iou(teacher, indices, value):
    target = teacher.task.make_target(value, teacher)[None]
    return teacher.task.agreement(create_output(teacher, indices), target).item()


@pytest.mark.parametrize(
    "labels, options, background, horse",
    [
        (["background", "horse", "ship"], {}, 0, 1),
        (["Hintergrund", "horse", "ship"], {}, 0, 1),
        (["horse", "ship", "_background_"], {}, 2, 0),
        (["horse", "ship", "other"], {"background": "other"}, 2, 0),
        (["horse"], {}, 0, 1),
        (["void", "pony", "ship"], {"groups": {"horse": ["pony"], "ship": ["ship"]}}, 2, 0),
    ],
)
def test_iou_counts_false_positives_for_any_background_name(labels, options, background, horse):
    teacher = create_segmenter(labels, **options)
    expected = np.where(SQUARE, horse, background)
    for mask in (Map(255 * SQUARE, classes={255: "horse"}), Map(expected, convention="indices")):
        assert compute_iou(teacher, expected, mask) == 1
        assert compute_iou(teacher, np.full_like(SQUARE, horse), mask) == 0.25
        assert compute_iou(teacher, np.full_like(SQUARE, background), mask) == 0
        assert compute_iou(teacher, np.roll(expected, 4, 1), mask) == pytest.approx(1 / 3)


@pytest.mark.parametrize("labels", [["horse", "ship"], ["horse", "ship", "dog"]])
def test_listed_class_0_is_foreground(labels):
    mask = Map(SQUARE, classes={1: "horse"})
    assert compute_iou(create_segmenter(labels), np.zeros_like(SQUARE), mask) == 0.25


def test_iou_without_background_is_mean_over_target_classes():
    teacher = create_segmenter(["sky", "sea", "land"], background=False)
    assert compute_iou(teacher, np.zeros_like(SQUARE), Map(2 * SQUARE)) == (0.75 + 0) / 2


def test_empty_prediction_matches_empty_target():
    empty = np.zeros_like(SQUARE)
    assert compute_iou(create_segmenter(["background", "horse", "ship"]), empty, Map(empty)) == 1


@pytest.mark.parametrize("compare", ["regions", "logits"])
@pytest.mark.parametrize("first_label", ["background", "sky"])
def test_unlisted_pixels_penalize_only_listed_classes(first_label, compare):
    teacher = create_segmenter([first_label, "horse", "ship"], compare=compare)
    target = teacher.task.make_target(Map(SQUARE, classes={1: "horse"}), teacher)[None]
    losses = [
        teacher.task.guidance_loss(create_output(teacher, np.where(SQUARE, 1, outside)), target).item()
        for outside in range(3)
    ]
    assert losses[0] < 1e-3 and losses[1] > 5 and losses[2] < 1e-3
    output = torch.zeros(1, 3, 16, 16, requires_grad=True)
    teacher.task.guidance_loss(output, target).backward()
    assert np.array_equal(output.grad[0, 1].sign(), np.where(SQUARE, -1, 1))


def test_chunked_transfer_loss_equals_whole_batch_loss():
    task = create_segmenter(["background", "horse", "ship"]).task
    expert, labels = torch.randn(19, 3, 200, 200), regions.factorize_logits(torch.randn(19, 3, 200, 200))
    torch.testing.assert_close(
        task.transfer_loss(expert, labels), regions.compute_transfer_loss(expert, labels)
    )
