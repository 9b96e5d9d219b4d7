"""Conversion of parsed command-line flags to the API's arguments. Imports are lazy, to keep --help fast."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .contracts.targets import Map, Not, Photo
from .errors import InputError, ModelError, format_suggestions

TARGET_KEYS = ("target", "targets", "not", "mix", "photo", "map", "how")
GUIDE_KEYS = (*TARGET_KEYS, "loss", "mask", "strength", "backbone", "judge")
"""The flags that each guide has its own values of."""
FLAGS_MISTAKEN_FOR_SETTINGS = ("n", "seed", "steps", "batch_size", "out", "prompt", "best_of", *GUIDE_KEYS)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Convert strings such as `data.images=2000` to nested dicts. A later value replaces an earlier one."""
    from .config import merge_settings
    from .files import parsing

    values: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"Expected KEY=VALUE, but got {assignment!r}.")
        value = parsing.parse_value(text)
        for key_part in reversed(key.strip().split(".")):
            value = {key_part: value}
        values = merge_settings(values, value)
    return values


def convert_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of the API for parsed flags, with the values of `--set` among them."""
    arguments = {key: value for key, value in flags.items() if key not in (*TARGET_KEYS, "set")}
    if targets := _parse_targets(flags):
        arguments["target"] = _unwrap_single(targets)
    if "strength" in flags:
        arguments["strength"] = _parse_strength(flags["strength"])
    if "loss" in flags:
        arguments["loss"] = _import_function("--loss", flags["loss"])
    for key in flags.keys() & {"image", "mask_image"}:
        arguments[key] = _unwrap_single(flags[key])
    return arguments | _parse_settings(flags.get("set", []))


def _unwrap_single(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    from .config import list_recipe_keys

    settings = parse_assignments(assignments)
    for key in settings:
        if key not in list_recipe_keys():
            hint = format_suggestions(key, list_recipe_keys())
            if key in FLAGS_MISTAKEN_FOR_SETTINGS:
                hint = f"Use --{key.replace('_', '-')}."
            raise InputError(f"--set {key}: no such setting. {hint}")
    return settings


def _parse_targets(flags: Mapping[str, Any]) -> list[Any]:
    from .outputs import target_parsing

    map_options = parse_assignments(flags.get("how", []))
    if map_options and "map" not in flags:
        raise InputError("--how describes a --map, but no --map was given.")
    targets = [target_parsing.parse_target(text) for text in flags.get("target", [])]
    for file in flags.get("targets", []):
        targets += target_parsing.read_target_list(file)
    if "mix" in flags:
        targets.append(target_parsing.parse_class_mix(flags["mix"]))
    targets += [Photo(file) for file in flags.get("photo", [])]
    targets += [Map(file, **map_options) for file in flags.get("map", [])]
    if "not" not in flags:
        return targets
    if targets:  # Round-robin assignment would apply only one of them to each image.
        raise InputError(
            "--not cannot be combined with another target in one guide. Add a second guide: "
            "ppap sample EXPERTS --target NAME --guide EXPERTS --not NAME."
        )
    return [Not(*flags["not"])]


def _parse_strength(texts: Sequence[str]) -> Any:
    from .files import parsing
    from .guidance.strength import evaluate_strength

    if len(texts) == 1 and ":" in texts[0]:
        return _import_function("--strength", texts[0])
    strengths = []
    for text in texts:
        # Without brackets, "0,5" could be a list or have a decimal comma.
        is_ambiguous = "," in text and not text.lstrip().startswith("[")
        if is_ambiguous:
            raise InputError(f"--strength: write a number as 0.5 and a list as '[0.5,1]', not {text!r}.")
        strengths += evaluate_strength(parsing.parse_value(text), 0)
    return _unwrap_single(strengths)


def _import_function(flag: str, reference: str) -> Callable[..., Any]:
    from .models.functions import import_callable

    try:
        function = import_callable(reference)
    except ModelError as error:
        raise InputError(f"{flag}: {error}") from error
    if function is None:
        raise InputError(
            f"{flag}: expected my_module:function or file.py:function with an existing module, "
            f"but got {reference!r}."
        )
    return function
