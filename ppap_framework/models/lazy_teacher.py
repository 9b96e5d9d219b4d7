"""The teacher of saved experts, whose backbone is loaded when something first runs it."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..config import Recipe
from ..contracts.backbone import Backbone
from ..contracts.task import GuidanceTask
from ..contracts.task_state import TaskState
from ..contracts.teacher import Teacher
from ..errors import ModelError
from ..files.images import Size
from ..hardware import Hardware, isolate_torch_state
from . import loading, sources


@dataclass
class TeacherLoader:
    """Loads a backbone once, and checks that it is the one that the experts were trained on."""

    source: sources.Source
    task: GuidanceTask
    """A task that has not been prepared."""
    recipe: Recipe
    image_size: Size
    output_shape: tuple[int, ...]
    hardware: Hardware
    backbone: Any = None
    """The caller's `backbone=`. None selects the recorded reference."""
    has_default_backbone: bool = False
    """Whether the task's `default_backbone` builds the backbone."""

    def __post_init__(self) -> None:
        self.reference = self.source.resolve_reference() if self.backbone is None else None

    def __deepcopy__(self, memo: Any) -> "TeacherLoader":
        return self

    @property
    def is_available(self) -> bool:
        return self.backbone is not None or self.reference is not None or self.has_default_backbone

    @cached_property
    def teacher(self) -> Teacher:
        with isolate_torch_state():
            model = self._load_backbone()
            if (weights_hash := sources.hash_backbone_weights(model)) != self.source.fingerprint:
                raise ModelError(
                    f"These experts were trained on another backbone: the hash of its weights is "
                    f"{self.source.fingerprint}, but the loaded backbone's is {weights_hash}. Pass the "
                    "original as backbone=."
                )
            teacher = loading.create_teacher(self.task, model, self.image_size, self.recipe, self.hardware)
            sources.require_same(self.source, teacher)
        if teacher.shape != self.output_shape:
            raise ModelError(
                f"The experts' output shape is {self.output_shape}, but the teacher's is {teacher.shape}."
            )
        return teacher

    def _load_backbone(self) -> Backbone:
        size = self.recipe.teacher_input_size
        if self.backbone is not None:
            return loading.load_backbone(self.backbone, size, self.hardware, imports=True)
        advice = "Pass it: ppap.load(path, backbone=...), or --backbone."
        if not self.is_available:
            raise ModelError(
                "The teacher is needed (for a photo target, a metric, best_of, LoRA experts or an earlier "
                f"format), but the manifest of these experts does not name its model. {advice}"
            )
        try:
            # A reference from a file must never import code.
            return loading.load_backbone(self.reference or self.task.default_backbone(), size, self.hardware)
        except ModelError as error:
            if "backbone=" in str(error):
                raise
            raise ModelError(f"Cannot load the teacher of these experts. {error} {advice}") from error


class LazyTeacher(Teacher):
    """Provides the task and the output shape without a backbone, and loads it on first access.

    Args:
        task: The task, with `task_state` restored.
        task_state: The saved attributes of the task.
        loader: Loads the backbone. Copies of this teacher share it.
    """

    def __init__(self, task: GuidanceTask, task_state: TaskState, loader: TeacherLoader) -> None:
        nn.Module.__init__(self)
        self.task, self.task_state, self.hardware = task, task_state, loader.hardware
        self.image_size, self.map_size = loader.image_size, loader.recipe.data.map_size
        self.offset = torch.zeros(())
        self.example = torch.zeros(2, *loader.output_shape)
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        if name in ("reads_whole_output", "probe_outputs", "backbone"):
            self.load_backbone()
            return vars(self)[name] if name in vars(self) else self._modules[name]
        return super().__getattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyTeacher":
        """Load the backbone first, because a kind of expert copies the teacher to adapt its weights."""
        if self.is_available:
            self.load_backbone()
        teacher = memo[id(self)] = object.__new__(type(self))
        teacher.__setstate__(deepcopy(self.__getstate__(), memo))
        return teacher

    @property
    def is_loaded(self) -> bool:
        return "backbone" in self._modules

    @property
    def is_available(self) -> bool:
        return self._loader.is_available

    @property
    def reference(self) -> str | None:
        return self._loader.reference

    def load_backbone(self) -> None:
        if "probe_outputs" in vars(self):
            return
        loaded = self._loader.teacher
        if not self.is_loaded:  # Shallow copies share `_modules`.
            with isolate_torch_state():
                self._modules["backbone"] = loaded.backbone.to(self.hardware.device)
        for name in vars(loaded.task).keys() & set(self.task.unsaved_attributes):
            setattr(self.task, name, getattr(loaded.task, name))
        self.reads_whole_output, self.probe_outputs = loaded.reads_whole_output, loaded.probe_outputs
