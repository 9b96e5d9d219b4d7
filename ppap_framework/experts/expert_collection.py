"""The experts of all noise ranges, with their task and teacher."""

import json
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from ..config import Recipe
from ..contracts.expert import Expert, ExpertSpec
from ..contracts.prior import BasePrior
from ..contracts.task import GuidanceTask, dump_options
from ..contracts.task_state import TaskState
from ..contracts.teacher import Teacher
from ..errors import FormatError, InputError, ModelError
from ..files import storage
from ..files.output_directory import OutputDirectory
from ..hardware import DTYPES, Hardware, isolate_torch_state
from ..models import loading
from ..models.lazy_teacher import LazyTeacher, TeacherLoader
from ..noise import NoiseRanges
from ..progress import emit_warning
from . import local_paths
from .manifest import (
    FORMAT,
    MANIFEST_FILE,
    MODEL_CARD_FILE,
    WEIGHTS_FILE,
    Manifest,
    Score,
    hash_named_tensors,
    read_manifest,
    reset_local_settings,
    resolve_directory,
)
from .model_card import format_model_card

FILES = (WEIGHTS_FILE, MODEL_CARD_FILE)
"""The files that are saved besides the manifest."""
TASK_TENSOR_PREFIX = "task."


class Experts:
    """One trained expert for each noise range. `ppap.train` and `ppap.load` return it."""

    def __init__(
        self, manifest: Manifest, teacher: Teacher, student: Teacher | None = None, prior: Any = None
    ) -> None:
        self.manifest = manifest.model_copy(update={"classes": tuple(teacher.task.get_class_names())})
        self.teacher, self.student = teacher, student
        self.kind = loading.get_expert_class(manifest.recipe.kind)
        self.ranges = NoiseRanges(manifest.floors)
        self.states: list[dict[str, Tensor]] = []
        self.source: str | None = None
        """The directory or hub id that the experts were saved to or loaded from."""
        self._prior = prior
        self._frozen_experts: dict[int, Expert] = {}
        self._recipe = manifest.recipe

    @property
    def recipe(self) -> Recipe:
        """The settings that the experts were trained with, which are the defaults for sampling."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._clear_module_cache()

    def _clear_module_cache(self) -> None:
        self.__dict__.pop("module", None)
        self._frozen_experts.clear()

    @property
    def task(self) -> GuidanceTask:
        return self.teacher.task

    @property
    def scores(self) -> tuple[Score, ...]:
        return self.manifest.scores

    def __repr__(self) -> str:
        return self.manifest.format_summary()

    @property
    def prior(self) -> BasePrior:
        """The prior that these experts were trained for. It is loaded on first use."""
        return self._prior if isinstance(self._prior, BasePrior) else self.load_prior(self.teacher.hardware)

    def load_prior(self, hardware: Hardware) -> BasePrior:
        """Return the prior, reloading it if its weights were rounded to another half-precision type."""
        prior = self._prior
        if isinstance(prior, BasePrior):
            dtype = getattr(prior.denoiser, "dtype", torch.float32)
            if not prior.movable or dtype in (torch.float32, DTYPES[hardware.precision]):
                return prior
            prior = prior.reference
        if prior is None:
            prior = self.manifest.prior.resolve_reference()
        if prior is None:
            raise ModelError("These experts were trained on a local or loaded prior. Pass it as prior=.")
        self._prior = loading.load_prior(prior, hardware)
        return self._prior

    def require_compatible(self, prior: BasePrior) -> None:
        """Raise `ModelError` if the experts cannot guide `prior`."""
        if self.kind.trains:
            self.manifest.space.require_compatible(prior, features=bool(self.manifest.taps))

    def warn_if_unreliable(self) -> None:
        """Issue a `PPAPWarning` if calibration found no setting that is both effective and realistic."""
        if warning := self.manifest.reliability_warning:
            emit_warning(warning)

    def update_manifest(self, **values: Any) -> None:
        """Set fields of the manifest, such as `scores` or `calibration`."""
        self.manifest = self.manifest.model_copy(update=values)
        if "taps" in values:
            self._clear_module_cache()

    def create_spec(self, taps: Mapping[str, int] | None = None) -> ExpertSpec:
        """Describe an expert that reads `taps` (channel counts by layer), by default the manifest's."""
        taps = self.manifest.taps if taps is None else taps
        return ExpertSpec(self.student or self.teacher, self.manifest.space, taps, self.recipe)

    def build_expert(self, spec: ExpertSpec | None = None) -> Expert:
        """Build an untrained expert, by default for `create_spec()`."""
        spec = spec or self.create_spec()
        with isolate_torch_state():
            torch.default_generator.manual_seed(self.recipe.training.seed)
            expert = self.kind(spec)
        for teacher in _find_teachers(expert):
            teacher.load_backbone()
        return expert.to(self.teacher.hardware.device)

    @cached_property
    def module(self) -> Expert:
        """The trainable module, into which each range's state is loaded."""
        return self.build_expert()

    def get_expert(self, log_snr: float) -> Expert:
        """Return the frozen expert whose range contains `log_snr`."""
        index = self.ranges.find_expert_index(log_snr)
        assert index is not None
        if index not in self._frozen_experts:
            with isolate_torch_state():
                if self.kind.trains:
                    self.module.load_state(self.states[index])
                self._frozen_experts[index] = self.module.finished()
        return self._frozen_experts[index]

    def move_to(self, hardware: Hardware) -> None:
        """Move the teacher and the experts to the device and precision of `hardware`."""
        current = self.teacher.hardware
        if (hardware.device, hardware.precision) != (current.device, current.precision):
            for teacher in filter(None, (self.teacher, self.student)):
                teacher.to(hardware.device).hardware = hardware
            self._clear_module_cache()

    def set_offset(self, offset: Tensor) -> None:
        """Set the result of `GuidanceTask.calibrate` on the teacher and the student."""
        for teacher in filter(None, (self.teacher, self.student)):
            teacher.offset = offset

    def _serialize_files(self, hub_id: str | None = None) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Return the weights and the model card by file name, and the JSON of the manifest."""
        tensors = {
            f"{index}.{name}": tensor
            for index, state in enumerate(self.states)
            for name, tensor in state.items()
        }
        tensors["offset"] = self.teacher.offset
        task_state, classes = self.teacher.task_state, self.manifest.classes
        target = self.task.format_example_target()
        if local_paths.has_absolute_path(json.dumps([task_state.values, classes, target])):
            task_state, classes, target = TaskState(), (), None
        tensors |= {TASK_TENSOR_PREFIX + key: tensor for key, tensor in task_state.tensors.items()}
        updates = {"recipe": self.recipe, "classes": classes, "task_state": task_state.values}
        manifest = self.manifest.model_copy(update=updates | {"weights": hash_named_tensors(tensors)})
        runs_teacher = not self.student and (not self.kind.trains or bool(_find_teachers(self.module)))
        needs_teacher = runs_teacher or task_state.values is None
        files = {
            WEIGHTS_FILE: storage.serialize_tensors(tensors),
            MODEL_CARD_FILE: format_model_card(manifest, target, hub_id, needs_teacher).encode(),
        }
        return files, manifest.dump_for_sharing()

    def write_files(self, directory: Path, hub_id: str | None = None) -> None:
        """Write to a cache or temporary directory. The manifest is written last and marks completion."""
        files, manifest = self._serialize_files(hub_id)
        for name, content in files.items():
            storage.write_atomically(directory / name, content)
        storage.write_json(directory / MANIFEST_FILE, manifest)

    def create_output_directory(self, directory: str | Path, overwrite: bool) -> OutputDirectory:
        """Return the `OutputDirectory` through which `save` writes to `directory`."""
        return OutputDirectory(Path(directory).expanduser(), MANIFEST_FILE, self.manifest.id, overwrite)

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write the weights, the manifest and a model card.

        Args:
            folder: The output directory.
            overwrite: Replace other experts that were saved there.

        Returns:
            The path of the directory.
        """
        return self.create_output_directory(folder, overwrite).save_files(*self._serialize_files())

    def push_to_hub(self, repo_id: str, private: bool = True, **options: Any) -> str:
        """Upload the saved files to the Hugging Face hub.

        Args:
            repo_id: The repository, as "owner/name". It is created if it does not exist.
            private: Require a private repository. An existing public one raises `InputError`.
            **options: Arguments of `huggingface_hub.HfApi`, such as `token`.

        Returns:
            The URL of the repository.
        """
        from huggingface_hub import HfApi

        api = HfApi(**options)
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        # create_repo does not change the visibility of an existing repository.
        if private and not api.repo_info(repo.repo_id).private:
            raise InputError(
                f"{repo.repo_id} exists and is public, so nothing was uploaded. Pass private=False to "
                "publish there, or choose another repo_id."
            )
        with TemporaryDirectory() as directory:
            self.write_files(Path(directory), repo.repo_id)
            api.upload_folder(repo_id=repo.repo_id, folder_path=Path(directory))
        return str(repo)

    def load_weights(self, directory: Path, saved: Manifest) -> None:
        """Load the tensors in `directory` strictly, and the training results from its manifest `saved`."""
        tensors = storage.load_tensors(directory / WEIGHTS_FILE)
        self.update_manifest(
            taps=saved.taps, images=saved.images, scores=saved.scores, calibration=saved.calibration
        )
        try:
            if "offset" not in tensors:
                raise FormatError("The tensor offset is missing.")
            self.set_offset(tensors["offset"])
            for index in range(len(saved.floors) if self.kind.trains else 0):
                self.states.append(storage.select_by_prefix(tensors, f"{index}."))
                self.module.load_state(self.states[-1])
        except FormatError as error:
            raise FormatError(f"{directory / WEIGHTS_FILE} is damaged. {error}") from None
        saved.verify(directory, tensors)


def _find_teachers(expert: Expert) -> list[Teacher]:
    return [module for module in expert.modules() if isinstance(module, Teacher)]


def load_experts(source: str | Path, task: Any, backbone: Any, prior: Any, hardware: Hardware) -> Experts:
    """Load saved experts. Their teacher is loaded on first use if the saved task state replaces it.

    Args:
        source: A directory or a hub id.
        task: A task class or instance, or None for the installed task that the manifest names.
        backbone: The backbone that was used in training, or None to load the recorded one.
        prior: A prior or its reference, or None to load the recorded one on first use.
        hardware: The device and precision of the teacher.

    Returns:
        The experts, with a manifest in the current format.
    """
    directory = resolve_directory(source)
    manifest = read_manifest(directory)
    recipe = reset_local_settings(manifest.recipe)
    # The options of a task instance take precedence over the saved ones.
    given_options = getattr(task, "options", None)
    overrides = given_options.model_dump(mode="json", exclude_unset=True) if given_options else {}
    recipe = recipe.with_settings({"options": overrides})
    _require_local_paths(recipe.model_dump(mode="json") | {"options": manifest.options | overrides})
    task_source = manifest.task if task is None else task
    task = loading.load_task(task_source, manifest.options)
    if task.name != manifest.task:
        raise ModelError(f"These experts are for the task {manifest.task!r}, not {task.name!r}.")

    create_loader = partial(
        TeacherLoader,
        recipe=recipe,
        image_size=manifest.space.image_size,
        output_shape=manifest.output,
        hardware=hardware,
    )
    student = None
    if manifest.student:
        student = create_loader(manifest.student, loading.load_task(task, {})).teacher
    loader = create_loader(
        manifest.backbone,
        loading.load_task(task_source, manifest.options),
        backbone=backbone,
        has_default_backbone=manifest.default_backbone,
    )
    task_tensors = storage.load_tensors(directory / WEIGHTS_FILE, TASK_TENSOR_PREFIX)
    task_state = TaskState(manifest.task_state, storage.select_by_prefix(task_tensors, TASK_TENSOR_PREFIX))
    # The saved state is a result of the saved options.
    has_saved_options = all(manifest.options.get(key) == value for key, value in overrides.items())
    if backbone is None and has_saved_options and task_state.restore(task):
        teacher: Teacher = LazyTeacher(task, task_state, loader)
    else:
        teacher = loader.teacher
    updates = {"format": FORMAT, "recipe": recipe, "options": dict(dump_options(task))}
    experts = Experts(manifest.model_copy(update=updates), teacher, student, prior)
    experts.load_weights(directory, manifest)
    experts.source = str(directory.resolve()) if Path(source).expanduser().exists() else str(source)
    return experts


def _require_local_paths(settings: Any, prefix: str = "") -> None:
    """Raise `InputError` for a setting whose path only the machine that trained the experts knows."""
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and not local_paths.PLACEHOLDER.fullmatch(key):
            _require_local_paths(value, f"{name}.")
        elif match := local_paths.PLACEHOLDER.search(f"{key} {value}"):
            alternative = f", or pass task=YourTask({key}=...) to ppap.load" if prefix == "options." else ""
            path_file = local_paths.get_path_file(match[1])
            raise InputError(
                f"{name} was a local path when these experts were saved, and shared files omit paths. Write "
                f"its value on this machine to the text file {path_file}{alternative}."
            )
