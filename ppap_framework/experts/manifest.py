"""The saved format: experts.json, experts.safetensors and a model card. docs/architecture.md describes it."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator
from torch import Tensor

from ..config import Recipe, Section
from ..contracts.latents import LatentSpec
from ..errors import FormatError, InputError, format_exception
from ..files import fingerprint
from ..files.migrations import migrate_manifest
from ..models.sources import Source
from ..progress import format_table
from ..records import read_record
from . import local_paths
from .calibration_record import Calibration

FORMAT = 3
MANIFEST_FILE = "experts.json"
WEIGHTS_FILE = "experts.safetensors"
MODEL_CARD_FILE = "README.md"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")
SETTINGS_KEYS = ("options", "recipe")
"""The keys of the manifest whose values come from the user, and may contain paths."""

SCORE_HEADINGS = {
    "loss": "expert loss",
    "untouched_loss": "teacher loss",
    "chance_loss": "permutation loss",
    "agreement": "expert agreement",
    "untouched_agreement": "teacher agreement",
}
SCORE_LEGEND = (
    "teacher: the untouched backbone on the same noisy images; permutation: against other images' labels"
)
SCORE_REMARKS = {True: "", False: "learned nothing", None: "not scored: no dataset step is in this range"}

MAX_SUMMARY_CLASSES = 20


class Score(Section):
    """Validation scores of one expert. All are None if no sampling step of the dataset is in its range."""

    loss: float | None = None
    """The expert's transfer loss against the teacher's output on the clean images."""
    untouched_loss: float | None = None
    """The same loss for the teacher itself on the noisy images."""
    chance_loss: float | None = None
    """The permutation baseline: the expert's loss against other images' labels."""
    agreement: float | None = None
    """The task's metric for the expert."""
    untouched_agreement: float | None = None
    """The task's metric for the teacher itself on the noisy images."""
    learned: bool | None = None
    """Whether `loss` is below `chance_loss` by two standard errors."""


class Manifest(Section):
    """The contents of experts.json."""

    format: int = FORMAT
    id: str
    task: str = Field(max_length=200)
    options: dict[str, Any]
    """The task's options, including defaults."""
    classes: tuple[str, ...] = ()
    """The task's class names, if it has any."""
    backbone: Source
    default_backbone: bool
    """Whether the task's `default_backbone` builds the backbone."""
    student: Source | None
    prior: Source
    space: LatentSpec
    taps: dict[str, Annotated[int, Field(ge=1, le=1 << 14)]] = Field(max_length=16)
    """The channel count of each denoiser module that readouts read."""
    output: tuple[int, ...]
    """The shape of the teacher's output for one image."""
    floors: tuple[float, ...] = Field(min_length=1, max_length=100)
    """The minimum log SNR of each expert's range, in descending order."""
    recipe: Recipe
    images: int | None = None
    """The number of training and validation images."""
    scores: tuple[Score, ...] = ()
    calibration: Calibration | None = None
    task_state: dict[str, Any] | None = None
    """The attributes that the task's `prepare` set. Without them, loading needs the backbone."""
    weights: str = ""
    """The hash of the saved tensors."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_values(cls, values: Any) -> Any:
        if "format" not in values:  # Only a manifest that was read from a file has this key.
            return values
        if values["format"] < FORMAT:
            values = migrate_manifest(values)
        return values | {key: local_paths.restore_paths(values.get(key)) for key in SETTINGS_KEYS}

    @property
    def reliability_warning(self) -> str | None:
        """The text of the warning about a failed calibration, or None."""
        if self.calibration is None or (self.calibration.helps and self.calibration.is_realistic):
            return None
        if self.calibration.helps:
            return (
                f"Calibration of the {self.task!r} experts found no setting within search.max_drift = "
                f"{self.recipe.search.max_drift:g}, so guided images may look unrealistic. Inspect the grid, "
                "and lower strength or raise search.trials."
            )
        return (
            f"Calibration of the {self.task!r} experts failed: guided samples did NOT beat unguided ones on "
            "the teacher's loss, so guidance may miss its target. Check that the teacher's outputs vary "
            "across this prior's images, or train with a larger data.images."
        )

    def dump_for_sharing(self) -> dict[str, Any]:
        """Return the JSON of experts.json, which has no local path, device or tracker."""
        values = self.model_copy(update={"recipe": reset_local_settings(self.recipe)}).model_dump(mode="json")
        return values | {key: local_paths.hide_paths(values[key]) for key in SETTINGS_KEYS}

    def verify(self, directory: Path, tensors: Mapping[str, Tensor]) -> None:
        """Raise `FormatError` if `tensors`, loaded from `directory`, do not have the recorded hash."""
        if hash_named_tensors(tensors) != self.weights:
            raise FormatError(
                f"{directory / WEIGHTS_FILE} is damaged. Its tensors are not those of {MANIFEST_FILE}."
            )

    def format_score_rows(self) -> list[list[str]]:
        """Return the validation scores as table rows, the headings first."""
        rows = [["expert", "log SNR", *SCORE_HEADINGS.values(), ""]]
        for index, score in enumerate(self.scores):
            upper_bound = f"to {self.floors[index - 1]:.1f}" if index else "and up"
            values = [getattr(score, name) for name in SCORE_HEADINGS]
            cells = ["-" if value is None else f"{value:.3g}" for value in values]
            rows.append(
                [str(index), f"{self.floors[index]:.1f} {upper_bound}", *cells, SCORE_REMARKS[score.learned]]
            )
        return rows

    def format_summary(self) -> str:
        """Return the text that `ppap inspect` prints."""
        lines = [f"{self.recipe.kind} experts for {self.task!r}"]
        for role, source in (("backbone", self.backbone), ("prior", self.prior)):
            lines.append(f"{role}: {source.reference!r}" if source.reference else f"{role}: not named")
        if self.classes:
            names = ", ".join(map(repr, self.classes[:MAX_SUMMARY_CLASSES]))
            omitted_count = len(self.classes) - MAX_SUMMARY_CLASSES
            lines.append(f"classes: {names}" + (f" and {omitted_count} more" if omitted_count > 0 else ""))
        if self.images:
            lines.append(f"training dataset: {self.images:,} images")
        if self.taps:
            lines.append(f"hooked layers: {list(self.taps)}")
        if self.scores:
            lines += [format_table(self.format_score_rows()), SCORE_LEGEND]
        if self.calibration:
            lines.append(self.calibration.format_summary())
            if not self.calibration.helps:
                lines.append("calibration failed: guidance did not lower the teacher's loss")
            if not self.calibration.is_realistic:
                lines.append("no trial met search.max_drift: guided images may look unrealistic")
        return "\n".join(lines)


def hash_named_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Hash the tensors in the order of their names."""
    return fingerprint.hash_tensors(*(tensors[name] for name in sorted(tensors)))


def read_manifest(directory: Path) -> Manifest:
    """Read and migrate the experts.json in `directory`."""
    return read_record(directory / MANIFEST_FILE, Manifest, FORMAT)


def reset_local_settings(recipe: Recipe) -> Recipe:
    """Return `recipe` without the model references, data files, hardware and trackers of its training run."""
    return recipe.with_student(None).with_settings(
        {
            "prior": None,
            "backbone": None,
            "device": "auto",
            "precision": "auto",
            "data": {"folder": None, "prompts": None},
            "training": {"trackers": ()},
        }
    )


def resolve_directory(source: str | Path) -> Path:
    """Return the directory of saved experts, downloading it first if `source` is a hub id."""
    if not isinstance(source, str | PathLike):
        raise InputError(f"Expected a directory or a hub id, not a {type(source).__name__}.")
    directory = Path(source).expanduser()
    if not directory.exists() and isinstance(source, str) and HUB_ID.fullmatch(source):
        return _download_experts(source)
    if not (directory / MANIFEST_FILE).is_file():
        raise InputError(f"{directory} holds no experts: it has no {MANIFEST_FILE}.")
    return directory


def _download_experts(hub_id: str) -> Path:
    from huggingface_hub import snapshot_download

    repo_id, _, revision = hub_id.partition("@")
    file_names = [MANIFEST_FILE, WEIGHTS_FILE]
    try:
        return Path(snapshot_download(repo_id, revision=revision or None, allow_patterns=file_names))
    except Exception as error:
        raise InputError(
            f"{hub_id} is not a directory, and its download from the hub failed ({format_exception(error)})."
        ) from error
