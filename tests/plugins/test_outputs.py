"""Models that return several tensors, or tensors of a shape that the task cannot use."""

from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import SemanticSegmenterOutput

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.models import loading

RGB = toys.get_component_images(16)
Pair = namedtuple("Pair", ["features", "logits"])
ENCODER_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


class WrappedOutput(nn.Module):
    def __init__(self, model, wrap):
        super().__init__()
        self.model, self.wrap = model, wrap

    def forward(self, rgb):
        return self.wrap(self.model(rgb))


class IdentityTask(ppap.GuidanceTask):
    name, default_backbone, transfer_loss, guidance_loss = "plain", None, None, None


def create_teacher(task, model, part=None, size=(16, 16)):
    backbone = loading.load_backbone(model, None, testing.CPU)
    return ppap.Teacher(loading.load_task(task, {}), backbone, size, 16, testing.CPU, part)


@pytest.mark.parametrize(
    "task, model",
    [
        ("classifier", toys.create_classifier(16)),
        ("depth", toys.create_convnet(1)),
        ("segmentation", toys.create_convnet(3)),
        (IdentityTask, toys.create_convnet(2)),
    ],
)
@pytest.mark.parametrize(
    "wrap, part",
    [
        (lambda y: {"aux": -y, "out": y}, None),
        (lambda y: {"anything": y, "count": 2}, None),
        (lambda y: SemanticSegmenterOutput(logits=y, hidden_states=(-y,)), None),
        (lambda y: Pair(-y, y), None),
        (lambda y: (None, y), None),
        (lambda y: (-y, y), 1),
        (lambda y: [-y, y], "-1"),
        (lambda y: {"aux": y, "out": -y}, "aux"),
        (lambda y: {"stages": [-y, y]}, "stages.1"),
    ],
)
def test_primary_or_selected_output_is_read(task, model, wrap, part):
    assert torch.equal(
        create_teacher(task, WrappedOutput(model, wrap), part).label(RGB),
        create_teacher(task, model).label(RGB),
    )


@pytest.mark.parametrize("part", [None, "c", 2])
def test_ambiguous_output_error_lists_the_tensors(part):
    model = WrappedOutput(toys.create_classifier(16), lambda y: {"a": y, "b": y[:, :2]})
    with pytest.raises(ppap.ModelError, match=r"a \(2, 6\), b \(2, 2\)") as caught:
        create_teacher("classifier", model, part)
    assert "output=" in str(caught.value)


def test_task_with_custom_read_receives_the_whole_dict():
    class SumTask(IdentityTask):
        def read(self, output):
            return output["logits"] + output["extra"]

    model = toys.create_classifier(16)
    wrapped = WrappedOutput(model, lambda y: {"logits": y, "extra": 2 * y})
    torch.testing.assert_close(create_teacher(SumTask, wrapped).label(RGB), 3 * model(RGB))


@pytest.mark.parametrize("task", ["classifier", "depth", "segmentation", IdentityTask])
@pytest.mark.parametrize("shape", [(100, 4), (10, 4), (84, 840)])
def test_boxes_are_not_read_as_a_map(task, shape):
    with pytest.raises(ppap.ModelError, match=rf"\(2, {shape[0]}, {shape[1]}\)"):
        create_teacher(task, WrappedOutput(nn.Identity(), lambda rgb: torch.rand(len(rgb), *shape)))


@pytest.mark.parametrize("shape", [(2, 2), (7, 7), (3, 5), (24, 80)])
def test_map_of_any_size_is_resized(shape):
    model = nn.Sequential(toys.create_convnet(2), nn.AdaptiveAvgPool2d(shape))
    assert create_teacher(IdentityTask, model, size=(12, 16)).shape == (2, 12, 16)


def test_detector_returns_its_whole_output_and_labels(tmp_path):
    sizes = {"image_size": [32, 32], "num_detection_tokens": 12, "id2label": {0: "cat", 1: "dog"}}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(**ENCODER_CONFIG, **sizes))
    reference = toys.save_model(model, tmp_path, size={"height": 32, "width": 32})
    backbone = loading.load_backbone(reference, None, testing.CPU)
    assert backbone(RGB).pred_boxes.shape == (6, 12, 4) and backbone.labels == ["cat", "dog"]
    with pytest.raises(ppap.ModelError, match="pred_boxes"):
        create_teacher("depth", reference)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_dual_encoder_returns_its_image_embedding(tmp_path, family):
    config = getattr(transformers, f"{family}Config")(
        text_config=ENCODER_CONFIG | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=ENCODER_CONFIG | {"image_size": 32, "patch_size": 16},
    )
    model = transformers.AutoModel.from_config(config).eval()
    teacher = create_teacher(
        IdentityTask, toys.save_model(model, tmp_path, size=32, crop_size=32), "pooler_output"
    )
    expected = model(torch.ones(1, 2, dtype=torch.long), teacher.backbone.preprocess(RGB))
    torch.testing.assert_close(nn.functional.normalize(teacher.label(RGB)), expected.image_embeds)


@pytest.mark.parametrize("task", ["classifier", IdentityTask])
def test_globally_pooled_output_is_a_vector(task):
    model = toys.create_classifier(16)
    pooled = WrappedOutput(model, lambda logits: logits[:, :, None, None])
    assert torch.equal(create_teacher(task, pooled).label(RGB), create_teacher(task, model).label(RGB))


@pytest.mark.parametrize(
    "add_noise", [nn.functional.dropout, lambda logits: logits * (1 + np.random.default_rng().random())]
)
def test_model_that_is_random_in_eval_mode_raises(add_noise):
    with pytest.raises(ppap.ModelError, match="random in eval mode"):
        create_teacher("classifier", WrappedOutput(toys.create_classifier(16), add_noise))


def test_preparation_evaluates_three_images():
    batch_sizes = []
    model = WrappedOutput(toys.create_classifier(16), lambda y: batch_sizes.append(len(y)) or y)
    create_teacher("classifier", model)
    assert batch_sizes == [2, 1]


@torch.no_grad()
def test_vit_mae_encodes_every_patch_in_order(tmp_path):
    config = transformers.ViTMAEConfig(**ENCODER_CONFIG, image_size=16, patch_size=4)
    model = transformers.ViTMAEModel(config).eval()
    backbone = loading.load_backbone(toys.save_model(model, tmp_path, size=16), None, testing.CPU)
    model.config.mask_ratio = 0.0
    shuffled = model(backbone.preprocess(RGB))
    expected = shuffled.last_hidden_state[:, 1:].take_along_dim(shuffled.ids_restore[..., None], 1)
    torch.testing.assert_close(backbone(RGB).last_hidden_state[:, 1:], expected)


@pytest.mark.parametrize(
    "config_class, architecture",
    [("VitMatteConfig", "VitMatteForImageMatting"), ("OneFormerConfig", "OneFormerForUniversalSegmentation")],
)
def test_unsupported_head_raises(tmp_path, config_class, architecture):
    getattr(transformers, config_class)(architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ppap.ModelError, match=f"cannot read the head of {architecture}"):
        loading.load_backbone(f"hf:{tmp_path}", None, testing.CPU)


def create_query_segmenter(family):
    options = {"id2label": {0: "sky", 1: "grass", 2: "horse"}, "num_queries": 5}
    if family == "Eomt":
        config = transformers.EomtConfig(
            **ENCODER_CONFIG, image_size=64, patch_size=16, num_blocks=1, **options
        )
        return transformers.EomtForUniversalSegmentation(config)
    options["backbone_config"] = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[1, 2, 3, 4]
    )
    if family == "MaskFormer":
        decoder = transformers.DetrConfig(d_model=32, decoder_layers=1, decoder_ffn_dim=8, num_queries=5)
        sizes = {"fpn_feature_size": 32, "mask_feature_size": 32, "decoder_config": decoder}
        return transformers.MaskFormerForInstanceSegmentation(
            transformers.MaskFormerConfig(**sizes, **options)
        )
    widths = ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward")
    config = transformers.Mask2FormerConfig(
        **dict.fromkeys(widths, 32), encoder_layers=1, decoder_layers=2, **options
    )
    return transformers.Mask2FormerForUniversalSegmentation(config)


@pytest.mark.parametrize("family", ["MaskFormer", "Mask2Former", "Eomt"])
@torch.no_grad()
def test_query_segmenter_matches_semantic_post_processing(tmp_path, family):
    model = create_query_segmenter(family).eval()
    size = {"shortest_edge": 64, "longest_edge": 64}
    processor = getattr(transformers, f"{family}ImageProcessor")(size=size, do_reduce_labels=True)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    backbone = create_teacher("segmentation", f"hf:{tmp_path}").backbone
    # MaskFormer's processor applies the shared equation without resizing the masks first.
    predictions = transformers.MaskFormerImageProcessor().post_process_semantic_segmentation(
        model(backbone.preprocess(RGB)), return_segmentation_scores=True
    )
    scores = torch.stack([prediction.segmentation_scores for prediction in predictions])
    torch.testing.assert_close(backbone(RGB).softmax(1), scores / scores.sum(1, keepdim=True))
    assert backbone.labels == ["sky", "grass", "horse"] and backbone.label_offset == 1
    assert backbone(RGB[..., :8]).shape[:2] == (6, 3)
    with pytest.raises(ppap.ModelError, match="queries are combined"):
        create_teacher("segmentation", f"hf:{tmp_path}", "masks_queries_logits")


def test_one_based_labels_name_the_channels_in_order(tmp_path):
    config = transformers.ViTConfig(**ENCODER_CONFIG, image_size=16, id2label={1: "cat", 2: "dog"})
    reference = toys.save_model(transformers.ViTForImageClassification(config), tmp_path, size=16)
    assert create_teacher("classifier", reference).backbone.labels == ["cat", "dog"]
