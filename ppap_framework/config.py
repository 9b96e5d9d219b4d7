"""Recipes: the settings models that presets, keyword arguments and flags are validated against.

A kind of expert or a guidance rule adds its own settings by defining a nested `Settings` class.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .errors import InputError, format_suggestions
from .files import parsing
from .files.migrations import RENAMED_RECIPE_KEYS

MAX_IMAGES = 100_000
MAX_DATASET_IMAGES = 10_000_000
MAX_SIDE = 8192
MAX_EXTENDS_DEPTH = 8
DEFAULT_RULE = "capped"
OVERRIDE_GROUPS = ("priors", "tasks", "kinds")
"""A recipe file may override settings for a prior, a task and a kind of expert, nested in this order."""
FOCUSED_SPACING_KEYS = {
    "start_log_snr", "stop_log_snr", "deterministic_from_log_snr", "extrapolation", "extrapolate_guidance"
}  # fmt: skip
DEFAULT_PRESET = "general"

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
M = TypeVar("M", bound=BaseModel)

_plugin_settings: dict[str, dict[str, type[BaseModel] | None]] = {"experts": {}, "rules": {}}
"""The `Settings` class of each imported plugin, by group and name. None if it defines none."""


def declare_plugin_settings(group: str, plugin_class: type) -> None:
    """Record the `Settings` that a subclass of `Expert` or `Rule` defines. Its base class calls this."""
    members = vars(plugin_class)
    if isinstance(name := members.get("name"), str):
        _plugin_settings[group][name] = members.get("Settings") or _plugin_settings[group].get(name)


def find_plugin_settings(group: str, name: str) -> type[BaseModel] | None:
    """Return the `Settings` class of a plugin in `group` ("experts" or "rules"), importing it if needed."""
    if name not in _plugin_settings[group]:
        candidates = list(entry_points(group=f"ppap.{group}", name=name))
        builtins = [item for item in candidates if item.dist and item.dist.name == "ppap-framework"]
        for entry_point in builtins or candidates:  # A built-in plugin keeps its name in a conflict.
            with suppress(Exception, SystemExit):  # The registry reports a broken plugin when it is used.
                entry_point.load()
    return _plugin_settings[group].get(name)


def _list_kinds() -> list[str]:
    """Return the names of the installed and the imported kinds of expert, without importing any."""
    return sorted({*entry_points(group="ppap.experts").names, *_plugin_settings["experts"]})


def normalize_keyword(text: Any) -> Any:
    """Normalize the case, Unicode form, whitespace and final period of a string. Other values pass."""
    if not isinstance(text, str):
        return text
    return unicodedata.normalize("NFKC", text).strip().rstrip(".").casefold()


PluginName = Annotated[str, BeforeValidator(normalize_keyword)]


class Section(BaseModel):
    """An immutable group of settings in which unknown keys are errors. A plugin's `Options` may extend it."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept the value of a `Literal` field in any letter case."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        if isinstance(value, str) and normalize_keyword(value) in choices:
            return normalize_keyword(value)
        return value


class Solver(Section):
    solver: Literal["auto", "sde-dpm++", "dpm++", "sa", "ddim", "ddpm"] = "auto"
    """`auto` uses a pipeline's own scheduler, otherwise `sde-dpm++`. `sa` (SA-Solver) suits few steps."""
    steps: int = Field(default=25, ge=1, le=4000)
    """Number of denoising steps. Default: by the prior and `max_minutes`."""
    spacing: Literal["auto", "focused", "quadratic", "trailing", "leading", "linspace"] = "auto"
    """Timestep spacing. `auto` is measured on the prior. `focused` concentrates steps near `focus`."""
    focus: float | None = None
    """Log SNR at the center of `focused` spacing. Default: that of the middle timestep."""
    focus_width: float = Field(default=2.0, gt=0)
    """Width of `focused` spacing, in log SNR."""
    start_log_snr: float | None = Field(default=None, le=0)
    """Log SNR of the first step, if higher than the prior's minimum."""
    stop_log_snr: float | None = None
    """Log SNR of the last `focused` step, if lower than the prior's maximum."""
    eta: float = Field(default=0.0, ge=0, le=1)
    """Stochasticity of a `ddim` or `sa` step: 0 is deterministic."""
    deterministic_from_log_snr: float | None = None
    """Log SNR from which `sde-dpm++` injects no noise. Default for sampling: calibrated."""
    extrapolation: float | None = Field(default=None, ge=0, le=1)
    """Weight of DPM-Solver++'s second-order term. Default: 1. Lower values give smoother images."""
    extrapolate_guidance: bool = True
    """Whether that term includes the guidance update, which then overshoots. `auto` spacing sets false."""
    cfg: float | None = Field(default=None, ge=0)
    """Classifier-free or distilled guidance scale of a conditional prior. Default: the prior's."""
    size: tuple[Side, Side] | None = None
    """Height and width in pixels. Default: the prior's."""


class Data(Solver):
    images: int | None = Field(default=None, ge=4, le=MAX_DATASET_IMAGES)
    """Number of images to generate. Default: until validation loss stops improving, up to `budget`."""
    budget: int = Field(default=512, ge=4, le=MAX_DATASET_IMAGES)
    """Maximum number of generated images if `images` is unset. Default in training: by `max_minutes`."""
    map_factor: float = Field(default=1.0, gt=0, le=100)
    """Multiplies `budget` for a task whose output is a spatial map."""
    folder: Path | None = None
    """Train on all images under this directory instead of generating them."""
    labelled: bool = False
    """Use each image's subdirectory name as its label: the paper's supervised baseline."""
    prompts: Path | None = None
    """A text file with one prompt per line. Default: a built-in list of varied prompts."""
    prompted: bool = True
    """False runs a text-conditioned prior with an empty prompt."""
    shard: PositiveInt = 32
    """Images per shard file, and the maximum that a crash can lose. Default: at least one batch."""
    batch_size: PositiveInt = 32
    """Images per batch during generation, labeling and calibration. Default: by device and image size."""
    held_out: PositiveInt = 64
    """Number of validation images, limited to one eighth of the dataset."""
    map_size: Side = 64
    """Longest side at which maps are stored and compared."""
    feature_size: Side = 16
    """Longest side at which the prior's features are stored and read."""
    feature_mb: float = Field(default=3.0, gt=0)
    """Megabytes of features stored per image. To fit, fewer steps are stored, then smaller maps."""
    taps: tuple[str, ...] | None = None
    """Names of the denoiser modules that readouts read. Default: selected by pilot training runs."""
    max_gb: float = Field(default=50.0, gt=0)
    """Disk limit in GB for the dataset's images, features and labels. A larger estimate is an error."""


class Training(Section):
    seed: Seed = 0
    """Seed for dataset generation and training."""
    ranges: Annotated[int, Field(ge=1, le=100)] | tuple[float, ...] | None = None
    """A count of equal timestep ranges, or each one's minimum log SNR, descending. Default: by dataset."""
    steps: PositiveInt = 300
    """Optimizer steps per expert. Default: by `max_minutes`."""
    batch_size: PositiveInt = 64
    """Examples per optimizer step, over all processes. Default: by `max_minutes`."""
    accumulate: PositiveInt = 1
    """Gradient accumulation steps. They split `batch_size` to save memory."""
    learning_rate: float = Field(default=3e-3, gt=0)
    """AdamW's initial learning rate. It decays linearly to zero for each expert. Default: by kind."""
    weight_decay: float = Field(default=0.05, ge=0)
    """AdamW's weight decay."""
    teacher: Literal["cached", "live"] = "cached"
    """`live` runs the teacher at every step, as the paper does, and stores no labels."""
    augment: bool = True
    """Flip and shift a LoRA expert's training images, if the teacher is measured to be flip-invariant."""
    calibrate: bool = True
    """Search for the guidance settings after training. False skips the search."""
    window_mb: PositiveInt = 128
    """Megabytes of the dataset held in memory at a time. Default: by device."""
    trackers: tuple[str, ...] = ()
    """accelerate trackers for the training curves, such as `tensorboard` or `wandb`."""

    @field_validator("ranges")
    @classmethod
    def _check_descending(cls, ranges: Any) -> Any:
        if isinstance(ranges, tuple) and (not ranges or any(a <= b for a, b in pairwise(ranges))):
            raise ValueError("the log SNR bounds must be in strictly descending order")
        return ranges


class Search(Section):
    trials: int = Field(default=8, ge=1, le=1000)
    """Maximum number of guidance settings that calibration samples with. Default: by `max_minutes`."""
    images: int = Field(default=32, ge=4, le=4096)
    """Samples per trial. Default: by `max_minutes`."""
    steps: int = Field(default=16, ge=1, le=4000)
    """Denoising steps in a trial. Default: the default of `sampling.steps`."""
    feedback: bool = False
    """Whether `guidance.feedback` is searched. Default: if the teacher is cheap beside the denoiser."""
    max_drift: float = Field(default=0.03, gt=0)
    """The realism limit: the largest squared shift of the samples' mean features, in variances."""


class Sampling(Solver):
    batch_size: PositiveInt | None = None
    """Images per batch. Default: as many as fit on a GPU. It does not affect the images."""


class Guidance(Section):
    """Settings common to all rules, and those in the `Settings` of the selected and the default rule.

    The default rule's are present under every rule, because calibration sets them.
    """

    model_config = ConfigDict(extra="allow")

    rule: PluginName = DEFAULT_RULE
    """Converts a gradient to a guidance update: `capped`, `constant`, `norm` or a plugin's name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Options of a plugin's rule."""
    scale: float | None = Field(default=None, gt=0)
    """Multiplies the gradient. For `norm`, the ratio of the gradient's norm to the score's."""
    min_log_snr: float | None = None
    """Steps below this log SNR are unguided, which preserves diversity."""
    max_log_snr: float | None = None
    """Steps at or above this log SNR are unguided, which saves their cost."""
    feedback: float | None = Field(default=None, ge=0, le=1)
    """Weight of the teacher's output on the predicted `x0` in the loss. Default: calibrated."""

    @model_validator(mode="after")
    def _validate_rule_settings(self) -> Self:
        values = self.model_extra
        assert values is not None
        known_keys = list(Guidance.model_fields)
        for rule in dict.fromkeys([DEFAULT_RULE, self.rule]):
            if model := find_plugin_settings("rules", rule):
                known_keys += model.model_fields
                given = {key: values[key] for key in model.model_fields if key in values}
                values.update(validate_settings(model, given, "guidance."))
        # The keys of a missing rule cannot be checked. The registry reports the rule itself.
        if self.rule in _plugin_settings["rules"] and (unknown_keys := values.keys() - set(known_keys)):
            key = min(unknown_keys)
            raise InputError(f"guidance.{key}: {_describe_unknown_key(['guidance', key], known_keys)}")
        return self

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Recipe(Section):
    """All settings of a job. A kind of expert that defines `Settings` adds a table under its own name."""

    model_config = ConfigDict(extra="allow")

    prior: str | None = None
    """The diffusion model."""
    backbone: str | None = None
    """The teacher's model. Default: the task's."""
    backbone_size: Side | None = None
    """Side of the teacher's input in pixels. Default: the backbone's."""
    default_backbone_size: Side | None = None
    """For presets: the default of `backbone_size`. It is ignored if the backbone cannot be resized."""
    preprocessing: Literal["own", "plain"] = "own"
    """`plain` only resizes and normalizes, instead of following a library model's image processor."""
    output: int | str | None = None
    """Key or index of the output to read, if the backbone returns several."""
    kind: PluginName = "readout"
    """`readout`, `lora` or a plugin's name. `naive` and `denoised` are baselines that train nothing."""
    expert: dict[str, Any] = Field(default_factory=dict)
    """Options of a plugin's kind of expert."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Options of the task."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:1`, `mps`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` selects half precision only on a device where it is faster."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Time budget of the preparation. Default: 9 for readouts of a vector, otherwise 14."""
    data: Data = Field(default_factory=Data)
    training: Training = Field(default_factory=Training)
    search: Search = Field(default_factory=Search)
    sampling: Sampling = Field(default_factory=Sampling)
    guidance: Guidance = Field(default_factory=Guidance)

    @model_validator(mode="after")
    def _validate_kind_tables(self) -> Self:
        """Keep the selected kind's table in full, and another kind's only if it differs from its defaults."""
        tables = self.model_extra
        assert tables is not None
        for name in dict.fromkeys([*tables, self.kind]):
            if model := find_plugin_settings("experts", name):
                tables[name] = validate_settings(model, tables.get(name, {}), f"{name}.")
                if name != self.kind and tables[name] == model.model_construct():
                    del tables[name]
            # The table of a missing kind cannot be checked. The registry reports the kind itself.
            elif name in tables and (name != self.kind or name in _plugin_settings["experts"]):
                kinds = [kind for kind in _list_kinds() if find_plugin_settings("experts", kind)]
                raise InputError(f"{name}: {_describe_unknown_key([name], [*Recipe.model_fields, *kinds])}")
        return self

    def __getattr__(self, name: str) -> Any:
        """Return the table of the kind `name`, with its defaults if the recipe does not set it."""
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("_") or not (model := find_plugin_settings("experts", name)):
                raise
            return model()

    @property
    def teacher_input_size(self) -> int | None:
        return self.backbone_size or self.default_backbone_size

    def with_settings(self, settings: Mapping[str, Any]) -> "Recipe":
        """Return a validated copy in which `settings`, nested like a recipe, replace the current values."""
        return validate_settings(Recipe, _merge_recipes(self.model_dump(exclude_unset=True), settings))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Recipe":
        """Return a validated copy with `defaults`, nested like a recipe, for the keys that were never set."""
        return validate_settings(Recipe, merge_settings(defaults, self.model_dump(exclude_unset=True)))

    def with_student(self, reference: str | None) -> "Recipe":
        """Return a copy that has `reference` as the `student` of each kind's table with that setting."""
        tables = self.model_extra or {}
        return self.with_settings(
            {name: {"student": reference} for name, table in tables.items() if hasattr(table, "student")}
        )

    def dump_expert_settings(self) -> dict[str, Any]:
        """Return `expert` and the table of each kind of expert, in the form that `with_settings` takes."""
        return self.model_dump(include={"expert", *(self.model_extra or {})})


def list_recipe_keys() -> list[str]:
    """Return the top-level keys that a recipe may have, without importing any plugin."""
    return [*Recipe.model_fields, *_list_kinds()]


def validate_settings(model: type[M], values: Any, where: str = "") -> M:
    """Validate `values` against a pydantic model.

    Args:
        model: The model class.
        values: A mapping of settings, or an instance of `model`.
        where: Prefix for the key in the error message, such as "options.".

    Returns:
        An instance of `model`.

    Raises:
        InputError: One line that describes the first invalid or unknown key.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
    path = [str(part) for part in first_error["loc"]]
    if first_error["type"] == "extra_forbidden":
        section: Any = model
        for key in path[:-1]:
            field = getattr(section, "model_fields", {}).get(key)
            section = field and field.annotation
        problem = _describe_unknown_key(path, getattr(section, "model_fields", ()))
    else:
        path = [part for part in path if "[" not in part and "-" not in part]  # Drop union member tags.
        problem = f"{first_error['msg']}, but got {str(first_error['input'])[:60]!r}."
    location = (where + ".".join(path)).removesuffix(".")
    raise InputError(f"{location}: {problem}".strip())


def _describe_unknown_key(path: list[str], known_keys: Iterable[str]) -> str:
    if len(path) > 1 and (new_key := RENAMED_RECIPE_KEYS.get(path[-2], {}).get(path[-1])):
        return f"no such setting. It was renamed to {path[-2]}.{new_key}."
    return f"no such setting. {format_suggestions(path[-1], known_keys) if known_keys else ''}"


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `overrides`. Neither argument is modified."""
    merged = dict(base)
    for key, value in overrides.items():
        are_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_settings(merged[key], value) if are_sections else value
    return merged


def _merge_recipes(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two recipes, dropping the settings of a rule or spacing that `overrides` replaces."""
    obsolete_keys: dict[str, set[str]] = {}
    if isinstance(guidance := overrides.get("guidance"), Mapping):
        rule = normalize_keyword(base.get("guidance", {}).get("rule", DEFAULT_RULE))
        if normalize_keyword(guidance.get("rule", rule)) != rule:
            model = None if rule == DEFAULT_RULE else find_plugin_settings("rules", rule)
            obsolete_keys["guidance"] = {"scale", "options", *(model.model_fields if model else ())}
    for name in ("data", "sampling"):
        was_focused = base.get(name, {}).get("spacing") == "focused"
        solver = overrides.get(name)
        if was_focused and isinstance(solver, Mapping) and solver.get("spacing", "focused") != "focused":
            obsolete_keys[name] = FOCUSED_SPACING_KEYS
    retained = _omit_keys(base, {"default_backbone_size"} if "backbone_size" in overrides else ())
    for name, keys in obsolete_keys.items():
        retained[name] = _omit_keys(base.get(name, {}), keys)
    return merge_settings(retained, overrides)


def _omit_keys(table: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def list_presets() -> list[str]:
    """Return the names of the built-in presets."""
    names = (file.name for file in files("ppap_framework.presets").iterdir())
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def _read_layers(preset: str | Path, directory: Path, depth: int = 0) -> list[dict[str, Any]]:
    """Read a preset or recipe file and those that it extends, the most general first."""
    is_builtin = normalize_keyword(preset) in list_presets()
    if is_builtin:
        path = Path(str(files("ppap_framework.presets"))) / f"{normalize_keyword(preset)}.toml"
    else:
        path = directory / preset
    if not path.is_file():
        suggestions = format_suggestions(str(preset), list_presets())
        raise InputError(f"No preset or recipe file {str(preset)!r}. {suggestions}")
    if depth > MAX_EXTENDS_DEPTH:
        raise InputError(f"{path} extends itself.")
    table = parsing.read_toml(path)
    parent = table.pop("extends", None if is_builtin else DEFAULT_PRESET)
    try:
        _prepare_table(table, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    parent_layers = _read_layers(str(parent), path.parent, depth + 1) if parent else []
    return [*parent_layers, table]


def _prepare_table(table: dict[str, Any], directory: Path) -> None:
    """Validate a table and its override tables, and resolve their paths against `directory` in place."""
    if isinstance(data := table.get("data"), dict):
        for key in ("folder", "prompts"):
            if isinstance(data.get(key), str):
                data[key] = directory / Path(data[key]).expanduser()
    validate_settings(Recipe, _omit_keys(table, OVERRIDE_GROUPS))
    for group in OVERRIDE_GROUPS:
        overrides = table.get(group, {})
        if not isinstance(overrides, dict) or not all(isinstance(item, dict) for item in overrides.values()):
            raise InputError(f"write {group} as tables, such as [{group}.NAME].")
        for override in overrides.values():
            _prepare_table(override, directory)
    for kind in table.get("kinds", {}):
        if kind not in _plugin_settings["experts"] and kind not in _list_kinds():
            raise InputError(
                f"No kind of expert is called {kind!r}. {format_suggestions(kind, _list_kinds())}"
            )


def resolve_recipe(
    preset: str | Path, task: str | None, settings: Mapping[str, Any], prior: str | None = None
) -> Recipe:
    """Combine a preset, its overrides for the prior, task and kind, and the caller's settings, in that order.

    Args:
        preset: The name of a built-in preset, or the path of a TOML recipe file.
        task: Selects the `[tasks.NAME]` tables.
        settings: Values nested like a recipe. They take precedence.
        prior: Selects the `[priors.NAME]` tables.

    Returns:
        The validated recipe.
    """
    layers = _read_layers(preset, Path())

    def build_recipe(kind: str | None) -> Recipe:
        values: dict[str, Any] = {}
        for layer in layers:
            tables = [layer]
            for group, name in zip(OVERRIDE_GROUPS, (prior, task, kind), strict=True):
                tables = [item for table in tables for item in (table, table.get(group, {}).get(name, {}))]
            for table in tables:
                values = _merge_recipes(values, _omit_keys(table, OVERRIDE_GROUPS))
        return validate_settings(Recipe, _merge_recipes(values, settings))

    # The kind selects override tables, so a first pass determines it.
    return build_recipe(build_recipe(None).kind)
