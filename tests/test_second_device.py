"""A simulated second device, on which operations that mix devices fail as they would on a GPU."""

from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import ppap_framework as ppap
import toys
from ppap_framework import hardware
from ppap_framework.hardware import Hardware
from ppap_framework.testing import MixturePrior

SECOND_DEVICE = torch.device("cpu", 1)
"""Torch discards the index of a CPU device, so `SecondDevice` tracks it as a flag on each storage."""
CROSS_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "grad",
    "backward",
}


def is_on_second_device(tensor):
    return getattr(tensor.untyped_storage(), "on_second_device", False)


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        arguments = tree_leaves((args, kwargs))
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if function == torch.Tensor.device.__get__:
            return SECOND_DEVICE if is_on_second_device(args[0]) else torch.device("cpu")
        device_arguments = [
            torch.device(value) == SECOND_DEVICE
            for value in arguments
            if isinstance(value, torch.device) or (isinstance(value, str) and value[:3] == "cpu")
        ]
        if name == "cpu" or (name == "to" and (device_arguments or len(tensors) > 1)):
            on_second_device = name == "to" and (
                device_arguments[0] if device_arguments else is_on_second_device(tensors[1])
            )
            result = function(*args, **kwargs)
            return (
                result
                if is_on_second_device(args[0]) == on_second_device and result is args[0]
                else set_device_flag(result.clone(), on_second_device)
            )
        device_flags = {is_on_second_device(value) for value in tensors if value.ndim}
        assert len(device_flags) < 2 or name in CROSS_DEVICE_FUNCTIONS, f"{name} mixes devices"
        assert name != "numpy" or not is_on_second_device(args[0]), "numpy() needs the CPU"
        if name == "__getitem__":
            assert is_on_second_device(args[0]) or True not in device_flags, (
                "indices must be on the CPU or with the tensor"
            )
        result = function(*args, **kwargs)
        if name == "__get__" and function == torch.Tensor.grad.__get__ and result is not None:
            return set_device_flag(result, is_on_second_device(args[0]))
        on_second_device = (
            device_arguments[0]
            if device_arguments
            else any(map(is_on_second_device, tensors[:1] if name in CROSS_DEVICE_FUNCTIONS else tensors))
        )
        return tree_map(lambda value: set_device_flag(value, True), result) if on_second_device else result


def set_device_flag(value, on_second_device):
    if isinstance(value, torch.Tensor):
        value.untyped_storage().on_second_device = on_second_device
    return value


def test_simulation_detects_mixed_devices():
    with SecondDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to(SECOND_DEVICE) * 2 + torch.ones(2)


@pytest.mark.parametrize("kind", ["readout", "lora", "denoised"])
@pytest.mark.parametrize("task, latent", [("classifier", False), ("depth", False), ("segmentation", True)])
def test_job_never_mixes_devices(task, latent, kind, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "select_device", classmethod(lambda cls, *_: cls(SECOND_DEVICE, "fp32")))
    backbone = (
        toys.create_classifier() if task == "classifier" else toys.create_convnet(1 if task == "depth" else 3)
    )
    with SecondDevice():
        prior = toys.create_text_pipeline("sd1") if latent else MixturePrior(8)
        for network in (prior.unet, prior.vae, prior.text_encoder) if latent else prior.networks():
            network.to(SECOND_DEVICE)
        options = {"kind": kind, "backbone": backbone, "prior": prior, "out": tmp_path / "out"}
        result = ppap.run(
            task, ppap.Photo(toys.get_component_images()[0]), n=2, **options, **toys.MINIMAL_SETTINGS
        )
        assert result.run.sampler.prior.device == SECOND_DEVICE
        assert not is_on_second_device(result.images) and not is_on_second_device(result.losses[0])


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_rank_allocates_nothing_before_it_selects_its_gpu(device, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(hardware, "create_accelerator", lambda _: Mock(device=torch.device("cuda:3")))
    monkeypatch.setattr(torch, "empty", allocate := Mock())
    assert Hardware.select_device(device, "bf16").device == torch.device("cuda:3")
    allocate.assert_not_called()
