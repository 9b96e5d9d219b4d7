"""ONNX backbones match the equivalent torch computation."""

import json
import sys
from copy import deepcopy

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from onnx import TensorProto, helper, numpy_helper

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files import images
from ppap_framework.models import loading

pytestmark = pytest.mark.filterwarnings("ignore:.*declares no Image.NominalPixelRange")

RGB = images.quantize_to_uint8(toys.get_component_images(8)[:5]) / 255
WEIGHT = torch.randn(4, 3, 1, 1, generator=torch.Generator().manual_seed(0))


def export_model(
    file, shape=("n", 3, "h", "w"), final_operators=(), dtype=TensorProto.FLOAT, weight=WEIGHT, **save_options
):
    """A pointwise convolution followed by the operators in `final_operators`, in the layout of `shape`."""
    steps = [("Cast", {"to": TensorProto.FLOAT}), ("Conv", {}), *((name, {}) for name in final_operators)]
    if shape[3] == 3:
        steps = [("Transpose", {"perm": [0, 3, 1, 2]}), *steps, ("Transpose", {"perm": [0, 2, 3, 1]})]
    nodes = [
        helper.make_node(name, [f"x{k}", *["weight"] * (name == "Conv")], [f"x{k + 1}"], **options)
        for k, (name, options) in enumerate(steps)
    ]
    inputs = [helper.make_tensor_value_info("x0", dtype, shape)]
    outputs = [helper.make_tensor_value_info(f"x{len(steps)}", TensorProto.FLOAT, None)]
    graph = helper.make_graph(
        nodes, "toy", inputs, outputs, [numpy_helper.from_array(weight.numpy(), "weight")]
    )
    file.parent.mkdir(exist_ok=True)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]),
        file,
        **save_options,
    )
    return f"onnx:{file}"


def load_backbone(reference, size=None):
    return loading.load_backbone(reference, size, testing.CPU)


@pytest.mark.parametrize(
    "shape", [("n", 3, "h", "w"), (1, 3, 8, 8), (2, 3, 8, 8), (1, 8, 8, 3), ("n", "h", "w", 3)]
)
def test_any_batch_size_and_layout_matches_torch(tmp_path, shape):
    backbone = deepcopy(load_backbone(export_model(tmp_path / "net.onnx", shape)))
    torch.testing.assert_close(backbone(RGB), F.conv2d(RGB, WEIGHT))
    assert not backbone.differentiable


def test_uint8_model_receives_values_up_to_255(tmp_path):
    backbone = load_backbone(export_model(tmp_path / "net.onnx", dtype=TensorProto.UINT8))
    torch.testing.assert_close(backbone(RGB), F.conv2d(255 * RGB, WEIGHT), atol=1e-3, rtol=1e-4)


def test_backbone_size_changes_only_a_dynamic_input_size(tmp_path):
    assert load_backbone(export_model(tmp_path / "a.onnx", (1, 3, 12, 16)), 32)(RGB).shape == (5, 4, 12, 16)
    assert load_backbone(export_model(tmp_path / "b.onnx"), 32)(RGB).shape == (5, 4, 32, 32)


@pytest.mark.parametrize("relative_path", ["model.onnx", "onnx/model.onnx"])
def test_directory_provides_labels_and_preprocessing(tmp_path, relative_path):
    export_model(tmp_path / relative_path, (1, 3, 12, 12))
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 14}, crop_size=12)
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abcd"))}))
    backbone = load_backbone(f"onnx:{tmp_path}")
    pixels = processor([images.to_pil(image) for image in RGB], return_tensors="pt").pixel_values
    torch.testing.assert_close(backbone(RGB), F.conv2d(pixels, WEIGHT))
    assert backbone.labels == list("abcd")


def test_metric_depth_is_converted_to_inverse_depth(tmp_path):
    export_model(tmp_path / "model.onnx", weight=WEIGHT[:1].abs())
    (tmp_path / "config.json").write_text(json.dumps({"depth_estimation_type": "metric"}))
    teacher = toys.create_teacher("depth", f"onnx:{tmp_path}", side=8)
    assert teacher.task.agreement(teacher.label(RGB), F.conv2d(RGB, WEIGHT[:1].abs())).max() < 0


def test_sigmoid_outputs_are_multi_label(tmp_path):
    reference = export_model(
        tmp_path / "net.onnx", final_operators=["GlobalAveragePool", "Flatten", "Sigmoid"]
    )
    teacher = toys.create_teacher("classifier", reference, side=8)
    torch.testing.assert_close(teacher.label(RGB), F.conv2d(RGB, WEIGHT).mean((2, 3)))


def test_readouts_train_save_and_guide(tmp_path):
    experts = toys.train_minimal(
        "segmentation", backbone=export_model(tmp_path / "net.onnx"), out=tmp_path / "experts"
    )
    loaded = ppap.load(tmp_path / "experts", prior=experts.prior)
    assert ppap.sample(loaded, ppap.Photo(RGB[0]), n=2).images.isfinite().all()


def test_identity_depends_on_external_weights_and_not_on_the_path(tmp_path):
    external_data = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    first, same, other = (
        load_backbone(export_model(tmp_path / name / "model.onnx", weight=weight, **external_data)).identity()
        for name, weight in (("a", WEIGHT), ("b", WEIGHT), ("c", -WEIGHT))
    )
    assert first == same != other


def test_errors_name_the_missing_file_input_or_package(tmp_path, monkeypatch):
    with pytest.raises(ppap.ModelError, match=r"no \.onnx file"):
        load_backbone(f"onnx:{tmp_path}")
    with pytest.raises(ppap.ModelError, match="batch of RGB images"):
        load_backbone(export_model(tmp_path / "gray.onnx", (1, 1, 8, 8), weight=WEIGHT[:, :1]))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ppap.ModelError, match=r"pip install .ppap-framework\[onnx\]"):
        load_backbone(export_model(tmp_path / "net.onnx"))


def export_with_metadata(file, metadata, **options):
    reference = export_model(file, **options)
    model = onnx.load(file)
    helper.set_model_props(model, metadata)
    onnx.save(model, file)
    return reference


BGR_255 = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}


@pytest.mark.parametrize("settings", [None, {"size": 8}])
@pytest.mark.parametrize(
    "metadata, dtype, expected",
    [
        (BGR_255, TensorProto.FLOAT, 255 * RGB.flip(1)),
        (BGR_255, TensorProto.UINT8, 255 * RGB.flip(1)),
        ({"image.nominalpixelrange": "Normalized_1_1"}, TensorProto.FLOAT, 2 * RGB - 1),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, TensorProto.FLOAT, 16 + 219 * RGB),
    ],
)
def test_image_metadata_sets_channel_order_and_range(tmp_path, metadata, dtype, expected, settings):
    reference = export_with_metadata(tmp_path / "net.onnx", metadata, dtype=dtype)
    if settings:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    torch.testing.assert_close(
        load_backbone(reference)(RGB), F.conv2d(expected, WEIGHT), atol=1e-3, rtol=1e-4
    )


def test_metadata_does_not_repeat_the_flip_and_rescaling_of_the_processor(tmp_path):
    reference = export_with_metadata(tmp_path / "net.onnx", BGR_255)
    transformers.MobileViTImageProcessor(size={"shortest_edge": 8}, crop_size=8).save_pretrained(tmp_path)
    torch.testing.assert_close(load_backbone(reference).preprocess(RGB), RGB.flip(1))


def test_linear_gamma_decodes_srgb(tmp_path):
    reference = export_with_metadata(tmp_path / "net.onnx", {"Image.ColorSpaceGamma": "Linear"})
    pixels = load_backbone(reference).preprocess(torch.full((1, 3, 8, 8), 0.5))
    assert pixels.mean().item() == pytest.approx(0.214, abs=1e-3)


def test_unsupported_metadata_raises(tmp_path):
    with pytest.raises(ppap.ModelError, match="BitmapPixelFormat=yuv"):
        load_backbone(export_with_metadata(tmp_path / "net.onnx", {"Image.BitmapPixelFormat": "Yuv"}))


def test_pooled_scores_are_a_vector_for_any_aspect_ratio(tmp_path):
    reference = export_model(tmp_path / "net.onnx", (1, 3, 32, 8), final_operators=["GlobalAveragePool"])
    teacher = toys.create_teacher("classifier", reference, side=8)
    expected = F.conv2d(images.resize_batch(RGB, (32, 8)), WEIGHT).mean((2, 3))
    torch.testing.assert_close(teacher.label(RGB), expected)


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "MIGraphXExecutionProvider"])
def test_session_uses_the_provider_of_the_device(tmp_path, monkeypatch, provider):
    graph = load_backbone(export_model(tmp_path / "net.onnx")).graph
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda file, options, providers: providers)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [provider])
    assert graph.get_session(torch.device("cuda:1"))[0] == (provider, {"device_id": 1})
    monkeypatch.setattr("onnxruntime.get_available_providers", list)
    with pytest.warns(ppap.PPAPWarning, match="runs on the CPU.*onnxruntime-gpu"):
        assert graph.get_session(torch.device("cuda:0")) is graph.get_session(torch.device("cpu"))
