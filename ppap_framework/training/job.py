"""The training job: generate, label, train and calibrate. Each stage is cached and resumable."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from .. import progress, registry
from ..config import Recipe, Solver, validate_settings
from ..contracts.prior import BasePrior
from ..contracts.task import GuidanceTask, dump_options
from ..contracts.teacher import Teacher
from ..errors import FormatError, InputError, ModelError, PluginError
from ..experts.calibration_record import Calibration
from ..experts.expert_collection import Experts
from ..experts.manifest import MANIFEST_FILE, Manifest, hash_named_tensors, read_manifest
from ..files import cache, fingerprint, storage
from ..hardware import Hardware, explain_out_of_memory
from ..models import loading, sources
from ..noise import MIN_GUIDED_LOG_SNR, NoiseRanges
from ..sampling.timestep_spacing import resolve_solver
from .batches import RangeBatches, is_flip_invariant
from .budget import fit_to_budget
from .calibration import Calibrator, get_calibration_settings
from .costs import Costs, create_random_sample, get_timings_directory
from .dataset_builder import DatasetBuilder
from .hyperparameter_search import HyperparameterSearch
from .labels import Labels
from .scores import score_expert
from .time_estimate import log_job_plan
from .trainer import Trainer, check_trackers

MAX_AUTOMATIC_RANGES = 6
MAX_RANGES = 100
WARM_START_STEP_FRACTION = 0.2


def _compute_range_floors(log_snrs: Sequence[float]) -> tuple[float, ...]:
    """Group the dataset's steps into noise ranges, with boundaries midway between adjacent steps."""
    descending = sorted({log_snr for log_snr in log_snrs if log_snr > MIN_GUIDED_LOG_SNR}, reverse=True)
    if len(descending) < 2:
        return (MIN_GUIDED_LOG_SNR,)
    groups = np.array_split(descending, min(MAX_AUTOMATIC_RANGES, len(descending)))
    boundaries = [float(upper[-1] + lower[0]) / 2 for upper, lower in pairwise(groups)]
    return *boundaries, descending[-1] - (descending[-2] - descending[-1]) / 2


class TrainingJob:
    """Construction loads the models and validates the settings. `run` executes the long stages.

    Args:
        task: A task name, class or instance.
        backbone: The teacher's model or a reference to it. None selects the recipe's, or the task's default.
        prior: The loaded diffusion model.
        recipe: The resolved settings.
        hardware: Device, precision and processes.
        init_from: Experts of an earlier version of the teacher. Their weights are fine-tuned in a fraction of
            `training.steps`, and their dataset size, layers, noise ranges and calibration are reused.
    """

    def __init__(
        self,
        task: Any,
        backbone: Any,
        prior: BasePrior,
        recipe: Recipe,
        hardware: Hardware,
        init_from: Experts | None = None,
    ) -> None:
        self.recipe, self.hardware, self.init_from = recipe, hardware, init_from
        task = loading.load_task(task, recipe.options)
        self.expert_class = loading.get_expert_class(recipe.kind)
        self._check_settings()
        self.calibration_settings = get_calibration_settings(recipe) if self.expert_class.trains else None
        if hardware.device.type != "cpu" and not self.expert_class.reads_features:
            # On a CPU the features are stored anyway, so that readouts can reuse the slow dataset.
            self.recipe = recipe = recipe.with_defaults({"data": {"taps": ()}})
        self.builder = builder = DatasetBuilder(prior, recipe.data, recipe.training.seed, hardware)
        self._check_dataset()
        record = builder.dataset.record

        # A student is a backbone that LoRA experts adapt in place of the teacher's.
        student, student_source = None, None
        if student_reference := self.expert_class.student(recipe):
            student, student_source = self._load_teacher(student_reference, loading.load_task(task, {}))
        backbone = recipe.backbone if backbone is None else backbone
        if backbone is None:
            teacher, source = self._load_teacher(task.default_backbone(), task)
        else:
            teacher, source = self._load_teacher(backbone, task, allow_imports=True)
        if recipe.backbone_size and not teacher.backbone.resizable:
            raise InputError(
                f"backbone_size={recipe.backbone_size} cannot apply: this backbone has a fixed input size, "
                "or is a module or function that does its own resizing."
            )
        if student and student.shape != teacher.shape:
            raise ModelError(f"The student's output shape is {student.shape}, the teacher's {teacher.shape}.")
        self.labels = Labels(builder, teacher, source, recipe)

        if init_from:
            floors = init_from.manifest.floors
        elif recipe.training.ranges is None:
            floors = _compute_range_floors(
                record.levels or [level.log_snr for level in builder.runner.levels]
            )
        else:
            floors = NoiseRanges.from_setting(recipe.training.ranges, prior.schedule).floors
        student_key = None
        if student and student_source:
            student_key = sources.compute_teacher_key(student, student_source, builder.prior_identity.images)
        feature_size = record.feature_size or recipe.data.feature_size
        manifest_fields = {
            "id": "",  # it depends on the sizes, which are measured on the experts
            "task": task.name,
            "options": dict(dump_options(task)),
            "backbone": source,
            "default_backbone": backbone is None,
            "student": student_source,
            "prior": builder.prior_identity.source,
            "space": record.space,
            "taps": record.taps if self.expert_class.reads_features else {},
            "output": teacher.shape,
            "floors": floors,
            "recipe": recipe.with_settings({"data": {"feature_size": feature_size}}),
        }
        manifest = validate_settings(
            Manifest, manifest_fields, "The experts exceed a limit of their format: "
        )
        self.experts = Experts(manifest, teacher, student, prior)
        if init_from:
            self._check_warm_start(init_from)
        self.costs = Costs(self.experts, self.labels)
        self._resolve_sizes()
        weights_key = self._compute_weights_key(floors, student_key)
        self.experts.update_manifest(id=self._compute_calibration_key(task, weights_key))
        self.directory = cache.get_cache_directory() / "experts" / weights_key
        self.checkpoint_directory = self.directory / ".work"
        self.calibration_path = self.directory / f"calibration-{self.experts.manifest.id}.json"

    def _resolve_sizes(self) -> None:
        """Complete the recipe with the sizes that fit the time budget, and with the sampling solver."""
        recipe, builder, experts = self.recipe, self.builder, self.experts
        if self.expert_class.trains:
            self._check_expert()
            recipe = fit_to_budget(recipe, self.costs)
        is_calibrated = self.calibration_settings is not None
        self.recipe = recipe = resolve_solver(recipe, "sampling", builder.prior, self.hardware, is_calibrated)
        if builder.has_automatic_size:
            image_count = recipe.data.budget
            if len(experts.teacher.shape) == 3:
                shard_size = recipe.data.shard
                image_count = math.ceil(recipe.data.map_factor * image_count / shard_size) * shard_size
            builder.set_image_count((self.init_from and self.init_from.manifest.images) or image_count)
        self.labels.set_recipe(recipe)
        experts.recipe = recipe.with_settings({"data": {"feature_size": experts.recipe.data.feature_size}})
        experts.update_manifest(recipe=experts.recipe)

    def _check_settings(self) -> None:
        training = self.recipe.training
        loading.create_rule(self.recipe.guidance)
        check_trackers(training.trackers)
        if isinstance(training.ranges, tuple) and len(training.ranges) > MAX_RANGES:
            raise InputError(
                f"training.ranges has {len(training.ranges)} entries. The limit is {MAX_RANGES}."
            )
        min_batch_size = 2 * training.accumulate * self.hardware.process_count
        if training.batch_size < min_batch_size:
            raise InputError(
                f"training.batch_size is {training.batch_size}, but must be at least {min_batch_size}: "
                "2 images per process and accumulation step."
            )

    def _check_dataset(self) -> None:
        record, prior = self.builder.dataset.record, self.builder.prior
        if self.builder.is_prebuilt:
            subject = "This dataset was generated"
            record.space.require_compatible(prior, self.expert_class.reads_features, subject)
            record.space.require_channels(prior.get_sample_shape(self.recipe.data.size)[0], subject)
        if self.expert_class.reads_features and not record.levels:
            raise InputError(
                f"{self.recipe.kind} experts need denoiser features, and this dataset stores none. Set "
                'data.taps, or use a kind that reads the image, such as kind="lora".'
            )

    def _check_warm_start(self, init_from: Experts) -> None:
        """Take the layers of `init_from`, and check that its weights fit the new experts."""
        old, new = init_from.manifest, self.experts.manifest
        for name, old_value, new_value in (
            ("task", old.task, new.task),
            ("kind", old.recipe.kind, new.recipe.kind),
            ("output shape", old.output, new.output),
            ("layers", old.taps, {tap: new.taps.get(tap) for tap in old.taps}),
        ):
            if old_value != new_value:
                raise InputError(f"init_from has the {name} {old_value!r}, but this job has {new_value!r}.")
        init_from.require_compatible(self.builder.prior)
        self.experts.update_manifest(taps=old.taps)
        try:
            for state in init_from.states[:1]:
                self.experts.build_expert().load_state(state)
        except FormatError as error:
            raise InputError(f"init_from has another architecture than this job's experts. {error}") from None

    def _load_teacher(
        self, backbone: Any, task: GuidanceTask, allow_imports: bool = False
    ) -> tuple[Teacher, sources.Source]:
        model = loading.load_backbone(
            backbone, self.recipe.teacher_input_size, self.hardware, imports=allow_imports
        )
        weights_hash = sources.hash_backbone_weights(model)
        image_size = self.builder.dataset.record.space.image_size
        teacher = loading.create_teacher(task, model, image_size, self.recipe, self.hardware)
        probe_outputs = sources.sample_probe_outputs(teacher)
        return teacher, sources.Source.from_reference(model.reference, weights_hash, probe_outputs)

    def _compute_weights_key(self, floors: Sequence[float], student_key: str | None) -> str:
        """Hash everything that determines the trained weights."""
        recipe, builder, hardware = self.recipe, self.builder, self.hardware
        plugin_version = registry.get_plugin_version("experts", recipe.kind)
        key = cache.compute_digest(
            [builder.dataset.record.id, len(builder.dataset), builder.has_automatic_size, recipe.data.taps],
            [self.labels.key, self.labels.validation_count, cache.get_code_versions()],
            [recipe.kind, self.expert_class.settings(recipe), plugin_version],
            [
                fingerprint.hash_code(self.expert_class),
                student_key,
                builder.prior_identity.source.fingerprint,
            ],
            [recipe.training.model_dump(exclude={"trackers", "calibrate"}), floors],
            [recipe.data.feature_size, hardware.precision, hardware.process_count],
            self.init_from and [self.init_from.manifest.id, *map(hash_named_tensors, self.init_from.states)],
        )
        return str(hardware.broadcast_object(key))

    def _compute_calibration_key(self, task: GuidanceTask, weights_key: str) -> str:
        """Hash the weights key and everything else that determines the calibration."""
        settings = self.calibration_settings
        if settings is None:
            return weights_key
        key = cache.compute_digest(
            [weights_key, settings.model_dump(exclude_none=True), self.builder.prompts],
            self.recipe.search.model_dump(),
            self.recipe.data.model_dump(include=set(Solver.model_fields)),
            fingerprint.hash_code(task, loading.create_rule(settings)),
            registry.get_plugin_version("rules", settings.rule),
        )
        return str(self.hardware.broadcast_object(key))

    def run(self) -> Experts:
        """Execute the stages whose results are not cached, and return `self.experts`, trained."""
        experts, manifest_path = self.experts, self.directory / MANIFEST_FILE
        with ExitStack() as stack:
            for entry in (self.directory, self.labels.directory, get_timings_directory(self.builder)):
                stack.enter_context(cache.protect_entry(entry))
            is_cached = manifest_path.exists() and not self._needs_calibration()
            with nullcontext() if is_cached or self.hardware.rank else cache.lock_path(self.directory):
                if self.hardware.broadcast_object(manifest_path.exists()):
                    self._load_cached_experts()
                else:
                    self._run_stages()
        if failed := [str(index) for index, score in enumerate(experts.scores) if score.learned is False]:
            progress.emit_warning(
                f"Expert {', '.join(failed)} learned nothing measurable: its validation loss is not "
                "significantly below the permutation baseline. A larger data.images may help. At the highest "
                "noise levels this is expected."
            )
        return experts

    def _run_stages(self) -> None:
        experts, is_trainable = self.experts, self.expert_class.trains
        search = HyperparameterSearch(experts, self.labels)
        # An untrained kind of expert needs the dataset only if `task.calibrate` computes label statistics.
        if is_trainable or experts.task.calibrate(experts.teacher.example.cpu()) is not None:
            log_job_plan(self.costs, is_trainable, self._needs_search())
            self._write_descriptions()
            image_count = len(self.builder.dataset)
            # On a CPU, pilot runs of a whole backbone cost more than the images that they could save.
            has_cheap_pilots = self.expert_class.reads_features or self.hardware.device.type != "cpu"
            if is_trainable and self.builder.has_automatic_size and has_cheap_pilots and not self.init_from:
                image_count = self._load_or_search("size", search.select_dataset_size)
            search.prepare_dataset(image_count)
        if is_trainable:
            with explain_out_of_memory("Raise training.accumulate, or lower training.batch_size."):
                if self.recipe.data.taps is None and len(experts.manifest.taps) > 1 and not self.init_from:
                    experts.update_manifest(taps=self._load_or_search("layers", search.select_layers))
                self._train_experts()
        self._load_or_calibrate()
        if not self.hardware.rank:
            experts.write_files(self.directory)
            shutil.rmtree(self.checkpoint_directory, ignore_errors=True)
        self._report_results()

    def _load_cached_experts(self) -> None:
        """Load the trained weights, and calibrate them unless this job's calibration is cached too."""
        self.experts.load_weights(self.directory, read_manifest(self.directory))
        self.experts.update_manifest(calibration=None)  # it may belong to another guidance loss or rule
        needs_calibration = self.hardware.broadcast_object(self._needs_calibration())
        if needs_calibration:
            # The dataset is a separate cache entry, which may have been cleared.
            self.builder.set_image_count(self.experts.manifest.images or len(self.builder.dataset))
            log_job_plan(self.costs, False, self._needs_search())
            self._write_descriptions()
            self.builder.build_dataset()
            self.labels.label_dataset()
        self._load_or_calibrate()
        if needs_calibration:
            self._report_results()

    def _needs_calibration(self) -> bool:
        return self.calibration_settings is not None and not self.calibration_path.exists()

    def _needs_search(self) -> bool:
        return self.calibration_settings is not None and not self._get_inherited_calibration()

    def _get_inherited_calibration(self) -> Calibration | None:
        """Return the calibration of `init_from`, if it succeeded with the same rule."""
        if self.init_from is None or self.init_from.recipe.guidance.rule != self.recipe.guidance.rule:
            return None
        calibration = self.init_from.manifest.calibration
        return calibration if calibration and calibration.helps else None

    def _load_or_calibrate(self) -> None:
        if self.calibration_settings is None:
            return
        if self.hardware.broadcast_object(self._needs_calibration()):
            calibrator = Calibrator(self.experts, self.labels, self.calibration_settings)
            if not self.hardware.rank:
                calibration = self._get_inherited_calibration() or calibrator.run()
                storage.write_json(self.calibration_path, calibration.model_dump(mode="json"))
        content = b"" if self.hardware.rank else self.calibration_path.read_bytes()
        content = self.hardware.broadcast_object(content)
        self.experts.update_manifest(calibration=Calibration.model_validate(json.loads(content)))

    def _report_results(self) -> None:
        progress.log_message(repr(self.experts))
        self.experts.warn_if_unreliable()

    def _load_or_search(self, name: str, run_search: Callable[[], Any]) -> Any:
        """Save a search result with the checkpoints that depend on it: on a GPU, a rerun may differ."""
        path = self.checkpoint_directory / f"{name}.json"
        if self.hardware.broadcast_object(path.exists()):
            return json.loads(path.read_bytes())
        result = run_search()
        if not self.hardware.rank:
            storage.write_json(path, result)
        return result

    def _check_expert(self) -> None:
        """Check an untrained expert's output shape and gradient."""
        manifest, expert = self.experts.manifest, self.experts.build_expert().eval()
        with torch.enable_grad():
            output = expert(create_random_sample(self.experts, expert, self.builder, 2))
        if (output_shape := tuple(output.shape[1:])) != manifest.output:
            name = registry.describe_plugin("experts", self.recipe.kind)
            raise PluginError(f"{name} must give outputs shaped {manifest.output}, not {output_shape}.")
        if not output.requires_grad:
            raise ModelError('No gradient passes through this backbone. Use kind="readout".')

    def _write_descriptions(self) -> None:
        """Write the text that `ppap cache` lists for the dataset and the experts."""
        manifest = self.experts.manifest
        if not self.hardware.rank:
            prior_name = manifest.prior.reference or "a local prior"
            storage.write_atomically(self.labels.directory / "about.txt", f"images for {prior_name}".encode())
            description = f"{self.recipe.kind} for {manifest.task} on {prior_name}"
            storage.write_atomically(self.directory / "about.txt", description.encode())

    def _train_experts(self) -> None:
        """Train from low noise to high, initializing each expert from the previous one."""
        experts, training, module = self.experts, self.recipe.training, self.experts.module
        if self.init_from:
            training = training.model_copy(
                update={"steps": math.ceil(WARM_START_STEP_FRACTION * training.steps)}
            )
        augment = training.augment and not module.taps and is_flip_invariant(self.labels)
        trainer = Trainer(module, experts.teacher, training, self.checkpoint_directory)
        total_steps, scores = len(experts.ranges) * training.steps, []
        with progress.create_progress_bar(total_steps, "training", "step") as progress_bar:
            for range_index in range(len(experts.ranges)):
                batches = RangeBatches(self.labels, module, experts.ranges, range_index, augment)
                state_path = self.checkpoint_directory / f"{range_index}.expert"
                if self.hardware.broadcast_object(state_path.exists()):
                    progress_bar.update(training.steps)
                else:
                    if self.init_from:
                        module.load_state(self.init_from.states[range_index])
                    trainer.fit(batches, progress_bar, is_first_range=range_index == 0 and not self.init_from)
                    if not self.hardware.rank:
                        storage.write_atomically(state_path, storage.serialize_tensors(module.get_state()))
                    self.hardware.wait_for_everyone()
                experts.states.append(storage.load_tensors(state_path))
                module.load_state(experts.states[-1])
                scores.append(score_expert(batches))
        trainer.finish_trackers()
        self.hardware.wait_for_everyone()
        experts.update_manifest(images=len(self.builder.dataset), scores=tuple(scores))
