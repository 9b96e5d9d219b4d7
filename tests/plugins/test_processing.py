"""Preprocessing matches that of each model's library."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files import images
from ppap_framework.models import loading
from ppap_plugins.backbones.midas import MidasSmall

SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "MobileViT": {"size": {"shortest_edge": 40}, "crop_size": SQUARE},
    "GLPN": {"size_divisor": 16},
    "EfficientNet": {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5},
    "ConvNext": {"size": {"shortest_edge": 32}},
    "DPT": {"size": SQUARE, "do_resize": False, "do_pad": True, "size_divisor": 28},
    "ZoeDepth": {"size": {"height": 64, "width": 64}, "ensure_multiple_of": 8},
    "CLIP": {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    "Segformer": {"size": SQUARE},
}
RGB = images.quantize_to_uint8(images.resize_batch(toys.get_component_images(16)[:2], (36, 50))) / 255
PIL_IMAGES = [images.to_pil(image) for image in RGB]


def load_backbone(reference, size=None):
    return loading.load_backbone(reference, size, testing.CPU)


def save_with_processor(directory, name):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    processor = getattr(transformers, f"{name}ImageProcessor")(**PROCESSORS[name])
    processor.save_pretrained(directory)
    return f"hf:{directory}", processor


def assert_preprocessing_matches(backbone, expected):
    """Compare exactly on the PIL path, and up to quantization on the differentiable path."""
    torch.testing.assert_close(backbone.preprocess(RGB), expected)
    rgb = RGB.clone().requires_grad_()
    pixels = backbone.preprocess(rgb)
    assert (pixels - expected).abs().mean() < 0.005 * (expected.max() - expected.min())
    assert torch.autograd.grad(pixels.sum(), rgb)[0].any()


@pytest.mark.parametrize("name", PROCESSORS)
def test_transformers_input_matches_its_processor(tmp_path, name):
    reference, processor = save_with_processor(tmp_path, name)
    assert_preprocessing_matches(
        load_backbone(reference), processor(PIL_IMAGES, return_tensors="pt").pixel_values
    )


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("size", [None, 64])
def test_map_covers_the_whole_image_despite_crop_or_padding(tmp_path, name, size):
    backbone = load_backbone(save_with_processor(tmp_path, name)[0], size)
    backbone.aligned = True
    inputs_seen = images.resize_batch(backbone.remove_padding(backbone.preprocess(RGB), RGB), (36, 50))
    green = torch.stack([inputs_seen[:, 1].flatten(), RGB[:, 1].flatten()])
    assert torch.corrcoef(green)[0, 1] > 0.99


def test_padded_depth_model_matches_its_library_inside_the_padding(tmp_path):
    model = toys.create_depth_anything().eval()
    processor = transformers.DPTImageProcessor(do_resize=False, do_pad=True, size_divisor=14)
    for component in (model, processor):
        component.save_pretrained(tmp_path)
    padded = model(**processor(PIL_IMAGES, return_tensors="pt")).predicted_depth
    torch.testing.assert_close(load_backbone(f"hf:{tmp_path}")(RGB), padded[:, 3:39, 3:53])


def test_map_task_disables_the_crop(tmp_path):
    class Features(ppap.GuidanceTask):
        name, default_backbone, transfer_loss, guidance_loss = "features", None, None, None

    reference, _ = save_with_processor(tmp_path, "ConvNext")
    transformers.AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    teacher = ppap.Teacher(
        Features(), load_backbone(reference), (32, 32), 8, testing.CPU, "last_hidden_state"
    )
    plain = torch.zeros(1, 3, 32, 32)
    bordered = F.pad(plain[..., 1:-1, 1:-1], (1, 1, 1, 1), value=1)
    assert not torch.allclose(teacher.label(plain), teacher.label(bordered))


def test_backbone_size_scales_both_resize_and_crop(tmp_path):
    reference, processor = save_with_processor(tmp_path, "MobileViT")
    doubled = {"size": {"shortest_edge": 80}, "crop_size": {"height": 64, "width": 64}}
    assert_preprocessing_matches(
        load_backbone(reference, 64), processor(PIL_IMAGES, return_tensors="pt", **doubled).pixel_values
    )


def test_default_crop_is_limited_to_the_configured_size(tmp_path):
    reference, _ = save_with_processor(tmp_path, "MobileViT")
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "MobileViTImageProcessor", "size": 24}'
    )
    torch.testing.assert_close(
        load_backbone(reference).preprocess(torch.ones(1, 3, 8, 8)), torch.ones(1, 3, 24, 24)
    )


def test_noisy_input_is_neither_quantized_nor_clamped(tmp_path):
    backbone = load_backbone(save_with_processor(tmp_path, "MobileViT")[0])
    backbone.continuous = True
    color = torch.tensor([-0.5, 0.123, 1.5]).view(1, 3, 1, 1)
    torch.testing.assert_close(
        backbone.preprocess(color.expand(1, 3, 8, 8)), color.flip(1).expand(1, 3, 32, 32)
    )


def test_nondifferentiable_processor_supports_only_readouts(tmp_path, monkeypatch):
    reference, processor = save_with_processor(tmp_path, "Segformer")
    resize = type(processor).resize

    def flip_float_images(self, image, *args, **kwargs):
        return resize(self, image.flip(-1) if image.is_floating_point() else image, *args, **kwargs)

    monkeypatch.setattr(type(processor), "resize", flip_float_images)
    assert ppap.sample(toys.train_minimal(backbone=reference), 0, n=1).images.isfinite().all()
    with pytest.raises(ppap.ModelError, match=r'another result.*kind="readout"'):
        toys.train_minimal(backbone=reference, kind="lora")


def test_own_processing_can_be_disabled(tmp_path):
    backbone = load_backbone(save_with_processor(tmp_path, "CLIP")[0])
    backbone.own_processing = False
    torch.testing.assert_close(backbone.preprocess(RGB), ppap.Backbone.preprocess(backbone, RGB))


@pytest.mark.parametrize("size", [None, 64])
@pytest.mark.parametrize("mode", ["center", "squash"])
def test_timm_input_matches_its_transform(tmp_path, mode, size):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": mode, "crop_pct": 0.8})
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    settings = timm.data.resolve_model_data_config(model, {"img_size": size})
    transform = timm.data.create_transform(**settings)
    assert_preprocessing_matches(
        load_backbone(f"timm:{tmp_path}", size), torch.stack([transform(photo) for photo in PIL_IMAGES])
    )


@torch.no_grad()
def test_googlenet_checkpoint_enables_transform_input(tmp_path):
    options = {"transform_input": True, "aux_logits": False, "init_weights": False}
    model = torchvision.models.googlenet(**options).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    backbone, inputs_seen = load_backbone(f"torchvision:googlenet:{tmp_path / 'weights.pt'}"), []
    for component in (model, backbone.model):
        component.conv1.register_forward_pre_hook(lambda _, inputs: inputs_seen.append(inputs[0]))
    model(torchvision.models.GoogLeNet_Weights.DEFAULT.transforms()(PIL_IMAGES[0])[None])
    backbone(RGB[:1])
    torch.testing.assert_close(*inputs_seen)


def test_midas_resizes_the_longer_side():
    assert MidasSmall(None).preprocess(torch.rand(1, 3, 30, 60)).shape == (1, 3, 128, 256)
