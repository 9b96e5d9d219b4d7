"""Atomic writes, and JSON and safetensors files."""

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import FormatError, ResourceError, format_exception

if TYPE_CHECKING:
    from torch import Tensor

PARTIAL = ".ppap-partial"
"""The suffix of the temporary files of `write_atomically`."""


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that, after a crash at any point, it is either unchanged or complete.

    Args:
        path: The destination. Missing parent directories are created.
        content: The new content.

    Raises:
        ResourceError: The file cannot be written.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise ResourceError(
            f"Cannot write {path}: {error.strerror}. Finished work is kept; fix the cause and run again."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def encode_json(value: Any) -> bytes:
    """Serialize `value` as indented JSON. Values of other types are passed to `str`."""
    return json.dumps(value, indent=1, default=str).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_atomically(path, encode_json(value))


def serialize_tensors(tensors: Mapping[str, "Tensor"]) -> bytes:
    """Return the content of a safetensors file with CPU copies of `tensors`."""
    from safetensors.torch import save

    return save({name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()})


def load_tensors(path: Path, *prefixes: str) -> dict[str, "Tensor"]:
    """Load tensors from a safetensors file onto the CPU.

    Args:
        path: The safetensors file.
        *prefixes: If given, only tensors whose names start with one of these are loaded.

    Returns:
        The tensors by full name.

    Raises:
        FormatError: The file is missing or invalid.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.offset_keys() if name.startswith(prefixes or "")]
            return {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, OSError) as error:
        raise FormatError(f"{path} is missing, truncated or damaged ({format_exception(error)}).") from error


def select_by_prefix(tensors: Mapping[str, "Tensor"], prefix: str) -> dict[str, "Tensor"]:
    """Return the tensors whose names start with `prefix`, with the prefix removed from the names."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
