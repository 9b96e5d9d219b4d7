"""Resolving a job's recipe, prior and hardware, with the cheap checks before the expensive steps."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import config
from .argument_checks import require_path, select_class_targets
from .config import Recipe
from .contracts.prior import BasePrior, Prior
from .errors import InputError, ModelError, PPAPWarning
from .experts.expert_collection import Experts
from .experts.manifest import WEIGHTS_FILE, read_manifest, reset_local_settings, resolve_directory
from .files import storage
from .guidance.targets import LazyTargets
from .hardware import Hardware
from .models import loading
from .sampling.timestep_spacing import resolve_solver
from .training.budget import get_memory_defaults

NOMINAL_IMAGE_SIZE = (256, 256)
"""The size at which class names are checked, for a prior that must run to reveal its own size."""


class _InitialExperts(Experts):
    """The weights and settings of saved experts, for a warm start. Their teacher may not exist any more."""

    def __init__(self, source: str | Path) -> None:
        directory = resolve_directory(source)
        self.manifest = read_manifest(directory)
        tensors = storage.load_tensors(directory / WEIGHTS_FILE)
        self.manifest.verify(directory, tensors)
        self._recipe, self._prior = reset_local_settings(self.manifest.recipe), None
        self.kind = loading.get_expert_class(self.recipe.kind)
        expert_count = len(self.manifest.floors) if self.kind.trains else 0
        self.states = [storage.select_by_prefix(tensors, f"{index}.") for index in range(expert_count)]


class JobSetup:
    """Construction validates the settings and loads the prior. Only `prepare_prior` runs it.

    Args:
        task: A task name, class or instance, or None for a job without a teacher.
        prior: A prior or its reference. None selects that of `init_from`, or else the recipe's.
        preset: A preset or recipe file. None selects the recipe of `init_from`, or else the default preset.
        settings: Values nested like a recipe. They take precedence.
        init_from: The experts that a warm start begins with, or their directory or hub id.
    """

    def __init__(
        self,
        task: Any,
        prior: Any,
        preset: str | Path | None,
        settings: Mapping[str, Any],
        init_from: Experts | str | Path | None = None,
    ) -> None:
        if not isinstance(init_from, Experts | None):
            init_from = _InitialExperts(init_from)
        self.task, self.preset, self.settings, self.init_from = task, preset, settings, init_from
        self.task_name = task if isinstance(task, str) else getattr(task, "name", None)
        if init_from and config.normalize_keyword(self.task_name) != init_from.manifest.task.casefold():
            raise InputError(
                f"init_from has the task {init_from.manifest.task!r}, but this job has {self.task_name!r}."
            )
        recipe = self._resolve_recipe(None)
        self._check_recipe(recipe)
        self.hardware = Hardware.select_device(recipe.device, recipe.precision)
        if prior is None:
            prior = init_from.load_prior(self.hardware) if init_from else recipe.prior
        self.prior: BasePrior = loading.load_prior(prior, self.hardware)
        self._initial_recipe = recipe

    def _resolve_recipe(self, prior_name: str | None) -> Recipe:
        if self.init_from is None or self.preset is not None:
            preset = self.preset or config.DEFAULT_PRESET
            return config.resolve_recipe(preset, self.task_name, self.settings, prior_name)
        student = self.init_from.manifest.student  # A saved recipe omits this reference.
        recipe = self.init_from.recipe.with_student(student.resolve_reference() if student else None)
        return recipe.with_settings(self.settings)

    def _check_recipe(self, recipe: Recipe) -> None:
        require_path(recipe.data.folder)
        require_path(recipe.data.prompts)
        if self.task is not None:
            loading.load_task(self.task, recipe.options)
            loading.get_expert_class(recipe.kind)
            loading.create_rule(recipe.guidance)

    def check_teacher(self, backbone: Any, target: Any = None, image_count: int | None = None) -> None:
        """Raise a `PPAPError` for a missing backbone, or for a class that the teacher does not have.

        Args:
            backbone: The teacher's model or its reference. None selects the recipe's, or the task's default.
            target: One target or a list. The teacher is loaded only if it names classes.
            image_count: The number of images to sample, if it was given.
        """
        recipe = self._resolve_recipe(self.prior.name)
        backbone = recipe.backbone if backbone is None else backbone
        if backbone is None and self.init_from and not self.init_from.manifest.default_backbone:
            raise InputError("init_from needs the updated teacher. Pass it as backbone= (--backbone).")
        task = loading.load_task(self.task, recipe.options)
        if not (class_targets := select_class_targets(task, target, image_count)):
            return
        image_size = recipe.data.size or NOMINAL_IMAGE_SIZE
        if isinstance(self.prior, Prior) and hasattr(self.prior, "shape"):
            image_size = self.prior.get_image_size(recipe.data.size)
        source = task.default_backbone() if backbone is None else backbone
        with warnings.catch_warnings(action="ignore", category=PPAPWarning):  # The job issues them again.
            model = loading.load_backbone(
                source, recipe.teacher_input_size, self.hardware, backbone is not None
            )
            try:
                teacher = loading.create_teacher(task, model, image_size, recipe, self.hardware)
            except ModelError:  # The backbone may accept only the real size, at which the job checks it.
                return
            LazyTargets(class_targets, teacher, None)

    def prepare_prior(self, section: str = "data") -> tuple[Recipe, Hardware]:
        """Move the prior to its device, run it, and fill in the settings that depend on it alone.

        Args:
            section: The recipe section to complete: "data" or "sampling".

        Returns:
            The recipe, and the hardware that the prior runs on.
        """
        recipe = self._initial_recipe
        image_size = getattr(recipe, section).size
        hardware = loading.prepare_prior(self.prior, recipe.device, recipe.precision, image_size)
        recipe = self._resolve_recipe(self.prior.name)
        recipe = recipe.with_settings({"prior": self.prior.reference})
        if section == "data":
            recipe = recipe.with_defaults(get_memory_defaults(self.prior, hardware, image_size))
        return resolve_solver(recipe, section, self.prior, hardware), hardware
