"""The contract for a kind of expert: a module that predicts the teacher's output from a noisy sample."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ..config import Recipe, Section, declare_plugin_settings, validate_settings
from ..errors import FormatError
from ..files.images import Size
from .latents import LatentSpec
from .teacher import Teacher


@dataclass(frozen=True)
class NoisySample:
    """The input of an expert."""

    x: Tensor
    """(batch, C, H, W). When training an expert that reads features, it is pooled like the features."""
    log_snr: Tensor
    """(batch,)"""
    size: Size
    """Height and width of the decoded image, in pixels."""
    decode: Callable[[Tensor], Tensor]
    """Decodes the prior's samples to RGB in [0, 1]."""
    x0: Tensor | None = None
    """(batch, C, H, W): the prior's predicted clean sample. None during training."""
    features: Mapping[str, Tensor] = field(default_factory=dict)
    """(batch, C, h, w) for each hooked layer (tap), by module name."""


@dataclass(frozen=True)
class Examples:
    """A training batch."""

    sample: NoisySample
    labels: Tensor
    """(batch, *teacher.shape): the teacher's output on the clean images."""
    clean: Tensor | None
    """(batch, C, H, W): the clean samples. None if the expert reads features."""
    jittered: bool = False
    """Whether the images were augmented with `flip_and_shift`."""


@dataclass(frozen=True)
class ExpertSpec:
    """The constructor argument of an expert."""

    teacher: Teacher
    """Frozen and shared, so copy it before modifying it. It is the student if the kind names one."""
    space: LatentSpec
    taps: Mapping[str, int]
    """The channel count of each hooked layer, for a kind that reads features."""
    recipe: Recipe


class Expert(nn.Module):
    """One module is trained on each noise range in sequence, and its tensors are saved for each range.

    A subclass may define a nested pydantic model `Settings`, with a default for every field. Recipes then
    accept a table under the kind's name, such as `lora={"rank": 4}`, which is read as `recipe.lora.rank`.
    """

    name: ClassVar[str]
    Options: ClassVar[type[BaseModel]] = Section
    """The pydantic model of `expert=`. The validated values are `self.options`."""
    trains: ClassVar[bool] = True
    """False for a baseline that has nothing to train."""
    reads_features: ClassVar[bool] = False
    """Whether it needs `NoisySample.features`."""
    through_prior: ClassVar[bool] = False
    """Whether its gradient passes through `NoisySample.x0`, and so through the whole denoiser."""
    decodes: ClassVar[bool] = False
    """Whether it calls a latent prior's decoder during guidance."""
    max_training_steps: ClassVar[int] = 300
    """The largest default of `training.steps`, however large the time budget is."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_plugin_settings("experts", cls)

    def __init__(self, spec: ExpertSpec) -> None:
        super().__init__()
        self.taps = tuple(spec.taps)
        self.options: Any = validate_settings(self.Options, spec.recipe.expert, "expert.")

    def forward(self, sample: NoisySample) -> Tensor:
        """Predict the teacher's output on the clean images.

        Args:
            sample: A batch of noisy samples.

        Returns:
            (batch, *teacher.shape). In training mode a map may be smaller, and its label is resized to it.
        """
        raise NotImplementedError

    @classmethod
    def student(cls, recipe: Recipe) -> str | None:
        """Return the reference of a backbone to adapt instead of the teacher's, or None."""
        return None

    @classmethod
    def settings(cls, recipe: Recipe) -> Any:
        """Return the JSON-serializable settings that affect this kind's training, for the cache key."""
        table = recipe.dump_expert_settings().get(cls.name)
        return recipe.expert if table is None else [recipe.expert, table]

    @classmethod
    def list_size_settings(cls, spec: ExpertSpec) -> list[dict[str, Any]]:
        """Return defaults for the kind's `Settings`, cheapest first. The time budget selects one entry."""
        return []

    def begin(self, examples: Examples, first: bool) -> None:
        """Compute statistics before a noise range is trained. Store them in buffers.

        Args:
            examples: A batch from that range.
            first: Whether it is the first range to be trained, which has the highest log SNR.
        """
        return

    def condense(self, features: Tensor) -> Tensor:
        """Reduce a hooked layer's features to what this expert needs. It must be idempotent.

        Args:
            features: (batch, C, H, W)

        Returns:
            (batch, C, h, w)
        """
        return features

    def owned(self) -> dict[str, Tensor]:
        """Return the parameters and buffers that differ between ranges, by name and without copying."""
        return self.state_dict(keep_vars=True)

    def finished(self) -> "Expert":
        """Return a frozen copy for sampling."""
        return deepcopy(self).eval().requires_grad_(False)

    def get_state(self) -> dict[str, Tensor]:
        """Return a CPU copy of the `owned` tensors."""
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.owned().items()}

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state` into the `owned` tensors. Raise `FormatError` if a name or shape differs."""
        tensors = self.owned()
        if name := min(tensors.keys() ^ state.keys(), default=None):
            raise FormatError(f"The tensor {name} is {'missing' if name in tensors else 'not expected'}.")
        for name, tensor in tensors.items():
            if tensor.shape != state[name].shape:
                raise FormatError(
                    f"The tensor {name} has shape {list(state[name].shape)}, expected {list(tensor.shape)}."
                )
            tensor.copy_(state[name])
