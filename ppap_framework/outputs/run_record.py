"""run.json, which records the inputs of a run for `ppap repeat`."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import ConfigDict, model_validator

from ..config import Recipe, Section
from ..files import cache, paths
from ..files.migrations import migrate_run_record
from ..guidance.guide import Guide
from ..guidance.strength import evaluate_strength
from .run import Run
from .target_encoding import encode_target

FORMAT = 3
OPAQUE = "a module"
"""The recorded reference of a backbone that was a Python object."""


class GuideRecord(Section):
    model_config = ConfigDict(extra="ignore")  # Users may add notes to the file.

    task: str
    experts: str | None
    """A directory or hub id. None if the experts were only in the cache."""
    experts_id: str
    recipe: Recipe
    """The settings that train the same experts."""
    target: Any
    strength: float | list[float] | dict[str, str]
    """A function is encoded like an in-memory target."""
    interval: tuple[float, float]
    mask: Any


class RunRecord(Section):
    model_config = ConfigDict(extra="ignore")

    format: int = FORMAT
    id: str
    n: int
    seed: int
    best_of: int = 1
    only_satisfied: bool = False
    max_attempts: int | None = None
    image: Any = None
    """The images that were edited. They and `mask_image` are encoded like targets."""
    denoising_strength: float | None = None
    mask_image: Any = None
    prompt: list[str] | None
    recipe: Recipe
    guides: list[GuideRecord]
    versions: dict[str, str]
    seconds: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_values(cls, values: Any) -> Any:
        return migrate_run_record(values) if values.get("format", FORMAT) < FORMAT else values

    def with_paths(self, transform: Callable[[str], str]) -> "RunRecord":
        """Return a copy with `transform` applied to each string that may be a path, so not to prompts."""
        values = self.model_dump()
        values_with_paths = {key: values[key] for key in ("recipe", "guides", "image", "mask_image")}
        return RunRecord.model_validate(values | paths.map_strings(values_with_paths, transform))


def create_run_record(run: Run) -> dict[str, Any]:
    """Return the inputs of `run` as JSON, with `~` in place of the home directory."""
    sampler, edit = run.sampler, run.sampler.edit
    settings = {"prior": sampler.prior.reference, "precision": sampler.hardware.precision, "device": "auto"}
    record = RunRecord(
        id=run.identity,
        n=run.image_count,
        seed=sampler.seed,
        best_of=run.best_of,
        only_satisfied=run.only_satisfied,
        max_attempts=run.max_attempts,
        image=_encode_sources(edit.image_sources) if edit else None,
        denoising_strength=edit.denoising_strength if edit else None,
        mask_image=_encode_sources(edit.mask_sources) if edit and edit.mask_sources else None,
        prompt=list(run.prompt) if any(run.prompt) else None,
        recipe=_resolve_data_paths(run.recipe.with_settings(settings)),
        guides=[_create_guide_record(guide) for guide in run.guides],
        versions={**cache.get_code_versions(), "torch": version("torch")},
    )
    return record.with_paths(paths.collapse_home).model_dump(mode="json")


def _encode_sources(sources: Sequence[Any]) -> Any:
    return encode_target(list(sources) if len(sources) > 1 else sources[0])


def _resolve_data_paths(recipe: Recipe) -> Recipe:
    data_paths = {key: getattr(recipe.data, key) for key in ("folder", "prompts")}
    resolved_paths = {key: path.expanduser().resolve() for key, path in data_paths.items() if path}
    return recipe.with_settings({"data": resolved_paths})


def _create_guide_record(guide: Guide) -> GuideRecord:
    experts = guide.experts
    backbone = None if experts.manifest.default_backbone else experts.teacher.reference or OPAQUE
    settings = {
        "prior": experts.manifest.prior.resolve_reference(),
        "backbone": backbone,
        "guidance": guide.resolve_settings().model_dump(),
    }
    student = experts.student.reference if experts.student else None
    strengths = evaluate_strength(guide.strength, 0)
    strength: Any = strengths if len(strengths) > 1 else strengths[0]
    return GuideRecord(
        task=experts.task.name,
        experts=experts.source,
        experts_id=experts.manifest.id,
        recipe=_resolve_data_paths(experts.recipe.with_settings(settings).with_student(student)),
        target={"in_memory": "loss function"} if guide.loss is not None else encode_target(guide.target),
        strength={"in_memory": "strength function"} if callable(guide.strength) else strength,
        interval=guide.interval,
        mask=encode_target(guide.mask),
    )
