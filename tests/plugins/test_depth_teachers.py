"""The direction and units of a depth teacher's output."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files import images
from ppap_framework.models import loading
from ppap_plugins.backbones.image_processors import ImageProcessorBackbone

DISTANCE = torch.linspace(1, 9, 256).view(16, 16)
RGB = torch.zeros(1, 3, 16, 16)
CONVENTIONS = {
    "chmv2": "inverse",
    "depth_anything": "inverse",
    "depth_pro": "inverse",
    "dpt": "inverse",
    "glpn": "metric",
    "prompt_depth_anything": "affine",
    "tipsv2_dpt": "metric",
    "zoedepth": "metric",
}


class ConstantDepth(ppap.Backbone):
    def __init__(self, depth, convention="inverse"):
        super().__init__()
        self.depth, self.depth_convention = depth, convention

    def forward(self, rgb):
        return self.depth.expand(len(rgb), -1, -1)


def create_teacher(model, **options):
    backbone = loading.load_backbone(model, None, testing.CPU)
    return ppap.Teacher(loading.load_task("depth", options), backbone, (16, 16), 16, testing.CPU)


def read_convention(config):
    backbone = ConstantDepth(DISTANCE)
    ImageProcessorBackbone.read_config(backbone, config)
    return backbone.depth_convention


@pytest.mark.parametrize(
    "depth, convention, options",
    [
        (1 / DISTANCE, "inverse", {}),
        (1 / DISTANCE, "metric", {"metric": False}),
        (1 / DISTANCE, None, {"near": "bright"}),
        (DISTANCE, "metric", {}),
        (DISTANCE, "inverse", {"metric": True}),
        (DISTANCE, "metric", {"compare": "plain"}),
        ((DISTANCE - 1) / 8, "affine", {}),
        ((DISTANCE - 1) / 8, "inverse", {"near": "dark"}),
    ],
)
def test_exact_prediction_of_a_distance_map_has_zero_loss(depth, convention, options):
    teacher = create_teacher(ConstantDepth(depth, convention), **options)
    target = teacher.task.make_target(ppap.Map(DISTANCE.numpy(), metric=True), teacher)
    assert teacher.task.guidance_loss(teacher.label(RGB), target[None]).item() < 1e-8


def test_affine_teacher_matches_a_near_dark_map():
    depth = (DISTANCE - 1) / 8
    teacher = create_teacher(ConstantDepth(depth), near="dark")
    target = teacher.task.make_target(ppap.Map(depth.numpy(), near="dark"), teacher)
    assert teacher.task.guidance_loss(teacher.label(RGB), target[None]).item() < 1e-8


def test_contradictory_or_missing_declarations_raise():
    with pytest.raises(ppap.InputError, match='excludes near="bright"'):
        loading.load_task("depth", {"metric": True, "near": "bright"})
    with pytest.raises(ppap.InputError, match="does not declare"):
        create_teacher(ConstantDepth(DISTANCE, None))
    teacher = create_teacher(ConstantDepth(DISTANCE), near="dark", compare="plain")
    with pytest.raises(ppap.InputError, match="compares raw values"):
        teacher.task.make_target(ppap.Map(DISTANCE.numpy(), near="dark"), teacher)


@pytest.mark.parametrize("model_type", sorted(CONVENTIONS.keys() & MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES))
def test_convention_of_each_transformers_architecture(model_type):
    assert read_convention(transformers.AutoConfig.for_model(model_type).to_dict()) == CONVENTIONS[model_type]


def test_dinov2_dpt_is_metric_and_an_unknown_architecture_is_undeclared():
    dinov2_dpt = transformers.DPTConfig(backbone_config=transformers.Dinov2Config())
    assert read_convention(dinov2_dpt.to_dict()) == "metric"
    assert read_convention({"model_type": "other", "architectures": ["OtherForDepthEstimation"]}) is None


@torch.no_grad()
def test_depth_pro_outputs_the_reciprocal_of_its_post_processed_distances(tmp_path):
    encoder = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
    )
    config = transformers.DepthProConfig(
        patch_size=32,
        fusion_hidden_size=8,
        intermediate_hook_ids=[0],
        intermediate_feature_dims=[8],
        scaled_images_ratios=[0.5, 1],
        scaled_images_overlap_ratios=[0.0, 0.25],
        scaled_images_feature_dims=[8, 8],
        use_fov_model=True,
        **{f"{name}_model_config": encoder.to_dict() for name in ("image", "patch", "fov")},
    )
    model = transformers.DepthProForDepthEstimation(config).eval()
    model.head.layers[-2].bias.fill_(1)  # a positive inverse depth
    model.fov_model.head.layers[-1].bias.fill_(40)  # degrees
    processor = transformers.DepthProImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    rgb = toys.get_component_images(16)[:1]
    backbone = create_teacher(f"hf:{tmp_path}").backbone
    inverse_depth = backbone(rgb)[0]
    output = model(**processor(images.to_pil(rgb[0]), return_tensors="pt"))
    distances = processor.post_process_depth_estimation(output, [inverse_depth.shape])[0]["predicted_depth"]
    torch.testing.assert_close(inverse_depth.clamp_min(1e-4), 1 / distances)  # the processor clamps too
    assert backbone.depth_convention == "inverse"
