"""The JSON encoding of targets, for run.json, metadata.jsonl and the command line."""

import json
import math
import os
from collections.abc import Callable, Mapping, Set
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ..contracts.targets import Map, Not, Photo
from ..errors import InputError
from ..files import fingerprint

WRAPPER_KEYS = ({"map"}, {"map", "how"}, {"photo"}, {"not"}, {"set"}, {"table"}, {"in_memory"})
"""The keys of the JSON objects that may encode something other than a dict."""


def is_directory(value: Any) -> bool:
    """Return whether `value` is the path of an existing directory."""
    try:
        return isinstance(value, str | os.PathLike) and value != "" and Path(value).expanduser().is_dir()
    except (OSError, RuntimeError):  # The name is too long, or starts with an unknown ~user.
        return False


def map_values(mapping: Mapping[Any, Any], transform: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply `transform` to each value, and convert the keys to strings. A tuple key is an RGB color."""
    return {
        f"rgb{key}" if isinstance(key, tuple) else str(key): transform(value)
        for key, value in mapping.items()
    }


def encode_options(value: Any) -> Any:
    """Encode the keyword arguments of a `Map` as JSON."""
    return map_values(value, encode_options) if isinstance(value, Mapping) else encode_target(value)


def encode_target(value: Any) -> Any:
    """Encode a target as JSON. A file becomes its absolute path, and an in-memory object its type name."""
    if isinstance(value, list | tuple):
        return [encode_target(item) for item in value]
    if isinstance(value, Mapping):
        encoded = map_values(value, encode_target)
        return {"table": encoded} if _is_wrapper(encoded) else encoded
    if isinstance(value, Set):
        return {"set": encode_target(sorted(value, key=str))}
    if isinstance(value, Map):
        return {"map": encode_target(value.source), "how": encode_options(value.how)}
    if isinstance(value, Photo):
        return {"photo": encode_target(value.source)}
    if isinstance(value, Not):
        names = encode_target(value.names)
        are_indices = all(isinstance(name, int | float) for name in names)
        return {"not": list(dict.fromkeys(names)) if are_indices else names}  # See `_is_wrapper`.
    if isinstance(value, os.PathLike) or fingerprint.is_file(value):
        return str(Path(value).expanduser().resolve())
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)  # JSON has no NaN or infinity.
    return {"in_memory": type(value).__name__}


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def _is_wrapper(encoded: dict[str, Any]) -> bool:
    """Distinguish a wrapper from a dict of weights or boxes whose class has a wrapper's name."""
    if set(encoded) not in WRAPPER_KEYS:
        return False
    if "map" in encoded:
        return isinstance(encoded.get("how"), dict) or not _is_numeric(encoded["map"])
    ((key, value),) = encoded.items()
    if key == "table":
        return isinstance(value, dict) and set(value) in WRAPPER_KEYS
    if key not in ("not", "set") or not _is_numeric(value):
        return not _is_numeric(value)
    # Numbers are class indices if they are distinct integers. A box repeats a value or has a fraction.
    numbers = value if isinstance(value, list) else [value]
    are_integers = all(not isinstance(number, list) and number % 1 == 0 for number in numbers)
    return are_integers and len(set(numbers)) == len(numbers) and (key == "not" or isinstance(value, list))


def decode_target(value: Any) -> Any:
    """Invert `encode_target`. Raise `InputError` for an in-memory object or a malformed wrapper."""
    if isinstance(value, list):
        return [decode_target(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, dict):
        return value
    if not _is_wrapper(value):
        return map_values(value, decode_target)
    if "map" in value and isinstance(value.get("how", {}), dict):
        return Map(decode_target(value["map"]), **value.get("how", {}))
    if "photo" in value:
        return Photo(decode_target(value["photo"]))
    if "not" in value:
        return Not(decode_target(value["not"]))
    if "table" in value:
        return map_values(value["table"], decode_target)
    if "in_memory" in value:
        raise InputError(
            f"This run used an in-memory {value['in_memory']!s:.60}, which a file cannot store, so it cannot "
            "be repeated. Run the original script again."
        )
    members = decode_target(value.get("set"))
    if isinstance(members, list) and all(isinstance(member, str | int) for member in members):
        return set(members)
    raise InputError(f"Cannot read {json.dumps(value):.60} as a target.")
