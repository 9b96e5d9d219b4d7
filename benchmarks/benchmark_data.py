"""Real images, judges and teachers, downloaded on first use or loaded from a local directory."""

import json
import runpy
import sys
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from diffusers import DDPMScheduler
from platformdirs import user_cache_path
from torch import Tensor, nn

import ppap_framework as ppap
from ppap_framework.hardware import Hardware
from ppap_framework.models import loading

PRIOR = "google/ddpm-cifar10-32"
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
VOC = {0: (1, "aeroplane"), 1: (7, "car"), 2: (3, "bird"), 3: (8, "cat")}
VOC |= {5: (12, "dog"), 7: (13, "horse"), 8: (4, "boat")}
"""The CIFAR-10 classes that PASCAL VOC has too, with their numbers and names there."""
SPLIT_SIZES = {"test": 1000, "train": 4000}
TARGET_COUNT, PORTRAIT_COUNT = 98, 96
MIDAS_SIZE = 128


class DataUnavailableError(Exception):
    """A case requires data that this source does not provide."""


def get_local_teacher(directory: Path, maps: str) -> str:
    """Return the backbone reference for `masks` or `depth` in a `--local` directory."""
    teachers = directory.absolute() / "teachers"
    return (
        f"midas:{teachers}/midas/midas_small.safetensors" if maps == "depth" else f"onnx:{teachers}/deeplab"
    )


def to_rgb_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


class PublicDataSource:
    """CIFAR-10 by torchvision, Yaofo Chen's ResNets by torch.hub, and map teachers from their hubs."""

    name = "public"
    RESNETS = "chenyaofo/pytorch-cifar-models"
    MAPS = (("masks", "torchvision:deeplabv3_mobilenet_v3_large"), ("depth", "midas:small"))

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.load_images, self.load_resnet = cache(self._load_images), cache(self._load_resnet)
        self.load_map_teacher = cache(self._load_map_teacher)

    def _load_images(self, split: str) -> tuple[Tensor, Tensor]:
        """Return (n, 3, 32, 32) RGB in [0, 1], and (n,) labels."""
        dataset = torchvision.datasets.CIFAR10(
            user_cache_path("ppap-benchmarks"), train=split == "train", download=True
        )
        return to_rgb_tensor(dataset.data[: SPLIT_SIZES[split]]), torch.tensor(
            dataset.targets[: SPLIT_SIZES[split]]
        )

    def _load_resnet(self, depth: int) -> nn.Module:
        """Load a ResNet: depth 20 is a teacher, and depth 56 is used only as the judge."""
        model = torch.hub.load(self.RESNETS, f"cifar10_resnet{depth}", pretrained=True, trust_repo=True)
        scale = torchvision.transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
        return self._freeze_on_device(nn.Sequential(scale, model))

    def _load_map_teacher(self, maps: str) -> nn.Module:
        """The torch teacher of `masks` or `depth`."""
        size = MIDAS_SIZE if maps == "depth" else None
        return loading.load_backbone(self.get_teacher_reference(maps), size, Hardware(self.device, "fp32"))

    def _freeze_on_device(self, model: nn.Module) -> nn.Module:
        return model.eval().requires_grad_(False).to(self.device)

    def get_teacher_reference(self, maps: str) -> str:
        """Return the backbone reference of the `masks` or `depth` teacher."""
        return dict(self.MAPS)[maps]

    @torch.no_grad()
    def predict_maps(self, maps: str, rgb: Tensor) -> Tensor:
        """A map teacher's (n, channels, 32, 32) output, on the CPU."""
        outputs = (self.load_map_teacher(maps)(batch.to(self.device)) for batch in rgb.split(16))
        return torch.cat([pool_maps(output).cpu() for output in outputs])

    @cached_property
    def targets(self) -> tuple[Tensor, Tensor, Tensor]:
        """Photos, model-labelled masks of VOC indices, and labels, with the classes in round-robin order."""
        photos, labels = self.load_images("train")
        columns = []
        for label, (voc_index, _) in VOC.items():
            candidates = photos[labels == label]
            class_mask = self.predict_maps("masks", candidates).argmax(1) == voc_index
            area = class_mask.float().mean((1, 2))
            indices = ((area >= 0.1) & (area <= 0.5)).nonzero()[: TARGET_COUNT // len(VOC), 0]
            columns.append([(candidates[k], class_mask[k] * voc_index, torch.tensor(label)) for k in indices])
        rows = [target for group in zip(*columns, strict=False) for target in group]
        if not rows:
            raise DataUnavailableError("The segmenter detects no instance of at least one class.")
        found, masks, classes = map(torch.stack, zip(*rows, strict=True))
        return found, masks, classes

    @property
    def faces(self) -> "FaceData":
        raise DataUnavailableError("No library publishes the faces prior. Pass --local.")

    @property
    def portrait_prior(self) -> ppap.Prior:
        raise DataUnavailableError("No library publishes the portrait prior. Pass --local.")


def pool_maps(maps: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(maps.reshape(len(maps), -1, *maps.shape[-2:]), 32).float()


class ConvertedOnnxBackbone(ppap.Backbone):
    """An ONNX model as a torch module, which passes gradients and runs on any device."""

    resizable, square, half_precision = False, True, True

    def __init__(self, directory: Path) -> None:
        import onnx
        import onnx2torch

        super().__init__()
        config, processor = (
            json.loads((directory / name).read_text()) for name in ("config.json", "preprocessor_config.json")
        )
        self.model = onnx2torch.convert(onnx.load(directory / "model.onnx"))
        self.size = processor["size"]["height"]
        self.mean, self.std = processor.get("image_mean", [0.0] * 3), processor.get("image_std", [1.0] * 3)
        self.labels = list(config.get("id2label", {}).values()) or None

    def forward(self, rgb: Tensor) -> Tensor:
        return self.model(self.preprocess(rgb))


class FaceData:
    """The face prior, a hair color classifier, unguided samples and a face detector."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        network, candidates = (
            runpy.run_path(str(directory / name)) for name in ("network.py", "yardstick.py")
        )
        scheduler = DDPMScheduler(**network["SCHEDULER"])
        self.prior = ppap.Denoiser(network["load"]().to(device), scheduler, shape=(3, 64, 64))
        self.teacher, self.colors = candidates["HairColour"](), candidates["COLOURS"]
        self.unguided = to_rgb_tensor(np.load(directory / "unguided.npz")["images"])
        self.detector = directory / "detector.xml"


class LocalDataSource(PublicDataSource):
    """A data directory, whose Python files are executed. A case requires only the files that it uses.

    cifar10/   test.npz and train.npz (`images`, `labels`); models.py with `load(depth)`
    teachers/  deeplab/ as an ONNX export; midas/midas_small.safetensors;
               targets.npz (`photos`, `masks`, `labels`)
    faces/     network.py, yardstick.py, unguided.npz and OpenCV's detector.xml
    portraits/ portraits.py with `PortraitPrior`, `load_transformer` and `sample_latents`;
               reference_features.npy
    """

    name = "local"

    def __init__(self, device: torch.device, directory: Path) -> None:
        super().__init__(device)
        self.directory = directory.absolute()
        sys.dont_write_bytecode = True  # do not write to the data directory

    def _load_images(self, split: str) -> tuple[Tensor, Tensor]:
        arrays = np.load(self.directory / "cifar10" / f"{split}.npz")
        return to_rgb_tensor(arrays["images"]), torch.from_numpy(arrays["labels"]).long()

    def _load_resnet(self, depth: int) -> nn.Module:
        return self._freeze_on_device(
            runpy.run_path(str(self.directory / "cifar10" / "models.py"))["load"](depth)
        )

    def _load_map_teacher(self, maps: str) -> nn.Module:
        if maps == "depth":
            return super()._load_map_teacher(maps)
        return self._freeze_on_device(ConvertedOnnxBackbone(self.directory / "teachers" / "deeplab"))

    def get_teacher_reference(self, maps: str) -> str:
        return get_local_teacher(self.directory, maps)

    @cached_property
    def targets(self) -> tuple[Tensor, Tensor, Tensor]:
        arrays = np.load(self.directory / "teachers" / "targets.npz")
        masks, labels = (torch.from_numpy(arrays[name]).long() for name in ("masks", "labels"))
        return to_rgb_tensor(arrays["photos"]), masks, labels

    @cached_property
    def faces(self) -> FaceData:
        return FaceData(self.directory / "faces", self.device)

    @cached_property
    def portrait_prior(self) -> ppap.Prior:
        prior = self._portrait_module["PortraitPrior"]()
        for network in prior.networks():
            network.to(self.device)
        return prior

    @cached_property
    def _portrait_module(self) -> dict[str, Any]:
        return runpy.run_path(str(self.directory / "portraits" / "portraits.py"))

    @cached_property
    @torch.no_grad()
    def portrait_photos(self) -> Tensor:
        """Unguided portraits from the author's sampler, whose maps are the targets."""
        module = self._portrait_module
        latents = module["sample_latents"](module["load_transformer"](), range(PORTRAIT_COUNT))
        batches = latents.to(self.device).split(16)
        return torch.cat([self.portrait_prior.decode(batch) for batch in batches]).clamp(0, 1).cpu()

    @cached_property
    def portrait_features(self) -> Tensor:
        """DINOv2 features of 480 other such portraits."""
        return torch.from_numpy(np.load(self.directory / "portraits" / "reference_features.npy")).float()


def create_data_source(device: torch.device, directory: Any) -> PublicDataSource:
    return PublicDataSource(device) if directory is None else LocalDataSource(device, directory)
