"""A plain network and its scheduler as a prior."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..contracts.prior import Prediction, Prior
from ..errors import InputError, ModelError, format_exception
from ..files.images import Size
from ..noise import Level
from ..patching import use_eval_mode
from .activations import unwrap_compiled
from .parameterization import clip_prediction, get_clipping_flags, infer_parameterization
from .winograd import use_fast_convolutions

_INPUT_FORMATS: WeakKeyDictionary[nn.Module, dict[Any, tuple[bool, bool]]] = WeakKeyDictionary()
"""The results of `Denoiser._select_input_format`, since a pipeline is wrapped again in each job."""


class Denoiser(Prior):
    """Use a plain network on pixels in [-1, 1] as a prior.

    Args:
        net: Called as `net(x, t)`, with `x` shaped (batch, C, H, W) and `t` shaped (batch,). It returns what
            the scheduler's `prediction_type` names.
        scheduler: The diffusers scheduler that it was trained with.
        shape: (C, H, W) of one sample.
        classes: The number or the names of the classes of a conditional network. It is then called as
            `net(x, t, labels)`, and a prompt names the class.
    """

    _channels_last: bool

    def __init__(
        self, net: nn.Module, scheduler: Any, shape: Sequence[int], *, classes: int | Sequence[str] = ()
    ) -> None:
        if not isinstance(net, nn.Module):
            raise InputError(f"net: expected a torch module, but got a {type(net).__name__}.")
        if not isinstance(shape, Sequence) or len(shape) != 3 or min(shape) < 1:
            raise InputError(f"shape: expected (channels, height, width), but got {shape!r}.")
        self.denoiser = net
        self.shape = (shape[0], shape[1], shape[2])
        self.parameterization = infer_parameterization(scheduler)
        self.schedule = self.parameterization.schedule
        self.classes = [str(index) for index in range(classes)] if isinstance(classes, int) else classes
        self.conditional = bool(self.classes)
        if scheduler.config.get("variance_type") in ("fixed_large", "learned_range"):
            self.variance_type = scheduler.config.variance_type
        if get_clipping_flags(scheduler) == ["clip_sample"]:
            self.clip = scheduler.config.get("clip_sample_range", 1.0)
        self._has_class_labels = (
            "class_labels" in inspect.signature(type(unwrap_compiled(net)).forward).parameters
        )
        formats = _INPUT_FORMATS.setdefault(net, {})
        key = (self.shape, self.conditional, self.device)
        if key not in formats:
            self._select_input_format()
            formats[key] = self.schedule.integer_timesteps, self._channels_last
        self.schedule.integer_timesteps, self._channels_last = formats[key]

    def _select_input_format(self) -> None:
        """Prefer float timesteps and channels-last input, which a lookup table or `view` rejects."""
        x = torch.zeros(2, *self.shape, device=self.device)
        labels = self.condition(list(self.classes[:1]) * 2, 1.0, (0, 0))
        errors = {}
        for self.schedule.integer_timesteps, self._channels_last in product((False, True), (True, False)):
            try:
                with torch.no_grad(), use_eval_mode([self.denoiser]):
                    output = self._call_network(x, Level(0.0), labels)
                break
            except Exception as error:
                errors[self.schedule.integer_timesteps] = error
        else:
            raise ModelError(
                f"The network fails on x shaped {tuple(x.shape)} and t shaped (2,) "
                f"({format_exception(errors[False])}). Check `shape`, or wrap it so that it takes (x, t)."
            ) from errors[False]
        shape_with_variance = (2, 2 * self.shape[0], *self.shape[1:])
        if output.shape not in (x.shape, shape_with_variance):
            raise ModelError(f"The network returns {tuple(output.shape)} for x shaped {tuple(x.shape)}.")

    def condition(self, prompts: Sequence[str], cfg: float, size: Size, **extra: Tensor) -> Any:
        if not self.classes:
            return None
        return torch.tensor([self.classes.index(prompt) for prompt in prompts], device=self.device)

    def _call_network(self, x: Tensor, level: Level, labels: Tensor | None) -> Tensor:
        timesteps = x.new_full(x.shape[:1], self.parameterization.get_timestep(level))
        if self.schedule.integer_timesteps:
            timesteps = timesteps.round().long()
        weight_dtypes = (weight.dtype for weight in self.denoiser.parameters() if weight.element_size() > 1)
        dtype = getattr(self.denoiser, "dtype", None) or next(weight_dtypes, x.dtype)
        channels_last = self._channels_last and x.device.type == "cpu"
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        sample = (
            (x * self.parameterization.get_input_scale(level))
            .to(dtype)
            .contiguous(memory_format=memory_format)
        )
        with use_fast_convolutions() if channels_last else nullcontext():
            if labels is None:
                output = self.denoiser(sample, timesteps)
            elif self._has_class_labels:
                output = self.denoiser(sample, timesteps, class_labels=labels)
            else:
                output = self.denoiser(sample, timesteps, labels)
        return (output if isinstance(output, Tensor) else output[0]).float()

    def predict(self, x: Tensor, level: Level, condition: Any) -> Prediction:
        output = self._call_network(x, level, condition)
        channel_count = x.shape[1]
        a, b = self.parameterization.get_x0_coefficients(level)
        x0 = a * x + b * output[:, :channel_count]
        if not self.clip:
            x0 = clip_prediction(self.parameterization.scheduler, x0)
        has_variance = self.variance_type == "learned_range"
        return Prediction(x0, output[:, channel_count:].detach() if has_variance else None)
