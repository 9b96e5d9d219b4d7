"""Keeps absolute paths out of shared files.

A setting that contains one is saved as a placeholder. The cache of the machine that saved it maps the
placeholder back to the value.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ResourceError
from ..files import cache, paths, storage

PLACEHOLDER = re.compile(r"\(local path ([0-9a-f]{20})\)")
PATH_PATTERN = re.compile(
    r"""(?:^|(?<=[\s:,;='"(\[]))(?:
        (?P<unambiguous>file:/|~[\w.-]*[\\/]|[A-Za-z]:[\\/](?!/)|\\\\\w)
        |(?P<root>/[^/\s,;'"]+)[^\s,;'"]*
    )""",
    re.VERBOSE,
)


def has_absolute_path(text: str) -> bool:
    """Return whether `text` is an absolute path or includes one, as in `onnx:/models/net.onnx`."""
    for match in PATH_PATTERN.finditer(text):
        if match["unambiguous"]:
            return True
        # Class identifiers such as /m/03k3r have the same syntax, but no file extension and no existing root.
        with suppress(OSError):
            if Path(match[0]).suffix or Path(match["root"]).exists():
                return True
    return False


def get_path_file(digest: str) -> Path:
    """Return the cache file that stores the value of the placeholder with this digest."""
    return cache.get_cache_directory() / "local" / digest


def hide_paths(settings: Any) -> Any:
    """Return JSON `settings` with a placeholder for each key or value that has an absolute path."""

    def hide_path(text: str) -> str:
        if not has_absolute_path(text):
            return text
        digest = cache.compute_digest(text)
        with suppress(ResourceError):  # A read-only cache must not prevent saving.
            storage.write_atomically(get_path_file(digest), text.encode("utf-8", "surrogateescape"))
        return f"(local path {digest})"

    return _map_strings(settings, hide_path)


def restore_paths(settings: Any) -> Any:
    """Invert `hide_paths`. A placeholder that this machine's cache does not know is left unchanged."""

    def restore_path(text: str) -> str:
        if match := PLACEHOLDER.fullmatch(text):
            with suppress(OSError):
                return get_path_file(match[1]).read_text("utf-8", "surrogateescape").strip("\n")
        return paths.expand_home(text)  # Formats 1 and 2 have paths that start with ~/.

    return _map_strings(settings, restore_path)


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, convert): _map_strings(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value
