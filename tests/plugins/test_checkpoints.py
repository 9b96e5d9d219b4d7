"""Checkpoints load completely, or raise an error that describes the file."""

import json
from unittest.mock import Mock

import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub.errors import GatedRepoError

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.files import fingerprint
from ppap_framework.models import loading
from ppap_plugins import references

VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WRAPPINGS = {
    "parallel": lambda state: {f"module.{name}": value for name, value in state.items()},
    "lightning": lambda state: {
        "epoch": 3,
        "state_dict": {"loss.weight": torch.ones(3)} | {f"net._orig_mod.{k}": v for k, v in state.items()},
    },
}


def load_backbone(reference):
    return loading.load_backbone(reference, None, testing.CPU)


def save_vit(directory, change):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **VIT))
    reference = toys.save_model(model, directory, size=32)
    (directory / "model.safetensors").unlink()
    torch.save(change(model.state_dict()), directory / "pytorch_model.bin")
    return reference, model


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_transformers_weights_load_from_a_wrapped_state_dict(tmp_path, wrapping):
    reference, model = save_vit(tmp_path, WRAPPINGS[wrapping])
    assert fingerprint.hash_weights(load_backbone(reference)) == fingerprint.hash_weights(model)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_torchvision_checkpoint_sets_the_class_count(tmp_path, wrapping):
    model = torchvision.models.mnasnet0_5(num_classes=3)
    torch.save(WRAPPINGS[wrapping](model.state_dict()), tmp_path / "tuned.pt")
    backbone = load_backbone(f"torchvision:mnasnet0_5:{tmp_path / 'tuned.pt'}")
    assert fingerprint.hash_weights(backbone) == fingerprint.hash_weights(model) and backbone.labels is None


def test_missing_head_raises(tmp_path):
    reference, _ = save_vit(tmp_path, lambda state: {k: v for k, v in state.items() if "classifier" not in k})
    with pytest.raises(ppap.ModelError, match=r"lack classifier\.bias.*random"):
        load_backbone(reference)


def test_missing_pooler_is_omitted_from_the_output(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, **VIT), add_pooling_layer=False)
    reference = toys.save_model(model, tmp_path, size=32)
    assert list(load_backbone(reference)(toys.get_component_images())) == ["last_hidden_state"]
    assert fingerprint.hash_weights(load_backbone(reference)) == fingerprint.hash_weights(
        load_backbone(reference)
    )


def test_unused_weights_may_be_missing(tmp_path):
    model = toys.create_depth_anything()
    state = {k: v for k, v in model.state_dict().items() if "fusion_stage.layers.0.residual_layer1" not in k}
    reference = toys.save_model(model, tmp_path, size=28)
    whole = load_backbone(reference)(toys.get_component_images())
    model.save_pretrained(tmp_path, state_dict=state)
    torch.testing.assert_close(load_backbone(reference)(toys.get_component_images()), whole)


def test_timm_head_with_random_weights_raises(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"num_classes": 5}}))
    with pytest.raises(ppap.ModelError, match="head would be random"):
        load_backbone(f"timm:{tmp_path}")


@pytest.mark.parametrize(
    "scheme, content, message",
    [
        ("torchvision:squeezenet1_1", {"module.fc.weight": torch.zeros(3, 4)}, "does not fit squeezenet1_1"),
        ("torchvision:squeezenet1_1", torch.nn.Linear(1, 1), "save only its state_dict"),
        ("torchvision:squeezenet1_1", [1, 2], "no state dict"),
        ("timm", {}, "A timm directory holds"),
        ("hf", {}, "A transformers directory holds"),
        ("onnx", {}, "complete ONNX model"),
    ],
)
def test_local_load_error_describes_the_file(tmp_path, scheme, content, message):
    torch.save(content, tmp_path / "tuned.pt")
    with pytest.raises(ppap.ModelError, match=message) as caught:
        load_backbone(f"{scheme}:{tmp_path / 'tuned.pt'}")
    assert "tuned.pt" in str(caught.value) and "download" not in str(caught.value)


def test_gated_model_error_includes_the_hub_response(monkeypatch):
    def raise_gated_error(*_, **__):
        response = Mock(headers={})
        raise GatedRepoError("401 Client Error.\n\nAsk for access on the model's page.", response=response)

    monkeypatch.setattr(references, "hf_hub_download", raise_gated_error)
    with pytest.raises(ppap.ModelError, match=r"hf auth login.*Ask for access"):
        load_backbone("hf:someone/gated")


@pytest.mark.parametrize(
    "reference, download_function",
    [
        ("hf:someone/model", "ppap_plugins.references.hf_hub_download"),
        ("timm:resnet18", "timm.create_model"),
        ("torchvision:resnet18", "torchvision.models.get_model"),
        ("midas:small", "torch.hub.load_state_dict_from_url"),
    ],
)
def test_download_error_names_the_model_and_alternatives(monkeypatch, reference, download_function):
    monkeypatch.setattr(download_function, Mock(side_effect=ConnectionError("unreachable")))
    with pytest.raises(ppap.ModelError, match=f"{reference} .*unreachable.*backbone=.*hf:PATH"):
        load_backbone(reference)
