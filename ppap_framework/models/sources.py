"""References and fingerprints of the models behind saved experts and cache entries."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from .. import registry
from ..config import Section
from ..contracts.backbone import Backbone
from ..contracts.task import compute_loss, dump_options
from ..contracts.teacher import Teacher
from ..errors import ModelError, ResourceError
from ..files import cache, fingerprint, images, storage
from .functions import FunctionBackbone

PROBE_VALUE_COUNT, PROBE_RTOL = 64, 0.02
"""The number of teacher outputs that a manifest stores, and their relative L2 tolerance across machines."""


class Source(Section):
    """The origin of a model. Manifests store only hub references; local paths are stored in the cache."""

    reference: str | None = None
    fingerprint: str = Field(pattern="^[0-9a-f]{20}$")
    behaviour: tuple[float, ...] = Field(default=(), max_length=4096)
    """The result of `sample_probe_outputs`, for a teacher."""
    probe_version: Literal[1, 2] = 1
    """The images behind `behaviour`: 1 for the four of formats 1 and 2, and 2 for the two of `Teacher`."""

    @classmethod
    def from_reference(
        cls, reference: str | None, digest: str, behaviour: tuple[float, ...] = ()
    ) -> "Source":
        """Create the source of a loaded model.

        Args:
            reference: The reference that loads the model, if any. A local one is stored in the cache.
            digest: The model's fingerprint.
            behaviour: The result of `sample_probe_outputs`, for a teacher.

        Returns:
            A source that contains no local path.
        """
        if reference and not _is_hub_reference(reference):
            with suppress(ResourceError):
                storage.write_atomically(cache.get_cache_directory() / "local" / digest, reference.encode())
            reference = None
        return cls(reference=reference, fingerprint=digest, behaviour=behaviour, probe_version=2)

    def resolve_reference(self) -> str | None:
        """Return the hub reference, or the local reference cached for this fingerprint, or None."""
        if self.reference and not _is_hub_reference(self.reference):
            raise ModelError(f"The manifest names a path, {self.reference!r:.80}, which is never followed.")
        local_entry = cache.get_cache_directory() / "local" / self.fingerprint
        with suppress(OSError):
            return self.reference or local_entry.read_text("utf-8")
        return None


def _is_hub_reference(reference: str) -> bool:
    """Whether `reference` is a hub name that no model in the working directory shadows."""
    match = len(reference) <= 200 and re.fullmatch(r"([\w-]{2,}:)*(\w[\w.-]*(/\w[\w.-]*)?(@\w+)?)", reference)
    if not match:
        return False
    return not any(Path(match[2], name).is_file() for name in ("", "config.json", "model_index.json"))


def hash_backbone_weights(model: Backbone) -> str:
    """Return the fingerprint that manifests store: of the weights, or of `identity()` without any (ONNX)."""
    digest, identity = fingerprint.compute_weights_sha256(model), model.identity()
    return digest if identity is None or model.state_dict() else cache.compute_digest(identity)


def _create_version_1_probe(size: images.Size) -> Tensor:
    """Return (4, 3, *size) deterministic images: noise, color patches, a dark image and a bright one."""
    generator = torch.Generator().manual_seed(0)
    noise, patches, gradient = (
        images.resize_batch(torch.rand(1, 3, *grid, generator=generator), size)
        for grid in (size, (4, 4), (2, 2))
    )
    return torch.cat([noise, patches, patches.flip(-1) * 0.3, 1 - gradient * 0.3])


def _run_in_float32(teacher: Teacher, rgb: Tensor) -> Tensor:
    """Return the teacher's uncalibrated outputs, computed without autocast."""
    float32_teacher = teacher.with_image_size(teacher.image_size)
    float32_teacher.hardware = replace(teacher.hardware, precision="fp32")
    with torch.no_grad():
        return float32_teacher.raw(rgb.to(teacher.hardware.device)).cpu()


def sample_probe_outputs(teacher: Teacher, probe_version: int = 2) -> tuple[float, ...]:
    """Return up to `PROBE_VALUE_COUNT` of the teacher's mean-centered outputs on the probe images."""
    if probe_version == 1:
        outputs = _run_in_float32(teacher, _create_version_1_probe(teacher.image_size))
    else:
        outputs = teacher.probe_outputs.cpu()
    return tuple(cache.sample_values(outputs - outputs.mean(), PROBE_VALUE_COUNT))


def require_same(source: Source, teacher: Teacher) -> None:
    """Raise `ModelError` unless `teacher` reproduces the probe outputs stored in `source`."""
    if not source.behaviour:
        return
    if not cache.is_close(source.behaviour, sample_probe_outputs(teacher, source.probe_version), PROBE_RTOL):
        raise ModelError(
            "These experts were trained on another backbone: the outputs on the probe images differ by more "
            f"than {PROBE_RTOL} (relative L2). The weights match, so check the preprocessing and forward()."
        )


def compute_teacher_key(teacher: Teacher, source: Source, generated: Tensor) -> str:
    """Compute the cache key of a teacher.

    Args:
        teacher: The task and its backbone.
        source: The backbone's fingerprint and probe outputs.
        generated: (batch, 3, H, W) probe images from the prior, in [0, 1].

    Returns:
        A digest of the teacher's weights, code and options, and of its outputs and transfer losses. It does
        not depend on the guidance loss, which neither labels nor trained weights use.
    """
    task, backbone = teacher.task, teacher.backbone
    task_state = {name: value for name, value in vars(task).items() if isinstance(value, str | int | float)}
    task_options = fingerprint.hash_content(dump_options(task))
    base_key = cache.compute_digest(
        [task.name, task_options, task_state, registry.get_plugin_version("tasks", task.name)],
        [source.fingerprint, registry.get_plugin_version("backbones", backbone.reference)],
        [backbone.size, backbone.labels, backbone.identity(), backbone.part, backbone.own_processing],
        [teacher.shape, teacher.hardware.precision if backbone.half_precision else None],
        fingerprint.hash_code(task, exclude={"guidance_loss"}),
        fingerprint.hash_code(*backbone.modules()),
        # Bytecode differs between Python versions, so it is not in `identity`, which manifests depend on.
        backbone.hash_function() if isinstance(backbone, FunctionBackbone) else None,
    )
    # A function has no weights that identify it, so it gets more images.
    is_function = isinstance(backbone, FunctionBackbone)
    rgb = torch.cat([generated, generated.flip(-1, -2)]) if is_function else generated[:1]
    generated_outputs = _run_in_float32(teacher, rgb)
    outputs = torch.cat([teacher.probe_outputs.cpu(), generated_outputs])
    losses = compute_loss(task, "transfer", outputs, outputs.roll(1, 0))
    return cache.resolve_cache_key(
        base_key, [torch.tensor(source.behaviour), generated_outputs, losses], 1e-3
    )
