"""Migrations of saved records from earlier formats to the current one.

A malformed section is passed through unchanged, so that validation rejects it and names the key.
"""

from functools import cache
from typing import Any

from ..errors import InputError

RENAMED_SOLVER_KEYS = {
    "start": "start_log_snr",
    "stop": "stop_log_snr",
    "settle": "deterministic_from_log_snr",
}
RENAMED_GUIDANCE_KEYS = {"since": "min_log_snr", "until": "max_log_snr", "reach": "max_polyak_ratio"}
RENAMED_RECIPE_KEYS = {
    "data": RENAMED_SOLVER_KEYS,
    "sampling": RENAMED_SOLVER_KEYS,
    "guidance": RENAMED_GUIDANCE_KEYS,
}
"""For each recipe section, the keys that format 3 renamed."""

FORMAT_1_TASK_OPTIONS: dict[str, dict[str, Any]] = {
    "classifier": {"scores": "logits", "multi_label": False},
    "depth": {"error": "absolute"},
    "segmentation": {"scores": "logits", "multi_label": False, "compare": "logits"},
}
"""For each task, the option values that format 1 trained with but did not record."""
FORMAT_1_SOLVER_SETTINGS = {"focus": -1.6, "focus_width": 2.2}
LEGACY_VOCABULARY = "cifar10-0.2"
"""Replaces "cifar10" of formats 1 and 2: pool only 1000 classes from "tench", and balance any ten classes."""


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of experts.json from `manifest["format"]` to the current format."""
    saved_format, task = manifest["format"], manifest.get("task")
    return manifest | {
        "options": _migrate_task_options(manifest.get("options"), saved_format, task),
        "recipe": migrate_recipe(manifest.get("recipe"), saved_format, task),
        "calibration": _migrate_calibration(manifest.get("calibration")),
    }


def _migrate_calibration(calibration: Any) -> Any:
    """A trial of format 2 has its one setting and its two measures of realism as top-level keys."""

    def migrate_trial(trial: Any) -> Any:
        if not isinstance(trial, dict) or "cap" not in trial:
            return trial
        trial = dict(trial)
        realism = {name: trial.pop(name) for name in ("novelty", "contrast") if name in trial}
        return {"settings": {"cap": trial.pop("cap")}, "realism": realism, **trial}

    calibration = _rename_keys(calibration, RENAMED_GUIDANCE_KEYS)
    if isinstance(calibration, dict) and isinstance(calibration.get("trials"), list):
        calibration["trials"] = [migrate_trial(trial) for trial in calibration["trials"]]
    return calibration


def migrate_run_record(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of run.json from `values["format"]` to the current format."""

    def migrate_owner(owner: Any) -> Any:
        if not isinstance(owner, dict):
            return owner
        return owner | {"recipe": migrate_recipe(owner.get("recipe"), values["format"], owner.get("task"))}

    record = migrate_owner(values)
    if isinstance(record.get("guides"), list):
        record["guides"] = [_migrate_guide_target(migrate_owner(guide)) for guide in record["guides"]]
    return record


def _migrate_guide_target(guide: Any) -> Any:
    """Write the defaults of formats 1 and 2 into the keywords of each depth map and mask."""
    if not isinstance(guide, dict) or "target" not in guide:
        return guide
    if guide.get("task") not in ("depth", "segmentation"):
        return guide
    migrate_keywords = _migrate_depth_keywords if guide["task"] == "depth" else _migrate_mask_keywords
    is_map_file = cache(_is_map_file)

    def migrate_target(target: Any) -> Any:
        if isinstance(target, list):
            return [migrate_target(item) for item in target]
        if isinstance(target, str) and is_map_file(target):
            target = {"map": target}
        if isinstance(target, dict) and "map" in target and isinstance(target.get("how", {}), dict):
            return target | {"how": migrate_keywords(target.get("how", {}))}
        return target

    return guide | {"target": migrate_target(guide["target"])}


def _is_map_file(path: str) -> bool:
    """Return whether a target without `Map` or `Photo` is read as a map. A missing file is reported later."""
    from .raster import read_raster  # It imports torch, which `config` must not.

    try:
        raster = read_raster(path, (1, 1))
    except InputError:
        return False
    return raster.is_grayscale or raster.indices is not None


def _migrate_depth_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords if keywords.get("near") or keywords.get("metric") else keywords | {"near": "bright"}


def _migrate_mask_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    classes = keywords.get("classes")
    if not classes or not isinstance(classes, dict):
        return keywords | {"assume_indices": True}
    keywords = keywords | {"unlisted": "ignore"}
    ignored_key = keywords.get("ignore")
    if (f"rgb{tuple(ignored_key)}" if isinstance(ignored_key, list) else str(ignored_key)) in classes:
        del keywords["ignore"]  # `classes` took precedence.
    return keywords


def migrate_recipe(recipe: Any, saved_format: int, task: Any = None) -> Any:
    """Convert a saved recipe to the current format.

    Args:
        recipe: The recipe as it was read from JSON. It is not modified.
        saved_format: The format number of the file that contains it.
        task: The name of the task that `recipe["options"]` belongs to, if any.

    Returns:
        The recipe with current key names, and with the settings that its format left implicit.
    """
    if not isinstance(recipe, dict):
        return recipe
    recipe = recipe | {"options": _migrate_task_options(recipe.get("options", {}), saved_format, task)}
    if saved_format < 2:
        recipe.setdefault("preprocessing", "plain")
        for name in ("data", "sampling"):
            if isinstance(recipe.get(name), dict):
                recipe[name] = FORMAT_1_SOLVER_SETTINGS | recipe[name]
    if saved_format < 3:
        # Earlier formats ignored the size for a backbone that cannot be resized.
        recipe = _rename_keys(recipe, {"backbone_size": "default_backbone_size"})
        for name in RENAMED_RECIPE_KEYS.keys() & recipe.keys():
            recipe[name] = _rename_keys(recipe[name], RENAMED_RECIPE_KEYS[name])
    return recipe


def _migrate_task_options(options: Any, saved_format: int, task: Any) -> Any:
    if not isinstance(options, dict):
        return options
    if saved_format < 2 and isinstance(task, str):
        options = FORMAT_1_TASK_OPTIONS.get(task, {}) | options
    if saved_format < 3 and options.get("vocabulary") == "cifar10":
        options = options | {"vocabulary": LEGACY_VOCABULARY}
    return options


def _rename_keys(section: Any, new_names: dict[str, str]) -> Any:
    if not isinstance(section, dict):
        return section
    return {new_names.get(key, key): value for key, value in section.items()}
