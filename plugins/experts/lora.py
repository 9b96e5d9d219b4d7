"""LoRA experts, as in the paper: the backbone with trainable adapters, biases and batch norms."""

import re
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ppap_framework.config import Recipe, Section, Side
from ppap_framework.contracts.expert import Examples, Expert, ExpertSpec, NoisySample
from ppap_framework.contracts.teacher import Teacher
from ppap_framework.contracts.transforms import flip_and_shift
from ppap_framework.errors import ModelError
from ppap_framework.files.images import resize_batch

from . import input_adapter
from .surrogate_gradient import SurrogateGradientMode

REDUCED_SIZES = (64, 128, 256)
"""The input sizes that a small time budget may select in place of the teacher's."""
FREQUENCY_COUNT = 4
"""Sinusoid frequencies in the log SNR embedding."""
VIEWS = ((1.0, 0.5, 0.5), (0.0, 0.4, 0.6), (1.0, 0.6, 0.4), (0.0, 0.3, 0.3))
"""Arguments of `flip_and_shift` for each view. The first is the identity."""


class LoraExpert(Expert):
    name = "lora"
    max_training_steps = 2000
    jittered: Tensor
    """Whether training used `flip_and_shift`, which makes augmented views valid during guidance."""

    class Settings(Section):
        rank: int | None = Field(default=None, ge=1, le=1024)
        """Adapter rank. Default: the backbone's."""
        alpha: float = Field(default=8.0, gt=0)
        """An adapter's output is scaled by alpha / rank."""
        tune: Literal["adapters", "all"] = "adapters"
        """`all` fine-tunes every weight."""
        student: str | None = None
        """Another backbone with the same outputs, to adapt instead of the teacher's."""
        size: Side | None = None
        """Side of the expert's input in pixels. Default: by `max_minutes`, up to the teacher's."""
        denoise: bool = True
        """Prepend a linear denoiser and a learned stem. The paper uses neither."""
        blend: float = Field(default=0.3, ge=0, le=1)
        """During guidance, the weight of the prior's predicted `x0` in the expert's input."""
        softness: float = Field(default=0.1, ge=0)
        """During guidance, ReLU backpropagates like a softplus of this width."""
        views: int = Field(default=4, ge=1, le=4)
        """During guidance, average this many flipped and shifted views, if training used augmentation."""
        time_conditioned: bool = False
        """Condition the batch norms on the log SNR."""

    @classmethod
    def student(cls, recipe: Recipe) -> str | None:
        return recipe.lora.student

    @classmethod
    def settings(cls, recipe: Recipe) -> Any:
        return recipe.lora.model_dump(exclude={"blend", "softness", "views", "student"})

    @classmethod
    def list_size_settings(cls, spec: ExpertSpec) -> list[dict[str, Any]]:
        backbone = spec.teacher.backbone
        if not (backbone.resizable and backbone.size):
            return []
        return [{"size": size} for size in (*REDUCED_SIZES, None) if size is None or size < backbone.size]

    def __init__(self, spec: ExpertSpec) -> None:
        super().__init__(spec)
        teacher, space, settings = spec.teacher, spec.space, spec.recipe.lora
        if not teacher.backbone.differentiable:
            raise ModelError(
                'kind="lora" needs gradients, but the backbone is not differentiable. Name a torch '
                'student with the same outputs, lora={"student": "timm:NAME"}, or use kind="readout".'
            )
        self.lora = settings
        self.views, self.softness = 1, 0.0  # Training values. `finished` sets those for guidance.
        self.register_buffer("jittered", torch.tensor(False))
        self.wiener = input_adapter.WienerDenoiser(space.shape) if settings.denoise else None
        self.stem = input_adapter.Stem(space) if settings.denoise or space.is_latent else None
        self.net = _copy_module(teacher, teacher)
        backbone = self.net.backbone
        backbone.continuous = True
        if settings.size and backbone.resizable:
            backbone.size = settings.size
        placement = backbone.placement()
        if placement.layers and settings.tune == "adapters":
            from peft import LoraConfig, inject_adapter_in_model

            layer_pattern = "|".join(map(re.escape, placement.layers))
            rank = settings.rank or placement.rank
            lora_config = LoraConfig(r=rank, lora_alpha=settings.alpha, target_modules=layer_pattern)
            inject_adapter_in_model(lora_config, backbone)
        module: Any
        for module in backbone.modules():
            if hasattr(module, "lora_A") and isinstance(conv := module.base_layer, nn.Conv2d):
                module.lora_A["default"].dilation = conv.dilation  # peft does not copy the dilation.
            for name, weight in module.named_parameters(recurse=False):
                if name == "bias" or isinstance(module, _BatchNorm) or settings.tune == "all":
                    weight.requires_grad_(weight.is_floating_point())
        # The log SNR enters as a learned shift of each batch norm's output.
        norms = self._find_batch_norms() if settings.time_conditioned else []
        self.shifts = nn.ParameterList(torch.zeros(2 * FREQUENCY_COUNT, norm.num_features) for norm in norms)
        if settings.time_conditioned and not norms:
            raise ModelError("lora.time_conditioned needs a backbone with batch norms.")
        if not any(weight.requires_grad for weight in self.parameters()):
            raise ModelError('The backbone has no weights to adapt. Use kind="readout".')

    def _find_batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.net.modules() if isinstance(module, _BatchNorm)]

    def train(self, mode: bool = True) -> Self:
        """Set only the batch norms to training mode, so that they track this range. Dropout stays off."""
        super().train(False)
        self.training = mode
        for norm in self._find_batch_norms():
            norm.train(mode)
        return self

    def begin(self, examples: Examples, first: bool) -> None:
        clean, decode = examples.clean, examples.sample.decode
        assert clean is not None
        self.jittered.fill_(examples.jittered)
        if first and self.wiener:
            self.wiener.fit_to_samples(clean)
        if first and self.stem:
            rgb = torch.cat([decode(latent) for latent in clean[:16].split(1)])
            self.stem.fit_to_samples(clean[:16], rgb)

    def owned(self) -> dict[str, Tensor]:
        norm_buffer_ids = {id(buffer) for norm in self._find_batch_norms() for buffer in norm.buffers()}
        return {
            name: value
            for name, value in super().owned().items()
            if value.requires_grad or id(value) in norm_buffer_ids or not name.startswith("net.")
        }

    def forward(self, sample: NoisySample) -> Tensor:
        x = self.wiener(sample.x, sample.log_snr) if self.wiener else sample.x
        if self.lora.blend and sample.x0 is not None:
            x = x + self.lora.blend * (sample.x0 - x).detach()
        rgb = self.stem(x) if self.stem else sample.decode(x)
        size = sample.size
        if self.views > 1:
            rgb = torch.cat([flip_and_shift(rgb, *view) for view in VIEWS[: self.views]])
        with (
            self._condition_on_log_snr(sample.log_snr),
            SurrogateGradientMode(self.softness) if self.softness else nullcontext(),
        ):
            output = self.net(rgb if self.net.backbone.size else resize_batch(rgb, size), size)
        return output.unflatten(0, (self.views, -1)).mean(0)

    def _condition_on_log_snr(self, log_snr: Tensor) -> ExitStack:
        """Return a context in which each batch norm's output is shifted by an embedding of `log_snr`."""
        hooks = ExitStack()
        if self.shifts:
            phases = log_snr.repeat(self.views)[:, None] / 2.0 ** torch.arange(FREQUENCY_COUNT).to(log_snr)
            embedding = torch.cat([phases.sin(), phases.cos()], 1)
            for projection, norm in zip(self.shifts, self._find_batch_norms(), strict=True):
                hooks.enter_context(
                    norm.register_forward_hook(partial(_add_channel_shift, embedding @ projection))
                )
        return hooks

    def finished(self) -> Expert:
        """Return a copy with the adapters merged in float32, so that it runs as fast as the backbone."""
        from peft.tuners.lora import LoraLayer

        merged = _copy_module(self, self.net)
        for name, layer in list(merged.named_modules()):
            if isinstance(layer, LoraLayer):
                layer.merge()
                merged.set_submodule(name, layer.get_base_layer())
        merged.views = self.lora.views if self.jittered else 1
        merged.softness = self.lora.softness
        return merged.eval().requires_grad_(False)


def _copy_module(module: Any, teacher: Teacher) -> Any:
    """Deep-copy `module`, but share the task and hardware of `teacher`."""
    return deepcopy(module, {id(teacher.task): teacher.task, id(teacher.hardware): teacher.hardware})


def _add_channel_shift(shift: Tensor, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output + shift.view(*shift.shape, *[1] * (output.ndim - 2))
