"""Backbone loading, on real architectures with random weights."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
import transformers

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files import images
from ppap_framework.models import loading
from ppap_plugins.backbones.midas import MidasSmall


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backbones")
    torch.manual_seed(0)
    convnet = timm.create_model("test_resnet", zero_init_last=False)
    timm.models._hub.save_for_hf(convnet, directory / "timm", safe_serialization=True)
    lraspp = torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None)
    torch.save(lraspp.state_dict(), directory / "lraspp.pt")
    torch.save(torchvision.models.resnet18().state_dict(), directory / "resnet18.pt")
    torch.save(MidasSmall(None).state_dict(), directory / "midas.pt")
    sizes = {
        "hidden_sizes": [8] * 4,
        "depths": [1] * 4,
        "num_attention_heads": [1] * 4,
        "decoder_hidden_size": 8,
    }
    segformer = transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(num_labels=3, **sizes)
    )
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "image_size": 32,
    }
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=3, **sizes))
    neck = {"neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 8, "backbone_out_indices": [0, 1, 2, 3]}
    dpt = transformers.DPTForDepthEstimation(transformers.DPTConfig(**sizes, **neck))
    return {
        "timm": f"timm:{directory / 'timm'}",
        "lraspp": f"torchvision:lraspp_mobilenet_v3_large:{directory / 'lraspp.pt'}",
        "resnet18": f"torchvision:resnet18:{directory / 'resnet18.pt'}",
        "midas": f"midas:{directory / 'midas.pt'}",
        "segformer": toys.save_model(segformer, directory / "segformer", size={"height": 64, "width": 64}),
        "vit": toys.save_model(vit, directory / "vit", size=32, image_mean=[0.5] * 3, image_std=[0.5] * 3),
        "dpt": toys.save_model(dpt, directory / "dpt", size=32),
        "depth-anything": toys.save_model(
            toys.create_depth_anything(), directory / "da", size=28, ensure_multiple_of=14
        ),
    }


@pytest.mark.parametrize(
    "task, name, channels",
    [
        *[("classifier", name, count) for name, count in (("timm", 1000), ("resnet18", 1000), ("vit", 3))],
        *[
            ("segmentation", name, count)
            for name, count in (("timm", 1000), ("lraspp", 21), ("segformer", 3))
        ],
        *[("depth", name, 1) for name in ("midas", "dpt", "depth-anything")],
    ],
)
@pytest.mark.parametrize("kind", ["readout", "lora"])
def test_each_family_trains_saves_and_accepts_any_aspect_ratio(
    references, tmp_path, task, name, channels, kind
):
    options = {"vocabulary": None} if task != "depth" else {}
    experts = toys.train_minimal(
        task, backbone=references[name], kind=kind, default_backbone_size=64, options=options, out=tmp_path
    )
    teacher = ppap.load(tmp_path, prior=experts.prior).teacher.with_image_size((12, 20))
    assert teacher.look(torch.rand(3, 50, 40)).shape == (
        channels,
        *(() if task == "classifier" else (12, 20)),
    )


@pytest.mark.parametrize(
    "name", ["timm", "resnet18", "lraspp", "midas", "segformer", "vit", "dpt", "depth-anything"]
)
def test_built_in_backbones_pass_check_backbone(references, name):
    testing.check_backbone(references[name])


def test_preprocessing_matches_the_image_processor(references):
    backbone, rgb = (
        loading.load_backbone(references["vit"], None, testing.CPU),
        images.quantize_to_uint8(toys.get_component_images(32)) / 255,
    )
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    expected = processor([images.to_pil(image) for image in rgb], return_tensors="pt").pixel_values
    torch.testing.assert_close(backbone.preprocess(rgb), expected)


def test_activation_maps_average_to_the_classifier_logits(references):
    backbone, rgb = (
        loading.load_backbone(references["timm"], None, testing.CPU),
        toys.get_component_images(32),
    )
    backbone.aligned = True  # a classifier's input is cropped
    logits = backbone(rgb)
    backbone.make_dense()
    torch.testing.assert_close(backbone(rgb).mean((2, 3)), logits, atol=1e-4, rtol=1e-4)


def test_metric_depth_is_converted_to_inverse_depth(tmp_path):
    model = toys.create_depth_anything(depth_estimation_type="metric", max_depth=20)
    teacher, rgb = (
        toys.create_teacher("depth", toys.save_model(model, tmp_path, size=28), side=28),
        toys.get_component_images(28),
    )
    assert teacher.task.agreement(teacher.label(rgb), teacher.backbone(rgb)[:, None]).max() < 0


def run_offline(tmp_path, program):
    environment = {
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "PPAP_CACHE": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-c", f"import ppap_framework\n{program}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_default_depth_run_works_offline_from_the_hub_cache(references, tmp_path):
    def create_snapshot(name):
        repo = tmp_path / f"models--{name.replace('/', '--')}"
        (repo / "refs").mkdir(parents=True)
        (repo / "refs" / "main").write_text("a" * 40)
        return repo / "snapshots" / ("a" * 40)

    toys.create_pixel_pipeline(32, attention=False).save_pretrained(create_snapshot("google/ddpm-cifar10-32"))
    failed = run_offline(tmp_path, 'ppap_framework.run(task="depth")')
    assert "Depth-Anything-V2-Small-hf" in failed.stderr.splitlines()[-1] and "hf:PATH" in failed.stderr
    assert not (tmp_path / "cache" / "sets").exists()

    shutil.copytree(
        references["depth-anything"][3:], create_snapshot("depth-anything/Depth-Anything-V2-Small-hf")
    )
    settings = {"data": {"budget": 16}, "training": {"steps": 10}, "search": {"trials": 1, "images": 4}}
    call = f'ppap_framework.run(task="depth", **{settings})'
    succeeded = run_offline(tmp_path, f"print(tuple({call}.images.shape))")
    assert succeeded.stdout.strip() == "(8, 3, 32, 32)", succeeded.stderr
    manifest = json.loads(next(tmp_path.glob("cache/experts/*/experts.json")).read_text())
    assert manifest["backbone"]["reference"].endswith("-hf@" + "a" * 40)
