"""The contract for a frozen off-the-shelf vision model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError
from ..files.images import resize_batch

PRIMARY_OUTPUT_KEYS = ("logits", "out", "predicted_depth")
"""The keys under which model libraries return a model's prediction."""


@dataclass(frozen=True)
class Placement:
    """The names of the Linear and Conv2d layers that get LoRA adapters, and the adapters' rank."""

    layers: Sequence[str]
    rank: int


class Backbone(nn.Module, ABC):
    """A vision model with its preprocessing. It takes (batch, 3, H, W) RGB in [0, 1], of any size."""

    reference: str | None = None
    """The `backbone=` string that loads this model again, with its revision if it has one."""
    labels: Sequence[str] | None = None
    """A name for each output channel, with synonyms after commas."""
    size: int | None = None
    """The side length that `preprocess` resizes to. Recipes may change it, unless `resizable` is false."""
    resizable: bool = True
    square: bool = False
    """Whether inputs must be square. Other inputs keep their aspect ratio, with an area of `size` squared."""
    multiple: int = 1
    """Side lengths are rounded to a multiple of this."""
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    half_precision: bool = False
    """Whether the model is known to work under autocast."""
    differentiable: bool = True
    """Whether gradients pass through the model. Readout experts do not need them."""
    batched: bool = True
    """Whether batching is faster than one call per image. If not, each label is saved when computed."""
    multi_label: bool = False
    """Whether each output channel is an independent binary classifier."""
    depth_convention: str | None = "inverse"
    """What a depth model outputs: "inverse" depth, "metric" distance, or distance up to an "affine" map.

    With None, the depth task requires the option `metric` or `near`.
    """
    label_offset: int = 0
    """The pixel value of output channel 0 in a segmenter's training masks: 0, or 1 if 0 is unlabeled."""
    own_processing: bool = True
    """Whether a library's model uses that library's preprocessing, or else `Backbone.preprocess`."""

    # The framework sets these on its own copy.
    probe_size: tuple[int, int] = (64, 64)
    """A (height, width) that the model accepts: the prior's image size."""
    part: str | int | None = None
    """The member of the output that `output=` selects."""
    aligned: bool = False
    """Whether the output is a map of the whole image, so that the input must not be cropped."""
    continuous: bool = False
    """Whether inputs are noisy samples, which must be neither quantized to 8 bits nor clamped."""

    @abstractmethod
    def forward(self, rgb: Tensor) -> Any:
        """Run the model.

        Args:
            rgb: (batch, 3, H, W) images in [0, 1].

        Returns:
            The output in any structure. The task's `read` converts it to one tensor.
        """

    def preprocess(self, rgb: Tensor) -> Tensor:
        """Normalize and resize images, differentiably.

        Args:
            rgb: (batch, 3, H, W) images in [0, 1].

        Returns:
            The (batch, 3, h, w) model input.
        """
        mean = rgb.new_tensor(self.mean).view(3, 1, 1)
        std = rgb.new_tensor(self.std).view(3, 1, 1)
        return self.resize_input((rgb - mean) / std)

    def resize_input(self, rgb: Tensor) -> Tensor:
        """Resize images without cropping.

        Args:
            rgb: (batch, 3, H, W) images.

        Returns:
            (batch, 3, h, w) images, at the size that `size`, `square` and `multiple` specify.
        """
        height, width = rgb.shape[-2:]
        side = self.size or (height * width) ** 0.5
        stretch = 1.0 if self.square else (height / width) ** 0.5
        new_height = max(1, round(side * stretch / self.multiple)) * self.multiple
        new_width = max(1, round(side * (1 / stretch) / self.multiple)) * self.multiple
        if new_height > height and new_width > width:
            return F.interpolate(rgb, (new_height, new_width), mode="bicubic")
        return resize_batch(rgb, (new_height, new_width))

    def identity(self) -> Any:
        """Describe the model for cache keys.

        Returns:
            A JSON value of everything that affects the outputs, other than torch weights.
        """
        return None

    def placement(self) -> Placement:
        """Select the layers that get LoRA adapters.

        Returns:
            By default, every layer in `adaptable()`, at rank 8.
        """
        return Placement(self.adaptable(), rank=8)

    def adaptable(self) -> list[str]:
        """Find the layers whose adapter would get a gradient and could be merged. Runs one forward pass.

        Returns:
            Module names. Excluded are grouped convolutions, subclasses of Linear and Conv2d, and layers
            whose weight the model reads without calling them.
        """
        layer_names = {
            layer: name
            for name, layer in self.named_modules()
            if type(layer) in (nn.Linear, nn.Conv2d)
            and getattr(layer, "groups", 1) == 1
            and getattr(layer, "padding_mode", "zeros") == "zeros"
        }
        if not layer_names:
            return []
        called: set[nn.Module] = set()
        hooks = [layer.register_forward_hook(lambda layer, *_: called.add(layer)) for layer in layer_names]
        try:
            with torch.no_grad():
                self(torch.zeros(1, 3, *self.probe_size, device=next(self.parameters()).device))
        finally:
            for hook in hooks:
                hook.remove()
        return [name for layer, name in layer_names.items() if layer in called]


class ModuleBackbone(Backbone):
    """A plain module that takes RGB in [0, 1] with no preprocessing."""

    resizable = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, rgb: Tensor) -> Any:
        return self.model(rgb.contiguous())


def get_output_members(output: Any) -> dict[str, Any]:
    """Return the members of a dict, ModelOutput, tuple or dataclass, by key or index."""
    if isinstance(output, Mapping):
        members = list(output.items())
    elif isinstance(output, tuple | list):
        members = list(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        members = [] if isinstance(output, Tensor) else list(getattr(output, "__dict__", {}).items())
    return {str(name): value for name, value in members}


def find_tensors(output: Any) -> dict[str, Tensor]:
    """Return every tensor among an output's members. Nested ones have paths such as `hidden_states.2`."""
    tensors = {}
    for name, value in get_output_members(output).items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, Mapping | tuple | list):
            tensors |= {f"{name}.{path}": tensor for path, tensor in find_tensors(value).items()}
    return tensors


def describe_output(output: Any) -> str:
    """Format the names and shapes of an output's tensors, for error messages."""
    if isinstance(output, Tensor):
        return f"one tensor shaped {tuple(output.shape)}"
    shapes = [f"{name} {tuple(tensor.shape)}" for name, tensor in find_tensors(output).items()]
    return ", ".join(shapes) or f"a {type(output).__name__} with no tensor in it"


def select_output(output: Any, part: str | int | None) -> Any:
    """Select one member of a model's output.

    Args:
        output: A tensor, or a structure of tensors.
        part: A key, an index or a dotted path. None selects the one tensor with a key in
            `PRIMARY_OUTPUT_KEYS`, or else the only tensor.

    Returns:
        The selected member.
    """
    if isinstance(output, Tensor) and part in (None, 0, "0", *PRIMARY_OUTPUT_KEYS):
        return output
    members, tensors = get_output_members(output), find_tensors(output)
    if part is None:
        candidates = [name for name in tensors if name in PRIMARY_OUTPUT_KEYS] or list(tensors)
        if len(candidates) == 1:
            return tensors[candidates[0]]
        advice = "Select one with output=." if tensors else "It must return tensors."
        raise ModelError(f"The backbone returns {describe_output(output)}. {advice}")
    by_index = {str(index): value for index, value in enumerate(members.values(), -len(members))}
    by_index |= {str(index): value for index, value in enumerate(members.values())}
    selected = (by_index | members | tensors).get(str(part))
    if selected is None:
        raise ModelError(f"output={part!r} is not in the backbone's output: {describe_output(output)}.")
    return selected
