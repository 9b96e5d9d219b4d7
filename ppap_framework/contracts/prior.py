"""The contract for a frozen diffusion model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

from ..errors import InputError, PluginError, PPAPError, format_exception
from ..files.images import Size
from ..hardware import Hardware, explain_out_of_memory, memoize_per_job
from ..noise import Level, Schedule, create_generator, sample_noise
from ..patching import use_eval_mode


@dataclass(frozen=True)
class Prediction:
    """The result of one denoiser call."""

    x0: Tensor
    """(batch, C, H, W): the predicted clean sample, in float32."""
    variance: Tensor | None = None
    """(batch, C, H, W): the extra channels of a model with `variance_type = "learned_range"`."""


class BasePrior(ABC):
    """The members that `Prior` and `Pipeline` share: a denoiser, its schedule, and a map to and from RGB."""

    denoiser: nn.Module
    """The denoising network. Readout experts hook its modules."""
    shape: tuple[int, int, int]
    """(C, H, W) of one sample."""
    schedule: Schedule
    taps: tuple[str, ...] = ()
    """Names of the denoiser's modules that readouts may read. If empty, a forward pass selects them."""
    reference: str | None = None
    """The string that loads this model again, with its revision if it has one."""
    name: str | None = None
    """Its hub id, which selects a recipe's `[priors.NAME]` table."""
    clip: float | None = None
    """The predicted x0 is clamped to this magnitude before guidance."""
    variance_type: str = "fixed_small"
    """The variance of the DDPM solver, by diffusers' name for it."""
    conditional: bool = False
    """Whether it accepts prompts."""
    classes: Sequence[str] = ()
    """The only prompts that a class-conditional prior accepts."""
    cfg: float = 5.0
    """The classifier-free guidance scale where a recipe sets none."""
    encoder: nn.Module | None = None
    """The network that defines the latent space, or None for a pixel prior."""
    latent_scale: float = 1.0
    downscale: int = 1
    """Pixels along the side of one latent."""
    multiple: int = 1
    """A sample's height and width must be multiples of this."""
    pipeline: Any = None
    """The diffusers pipeline that this prior was made from."""
    movable: bool = False
    """True if it was loaded from a reference. The caller's own objects stay on their device."""
    runner_class: ClassVar[Any] = None
    """The `sampling.runner.Runner` that generates its batches. None selects the solver loop."""

    @abstractmethod
    def check_behavior(self, hardware: Hardware, size: Size | None) -> None:
        """Run the prior once at this image size, and raise a `PPAPError` if it cannot be used."""

    def decode(self, samples: Tensor) -> Tensor:
        """Convert samples to images. By default one channel is grayscale, and a fourth is dropped.

        Args:
            samples: (batch, C, H, W).

        Returns:
            (batch, 3, H * downscale, W * downscale) RGB, nominally in [0, 1].
        """
        rgb = samples[:, :3] if samples.shape[1] >= 3 else samples[:, :1].expand(-1, 3, -1, -1)
        return rgb / 2 + 0.5

    def encode(self, rgb: Tensor) -> Tensor:
        """Convert images to samples.

        Args:
            rgb: (batch, 3, height, width) in [0, 1].

        Returns:
            (batch, C, height / downscale, width / downscale).
        """
        channel_count = self.shape[0]
        if channel_count not in (1, 3) or self.downscale != 1:
            raise InputError(
                f"{type(self).__name__} cannot encode RGB images: its samples have {channel_count} channels "
                f"and downscale={self.downscale}, and it does not define `encode`."
            )
        return (rgb if channel_count == 3 else rgb.mean(1, keepdim=True)) * 2 - 1

    def feature_map(self, output: Any, x: Tensor) -> Tensor | None:
        """Reshape the output of a hooked module to a feature map. By default, tokens are in row-major order.

        Args:
            output: What the module returned.
            x: The noisy sample, (batch, C, H, W).

        Returns:
            (batch, channels, h, w), or None if the output is not spatial.
        """
        members = output if isinstance(output, tuple | list) else [output]
        tensors = [member for member in members if isinstance(member, Tensor)]
        if tensors and tensors[0].ndim == 4:
            return tensors[0]
        height, width = x.shape[2:]
        patch_sizes = [size for size in (1, 2, 4, 8, 16) if height % size == 0 and width % size == 0]
        for tokens in reversed(tensors):  # a dual-stream block returns the text tokens first
            for patch_size in patch_sizes:
                if tokens.ndim == 3 and tokens.shape[1] * patch_size**2 == height * width:
                    return rearrange(tokens, "b (h w) c -> b c h w", h=height // patch_size)
        return None

    def networks(self) -> list[nn.Module]:
        """Return every module that affects the samples. They are moved and hashed together."""
        return [self.denoiser, *([self.encoder] if self.encoder else [])]

    def settings(self) -> Any:
        """Return JSON of everything but weights that affects the samples, for cache keys."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.denoiser.parameters(), torch.empty(0)).device

    def get_image_size(self, size: Size | None = None) -> Size:
        """Validate and return `size`, a height and width in pixels. None gives the prior's own."""
        multiple = self.downscale * self.multiple
        if size and (size[0] % multiple or size[1] % multiple):
            raise InputError(
                f"This prior needs a height and width that are multiples of {multiple}, not {size}."
            )
        return size or (self.shape[1] * self.downscale, self.shape[2] * self.downscale)

    def get_sample_shape(self, size: Size | None = None) -> tuple[int, int, int]:
        """Return (C, H, W) of the sample for an image of this size."""
        height, width = self.get_image_size(size)
        return self.shape[0], height // self.downscale, width // self.downscale


class Prior(BasePrior):
    """A diffusion model that predicts x0 from `x = alpha * x0 + sigma * noise`.

    A subclass sets `denoiser`, `shape` and `schedule`, and defines `predict`.
    """

    upsampler: "Prior | None" = None
    """A second, unguided stage. Its `condition` also gets the first stage's samples as `low_resolution`."""
    steps: int = 25
    """The number of steps that it takes as an upsampler."""

    @abstractmethod
    def predict(self, x: Tensor, level: Level, condition: Any) -> Prediction:
        """Denoise a batch. With classifier-free guidance, run the conditional pass first.

        Args:
            x: Noisy samples, (batch, C, H, W).
            level: Their noise level.
            condition: What `condition` returned for this batch.

        Returns:
            The predicted x0, attached to its autograd graph.
        """

    def condition(self, prompts: Sequence[str], cfg: float, size: Size, **extra: Tensor) -> Any:
        """Compute the conditioning of a batch, once for all its steps.

        Args:
            prompts: One for each image.
            cfg: The classifier-free guidance scale.
            size: The image height and width in pixels.
            **extra: `low_resolution`, for an upsampler.

        Returns:
            Any value. It is passed to `predict`.
        """
        return None

    def check_behavior(self, hardware: Hardware, size: Size | None) -> None:
        shape = getattr(self, "shape", None)
        if not isinstance(shape, tuple | list) or len(shape) != 3:
            raise create_contract_error(self, "must set `shape` to (channels, height, width)")
        self.run_test_forward(hardware, size)

    def run_test_forward(self, hardware: Hardware, size: Size | None) -> tuple[Tensor, Tensor]:
        """Denoise and decode one fixed sample, once in each job, and validate the results.

        Returns:
            The predicted x0, (1, C, H, W), and the decoded sample, (1, 3, height, width).
        """
        key = ("test forward", id(self), hardware.device, hardware.precision, size)
        # Storing the prior with the result prevents reuse of its `id`.
        return memoize_per_job(key, lambda: (self._run_test_forward(hardware, size), self))[0]

    def _run_test_forward(self, hardware: Hardware, size: Size | None) -> tuple[Tensor, Tensor]:
        x = sample_noise(self.get_sample_shape(size), [create_generator("probe")]).to(hardware.device)
        size = self.get_image_size(size)
        try:
            with (
                use_eval_mode(self.networks()),
                hardware.autocast(),
                explain_out_of_memory("The prior does not fit."),
            ):
                prediction = self.predict(x, Level(0.0), self.condition(self.classes[:1] or [""], 1.0, size))
                rgb = self.decode(x)
                image_shape = tuple(rgb.shape)
        except PPAPError:
            raise
        except Exception as error:
            problem = f"fails on a sample shaped {tuple(x.shape)} ({format_exception(error)})"
            raise create_contract_error(self, problem) from error
        if not isinstance(prediction, Prediction):
            problem = f"must return a ppap.Prediction from `predict`, not a {type(prediction).__name__}"
            raise create_contract_error(self, problem)
        x0 = prediction.x0
        if not isinstance(x0, Tensor) or x0.shape != x.shape or not x0.isfinite().all():
            raise create_contract_error(self, f"must predict a finite x0 shaped like x, {tuple(x.shape)}")
        if image_shape != (1, 3, *size):
            problem = f"must `decode` to RGB shaped {(1, 3, *size)}, not {image_shape}; check `downscale`"
            raise create_contract_error(self, problem)
        return x0, rgb


def create_contract_error(prior: BasePrior, problem: str) -> PluginError:
    return PluginError(f"The prior {type(prior).__name__} {problem}. ppap.Denoiser needs no subclass.")
