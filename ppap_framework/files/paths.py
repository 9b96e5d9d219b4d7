"""Rewriting of paths, so that files meant for sharing do not reveal the user's directories."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_PATH_START = r"(?:^|(?<=[:,]))"
"""A path starts a string, or follows a separator in a model reference such as `glide:FILE,FILE`."""


def collapse_home(text: str) -> str:
    """Replace the home directory with `~` at the start of each path in `text`."""
    home_pattern = "|".join(re.escape(str(home)) for home in {Path.home(), Path.home().resolve()})
    return re.sub(rf"{_PATH_START}(?:{home_pattern})[\\/]", "~/", text)


def expand_home(text: str) -> str:
    """Replace `~` with the home directory at the start of each path in `text`."""
    return re.sub(f"{_PATH_START}~/", lambda _: f"{Path.home().resolve()}/", text)


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its last component, with as few parents as distinguish it from the other paths."""
    components = {path: Path(path).parts for path in paths}
    short_paths: dict[str, str] = {}
    depth = 0
    while components:
        depth += 1
        suffix_counts = Counter(parts[-depth:] for parts in components.values())
        for path, parts in list(components.items()):
            if suffix_counts[parts[-depth:]] == 1 or depth >= len(parts) - 1:
                short_paths[path] = "/".join(parts[-depth:])
                del components[path]
    return short_paths


def escape_surrogates(text: str) -> str:
    """Escape the code points by which Python represents a file name that is not valid UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of a JSON-like value with `transform` applied to each string or path, except keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, transform) for item in value]
    return transform(str(value)) if isinstance(value, str | Path) else value


def find_existing_paths(text: str) -> list[Path]:
    """Return the existing files and directories that `text` names, as a path or as a model reference."""
    paths = set()
    for candidate in filter(None, {text, *re.split(r"[:,]", text), text.partition(":")[2]}):
        with suppress(OSError, RuntimeError, ValueError):
            paths.add(Path(candidate).expanduser().resolve(strict=True))
    return sorted(paths)
