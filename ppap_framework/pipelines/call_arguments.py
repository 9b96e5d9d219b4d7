"""The keyword arguments of each pipeline call: the user's, ours, and placeholders for missing inputs."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..config import Solver
from ..errors import InputError
from ..sampling.runner import Batch
from .modular import get_modular_parameters, is_modular

RESERVED_ARGUMENTS = {
    "num_inference_steps": "steps=",
    "generator": "seed=",
    "num_images_per_prompt": "n=",
    "output_type": "result.pil()",
}
"""The arguments that we set on each call, and what the user sets instead."""
PROMPT_ARGUMENT = re.compile(r"(negative_)?(pooled_)?prompt(_\d|_embeds\w*|_attention_mask\w*)?")
IMAGE_ARGUMENT = re.compile(r"(control_|mask_)?image")
PLACEHOLDER_COLORS = {"image": "gray", "mask_image": "white", "control_image": "black"}


@cache
def _get_call_parameters(pipeline_class: type) -> dict[str, inspect.Parameter]:
    """A subclass whose `__call__` takes `**kwargs` also accepts the parameters of its base class."""
    parameters: dict[str, inspect.Parameter] = {}
    for cls in pipeline_class.__mro__:
        if "__call__" in vars(cls):
            own = inspect.signature(vars(cls)["__call__"]).parameters
            parameters = {**own, **parameters}
            if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values()):
                break
    return parameters


def _is_batched(value: Any) -> bool:
    is_image_batch = isinstance(value, Tensor | np.ndarray) and value.ndim == 4
    return (isinstance(value, list) or is_image_batch) and len(value) > 1


def _select_rows(value: Any, indices: Sequence[int]) -> Any:
    if isinstance(value, str):
        return [value] * len(indices)
    rows = [index % len(value) for index in indices]
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


@dataclass(frozen=True)
class CallArguments:
    """Builds the arguments with which a pipeline generates a batch."""

    pipeline: Any
    denoiser: Any
    user_arguments: Mapping[str, Any]
    per_image_names: tuple[str, ...] = ()
    """The image arguments whose list has an item for each image, rather than each ControlNet or reference."""
    use_placeholders: bool = False

    def __post_init__(self) -> None:
        if unknown := sorted(self.user_arguments.keys() - self.parameters.keys()):
            raise InputError(f"{type(self.pipeline).__name__} takes no argument {unknown[0]!r}.")
        if reserved := sorted(self.user_arguments.keys() & RESERVED_ARGUMENTS.keys()):
            raise InputError(
                f"ppap sets {reserved[0]} for each call. Use {RESERVED_ARGUMENTS[reserved[0]]} instead."
            )

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        if is_modular(self.pipeline):
            return get_modular_parameters(self.pipeline)
        return _get_call_parameters(self.pipeline.__class__)

    @property
    def accepts_prompts(self) -> bool:
        return "prompt" in self.parameters and not self.user_arguments.keys() & {"prompt", "prompt_embeds"}

    @property
    def class_count(self) -> int:
        if "class_labels" not in self.parameters:
            return 0
        return (
            self.denoiser.config.get("num_class_embeds")
            or self.denoiser.config.get("num_embeds_ada_norm")
            or 0
        )

    def list_variants(self) -> Iterator["CallArguments"]:
        """Yield the interpretations of the user's arguments, for the pipeline to accept or reject in turn."""
        batched = [
            name
            for name, value in self.user_arguments.items()
            if IMAGE_ARGUMENT.fullmatch(name) and _is_batched(value)
        ]
        for use_placeholders in (False, True):
            for count in range(len(batched) + 1):
                for names in combinations(batched, count):
                    yield replace(self, per_image_names=names, use_placeholders=use_placeholders)

    def build_arguments(self, settings: Solver, batch: Batch, output_type: str) -> dict[str, Any]:
        """Return the keyword arguments of the call that generates `batch`."""
        if self.user_arguments.get("padding_mask_crop") is not None:
            output_type = "pil"  # pipelines paste the crop into the original with PIL
        arguments = {
            "num_inference_steps": settings.steps,
            "generator": batch.generators,
            "output_type": output_type,
        }
        arguments |= self._get_batch_arguments(batch)
        if settings.cfg is not None:
            arguments |= self._get_cfg_arguments(settings.cfg, len(batch.prompts))
        if settings.size:
            arguments |= {
                "height": settings.size[0],
                "width": settings.size[1],
                "use_resolution_binning": False,
            }
        if self.use_placeholders:
            arguments = self.get_placeholder_inputs(settings) | arguments
        return {
            **self.user_arguments,
            **{name: value for name, value in arguments.items() if name in self.parameters},
        }

    def _get_batch_arguments(self, batch: Batch) -> dict[str, Any]:
        indices = batch.image_indices
        given = {name: value for name, value in self.user_arguments.items() if value is not None}
        prompts = {name: value for name, value in given.items() if PROMPT_ARGUMENT.fullmatch(name)}
        arguments = {name: _select_rows(given[name], indices) for name in self.per_image_names}
        has_prompt_list = any(not isinstance(value, str) and len(value) > 1 for value in prompts.values())
        if self.class_count:
            return arguments | {"class_labels": [int(prompt) for prompt in batch.prompts]}
        if self.accepts_prompts:
            arguments["prompt"] = list(batch.prompts)
        elif not (prompts and (arguments or has_prompt_list)):
            count_parameter = "batch_size" if "batch_size" in self.parameters else "num_images_per_prompt"
            return arguments | {count_parameter: len(indices)}
        return {name: _select_rows(value, indices) for name, value in prompts.items()} | arguments

    def _get_cfg_arguments(self, cfg: float, image_count: int) -> dict[str, Any]:
        guidance_scale = self.parameters.get("guidance_scale")
        if guidance_scale and guidance_scale.default is not None:
            return {"guidance_scale": cfg}
        has_negative = any(
            self.user_arguments.get(name) is not None
            for name in ("negative_prompt", "negative_prompt_embeds")
        )
        if has_negative or cfg <= 1 or "true_cfg_scale" not in self.parameters:
            return {"true_cfg_scale": cfg}
        # Qwen-Image applies `true_cfg_scale` only if it gets a negative prompt. Its authors use a space.
        if "prompt_embeds" in self.user_arguments:
            raise InputError(f"cfg={cfg} needs negative_prompt_embeds beside prompt_embeds in ppap.Pipeline.")
        return {
            "true_cfg_scale": cfg,
            "negative_prompt": [" "] * image_count if self.accepts_prompts else " ",
        }

    def get_placeholder_inputs(self, settings: Solver) -> dict[str, Any]:
        """Return inputs with which an editing or controlled pipeline generates without a constraint."""
        if is_modular(self.pipeline):  # an image would select another workflow
            return {}
        height, width = settings.size or self._get_default_size()
        inputs: dict[str, Any] = {
            name: Image.new("RGB", (width, height), color) for name, color in PLACEHOLDER_COLORS.items()
        }
        inputs |= {"use_resolution_binning": False, "intermediate_timesteps": None}
        control_name = "control_image" if "control_image" in self.parameters else "image"
        if control_count := len(getattr(self.pipeline.components.get("controlnet"), "nets", ())):
            inputs[control_name] = [inputs[control_name]] * control_count
        if "image" not in self.user_arguments:
            inputs["strength"] = 1.0
        if control_name not in self.user_arguments:
            inputs["controlnet_conditioning_scale"] = [0.0] * control_count or 0.0
            inputs["adapter_conditioning_scale"] = 0.0
        if not self.user_arguments.keys() & {"ip_adapter_image", "ip_adapter_image_embeds"}:
            inputs |= self._get_ip_adapter_placeholders(settings, inputs["mask_image"].size)
        return {
            name: inputs[name] for name in inputs.keys() & self.parameters.keys() - self.user_arguments.keys()
        }

    def _get_ip_adapter_placeholders(self, settings: Solver, size: tuple[int, int]) -> dict[str, Any]:
        projections = getattr(getattr(self.denoiser, "encoder_hid_proj", None), "image_projection_layers", ())
        if not projections:
            return {}
        if self.pipeline.components.get("image_encoder"):
            return {"ip_adapter_image": [Image.new("RGB", size, "gray")] * len(projections)}
        # Without an image encoder, pass zeros, which are also the unconditional embedding.
        default_cfg = self.user_arguments.get("guidance_scale", self.parameters["guidance_scale"].default)
        uses_cfg = (default_cfg if settings.cfg is None else settings.cfg) > 1
        has_cfg_rows = uses_cfg and "negative_ip_adapter_image_embeds" not in self.parameters
        embeddings = []
        for projection in projections:
            width = next(layer.in_features for layer in projection.modules() if isinstance(layer, nn.Linear))
            token_axis = (1,) if hasattr(projection, "latents") else ()
            embeddings.append(torch.zeros(1 + has_cfg_rows, 1, *token_axis, width, dtype=self.denoiser.dtype))
        return {"ip_adapter_image_embeds": embeddings}

    def _get_default_size(self) -> tuple[int, int]:
        size = (
            getattr(self.pipeline, "default_sample_size", None)
            or self.denoiser.config.get("sample_size")
            or 64
        )
        height, width = (size, size) if isinstance(size, int) else size
        factor = getattr(self.pipeline, "vae_scale_factor", 1)
        return height * factor, width * factor
