"""The contract for a guidance task, which compares outputs of a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel
from torch import Tensor

from .. import registry
from ..config import Section, validate_settings
from ..errors import InputError, PluginError
from ..files import images
from .backbone import Backbone
from .targets import Map, Photo


class GuidanceTask(ABC):
    """A name, a default backbone and two losses are all that a task needs.

    An output is a vector (batch, C) or a map (batch, C, h, w). A target has the form of one image's output.
    """

    name: ClassVar[str]
    Options: ClassVar[type[BaseModel]] = Section
    """A pydantic model of what `options=` may hold; the values arrive as `self.options`."""
    options: Any = None
    metric: ClassVar[str] = "agreement"
    """The name of what `agreement` gives, such as "accuracy" or "IoU"."""
    unsaved_attributes: ClassVar[tuple[str, ...]] = ()
    """Attributes that `prepare` sets and only `read` uses. They exist once the backbone is loaded."""
    _prepared_attributes: frozenset[str] = frozenset()

    def __init__(self, **options: Any) -> None:
        self.options = validate_settings(self.Options, options, "options.")

    @abstractmethod
    def default_backbone(self) -> Any:
        """Return the default teacher, in any form that `backbone=` accepts."""

    @abstractmethod
    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        """Compute the knowledge transfer loss.

        Args:
            expert: (batch, ...) expert outputs on noisy images.
            teacher: (batch, ...) teacher outputs on the clean images.

        Returns:
            (batch,) losses.
        """

    @abstractmethod
    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Compute the loss that guidance minimizes.

        Args:
            output: (batch, ...) expert or teacher outputs.
            target: (batch, ...) stacked results of `make_target`. The loss may ignore it.

        Returns:
            (batch,) losses.
        """

    def prepare(self, backbone: Backbone, example: Any) -> None:
        """Inspect or modify the backbone, or raise `ModelError` if it is unsupported.

        The attributes that it sets are saved with the experts, so that `ppap.load` needs no backbone. They
        may be numbers, strings, tensors, arrays, `SavableState` objects and built-in containers of these.
        With any other value outside `unsaved_attributes`, `ppap.load` loads the backbone.

        Args:
            backbone: The framework's copy of the backbone.
            example: Its output on a batch.
        """
        return

    def read(self, output: Any) -> Tensor:
        """Convert the backbone's output to one tensor.

        Args:
            output: The backbone's output on a batch.

        Returns:
            (batch, C) or (batch, C, h, w).
        """
        return output

    def calibrate(self, outputs: Tensor) -> Tensor | None:
        """Compute an offset that is added to every output.

        Args:
            outputs: (N, ...) teacher outputs on the training dataset.

        Returns:
            An offset that broadcasts to one output, or None.
        """
        return None

    def make_target(self, value: Any, teacher: Any) -> Tensor:
        """Convert a user's target to a tensor.

        Args:
            value: The target as the user passed it.
            teacher: The `Teacher` of this task.

        Returns:
            One image's target. By default, the teacher's output on the image `value`.
        """
        if isinstance(value, Map):
            raster = images.read_raster(value.source, teacher.map_shape)
            if value.how or len(teacher.shape) != 3 or len(raster.values) != teacher.shape[0]:
                raise InputError(f"The task {self.name!r} has outputs shaped {teacher.shape}; give a photo.")
            return images.center_crop_and_resize(raster.values / (raster.white or 1), teacher.map_shape)
        return teacher.look(value.source if isinstance(value, Photo) else value)

    def restrict(self, target: Tensor, mask: Tensor) -> Tensor:
        """Adapt a map target to a guidance mask.

        Args:
            target: (C, h, w) target.
            mask: (1, h, w) weights. Only pixels above 0 are guided.

        Returns:
            (C, h, w) target.
        """
        return target

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor | None:
        """Compute the task's metric.

        Args:
            output: (batch, ...) outputs.
            reference: (batch, ...) teacher outputs or targets.

        Returns:
            (batch,) scores with a maximum of 1, or None if the task has no metric.
        """
        return None

    def satisfied(self, output: Tensor, target: Tensor) -> Tensor | None:
        """Test whether final images meet their targets. `best_of` stops there, so require a margin.

        Args:
            output: (batch, ...) teacher outputs.
            target: (batch, ...) targets.

        Returns:
            (batch,) bool. With None, `best_of` runs every attempt and keeps the best.
        """
        return None

    def verdict(self, output: Tensor) -> dict[str, Any]:
        """Describe one prediction for a dataset's metadata.

        Args:
            output: The teacher's output on one image.

        Returns:
            A dict of JSON values.
        """
        return {}

    def trial_targets(self, n: int) -> list[Any] | None:
        """Provide targets for calibration and `ppap.evaluate`.

        Args:
            n: The number of targets.

        Returns:
            Targets as a user would pass them, or None to use other generated images.
        """
        return None

    def get_class_names(self) -> list[str]:
        """Name the classes that targets may refer to, for the model card and `ppap inspect`.

        Returns:
            The names in index order. Empty for a task without classes.
        """
        return []

    def format_example_target(self) -> str | None:
        """Provide the target in the model card's code.

        Returns:
            A Python expression, which may use `ppap` and `np`, or None to omit the target. By default, the
            first of `trial_targets` if it is a string or a number.
        """
        target = next(iter(self.trial_targets(1) or ()), None)
        return repr(target) if type(target) in (str, int, float) else None

    def draw(self, output: Tensor) -> Tensor | str | None:
        """Visualize an output or a target.

        Args:
            output: One image's output or target.

        Returns:
            A (1 or 3, h, w) image in [0, 1], a caption, or None.
        """
        if output.ndim != 3:
            return None
        preview = output if len(output) == 3 else output.mean(0, keepdim=True)
        valid = preview[preview.isfinite()]
        return (preview - valid.min()) / (valid.max() - valid.min() + 1e-12) if len(valid) else preview


def describe_task(task: GuidanceTask) -> str:
    return registry.describe_plugin("tasks", task.name)


def compute_loss(task: GuidanceTask, which: str, output: Tensor, reference: Tensor) -> Tensor:
    """Call the "transfer" or "guidance" loss, as `which` selects, and check that its shape is (batch,)."""
    value = getattr(task, f"{which}_loss")(output, reference)
    if not isinstance(value, Tensor) or value.shape != output.shape[:1]:
        actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise PluginError(
            f"{describe_task(task)} must return one {which} loss an image, shape (batch,), not {actual}."
        )
    return value


def dump_options(task: GuidanceTask) -> Mapping[str, Any]:
    return task.options.model_dump(mode="json") if task.options is not None else {}
