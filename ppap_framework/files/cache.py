"""The cache of generated datasets and trained experts. An entry is named by a digest of its inputs."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ..errors import InputError, ResourceError, format_suggestions
from ..progress import emit_warning, log_message
from . import storage

CACHE_SUBDIRECTORIES = ("sets", "experts", "unguided", "results", "timings")
DIGEST_LENGTH = 20
SAMPLE_STRIDE = 7919
"""A prime, so that the indices `k * SAMPLE_STRIDE % length` cover all axes of a flattened tensor."""


def get_cache_directory() -> Path:
    """Return `PPAP_CACHE` if it is set, otherwise the platform's cache directory."""
    return Path(os.environ.get("PPAP_CACHE") or user_cache_path("ppap-framework")).expanduser()


def compute_digest(*parts: Any) -> str:
    """Return the truncated SHA-256 digest of `parts` as JSON. Values of other types are passed to `str`."""
    serialized = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(serialized.encode()).hexdigest()[:DIGEST_LENGTH]


def sample_values(tensor: Any, count: int = 256) -> list[float]:
    """Return up to `count` elements of `tensor` at fixed indices, with non-finite values replaced by 0."""
    values = tensor.detach().float().flatten().nan_to_num(0, 0, 0)
    if len(values) > count:
        values = values[[index * SAMPLE_STRIDE % len(values) for index in range(count)]]
    return values.tolist()


def is_close(expected: Sequence[float], actual: Sequence[float], rtol: float) -> bool:
    """Return whether two vectors have the same length and a relative L2 distance of at most `rtol`."""
    return len(expected) == len(actual) and math.dist(expected, actual) <= rtol * math.hypot(*expected)


def resolve_cache_key(base_key: str, probe_outputs: Sequence[Any], rtol: float) -> str:
    """Return a cache key that is stable under floating-point error in `probe_outputs`.

    Args:
        base_key: Hash of the model's weights, code and settings.
        probe_outputs: Tensors of any shape that the model computed from fixed inputs. Up to 256 values of
            each are compared.
        rtol: Maximum relative L2 distance from stored outputs that counts as a match.

    Returns:
        The key of the first stored match. Without a match, a new key, under which the values are stored.
    """
    samples = [sample_values(output) for output in probe_outputs]
    directory = get_cache_directory() / "behaviours" / base_key
    for path in sorted(directory.glob("*.json")):
        with suppress(ValueError):
            pairs = zip(json.loads(path.read_bytes()), samples, strict=True)
            if all(is_close(stored, current, rtol) for stored, current in pairs):
                return path.stem
    key = compute_digest(base_key, samples)
    with suppress(ResourceError):
        storage.write_json(directory / f"{key}.json", samples)
    return key


@contextmanager
def acquire_lock(lock_file: Path, resource: Path) -> Iterator[None]:
    """Hold an inter-process lock, which the operating system releases if the process dies.

    Args:
        lock_file: The file to lock.
        resource: The path that the lock protects. It is logged after 30 seconds of waiting.

    Raises:
        ResourceError: `lock_file` cannot be created.
    """
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(FileLock(lock_file, timeout=30))
            except Timeout:
                log_message(f"Waiting for another run that holds the lock on {resource}.")
                stack.enter_context(FileLock(lock_file))
        except OSError as error:
            advice = " Set PPAP_CACHE." if lock_file.is_relative_to(get_cache_directory()) else ""
            raise ResourceError(f"Cannot write to {lock_file.parent}: {error.strerror}.{advice}") from error
        yield


def _get_lock_file(path: Path, suffix: str) -> Path:
    return get_cache_directory() / "locks" / f"{compute_digest(path.resolve())}.{suffix}"


def lock_path(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that holds the exclusive lock for creating `path`."""
    return acquire_lock(_get_lock_file(path, "making"), path)


@contextmanager
def protect_entry(directory: Path) -> Iterator[None]:
    """Prevent `clear_entries` from deleting the entry in `directory`. A read-only cache needs no lock."""
    reader_lock = _get_lock_file(directory, f"user-{uuid.uuid4().hex}")
    with ExitStack() as stack:
        with suppress(ResourceError), acquire_lock(_get_lock_file(directory, "gate"), directory):
            stack.callback(reader_lock.unlink, missing_ok=True)
            stack.enter_context(acquire_lock(reader_lock, directory))
        yield


def _is_locked(lock_file: Path) -> bool:
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True


@dataclass(frozen=True)
class CacheEntry:
    """One directory below one of `CACHE_SUBDIRECTORIES`."""

    directory: Path

    @property
    def name(self) -> str:
        """The path relative to the cache directory."""
        return f"{self.directory.parent.name}/{self.directory.name}"

    @property
    def size(self) -> int:
        """The total size of the entry's files in bytes."""
        byte_count = 0
        for path in self.directory.rglob("*"):
            with suppress(FileNotFoundError):  # A running job may rename its temporary files.
                byte_count += path.stat().st_size if path.is_file() else 0
        return byte_count

    @property
    def about(self) -> str:
        """The description that the job stored with the entry, or an empty string."""
        path = self.directory / "about.txt"
        return path.read_text("utf-8").strip() if path.exists() else ""

    def delete(self) -> bool:
        """Delete the entry unless a running job protects it, and return whether it was deleted."""
        with acquire_lock(_get_lock_file(self.directory, "gate"), self.directory):
            pattern = _get_lock_file(self.directory, "user-*")
            if not self.directory.exists() or any(map(_is_locked, pattern.parent.glob(pattern.name))):
                return False
            # Rename first, so that an interrupted deletion leaves no partial entry under a valid key.
            shutil.rmtree(self.directory.rename(self.directory.with_name(compute_digest(uuid.uuid4()))))
            return True


def list_entries() -> list[CacheEntry]:
    """Return all cache entries, ordered by subdirectory and name."""
    return [
        CacheEntry(directory)
        for subdirectory in CACHE_SUBDIRECTORIES
        for directory in sorted(get_cache_directory().glob(f"{subdirectory}/{'[0-9a-f]' * DIGEST_LENGTH}"))
    ]


def select_entries(names: Sequence[str]) -> list[CacheEntry]:
    """Look up cache entries by name.

    Args:
        names: Entry names or members of `CACHE_SUBDIRECTORIES`. An empty sequence selects every entry.

    Returns:
        The matching entries.

    Raises:
        InputError: A name is unknown.
    """
    entries = list_entries()
    known_names = [*CACHE_SUBDIRECTORIES, *(entry.name for entry in entries)]
    for name in names:
        if name not in known_names:
            raise InputError(f"The cache has no entry {name!r}. {format_suggestions(name, known_names)}")
    return [entry for entry in entries if not names or {entry.name, entry.directory.parent.name} & {*names}]


def clear_entries(names: Sequence[str]) -> list[str]:
    """Delete the entries of `select_entries(names)` that no running job uses, and return their names."""
    entries = select_entries(names)
    deleted = [entry.name for entry in entries if entry.delete()]
    if len(deleted) < len(entries):
        emit_warning(f"Kept {len(entries) - len(deleted)} cache entries that running jobs use.")
    return deleted


def hash_source_files(directories: Iterable[Path]) -> str:
    """Return a digest of the relative paths and contents of the source and preset files in `directories`."""
    return compute_digest(
        [
            (path.relative_to(directory).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest())
            for directory in directories
            for path in sorted(directory.rglob("[!.]*"))
            if path.suffix in (".py", ".toml", ".txt")
        ]
    )


# Computed on import, so that it describes the running code even if the files are edited later.
_SOURCE_DIGEST = hash_source_files(Path(str(files(name))) for name in ("ppap_framework", "ppap_plugins"))


@cache
def get_code_versions() -> dict[str, str]:
    """Return the package versions that determine cached results, and a digest of ppap's own source.

    The digest identifies the code of an editable install, whose version number does not change.
    """
    return {name: version(name) for name in ("ppap-framework", "diffusers")} | {"source": _SOURCE_DIGEST}
