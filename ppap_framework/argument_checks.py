"""Checks of paths and targets that run before the prior does, so that a mistake is reported at once."""

import os
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from .contracts.targets import Map, Not, Photo
from .contracts.task import GuidanceTask
from .errors import InputError
from .files import fingerprint
from .files.output_directory import OutputDirectory

FILE_NAME = re.compile(r"\S+\.(png|jpe?g|webp|bmp|gif|tiff?|avif|npy|json|txt)", re.IGNORECASE)
"""A string target of this form is a file name, and not a class or a prompt."""
MAX_CHECKED_TARGETS = 1000


def check_output_directory(out: str | Path | None, record_name: str, overwrite: bool | None) -> None:
    """Raise `InputError` if no job could write to `out`.

    Whether the files of an earlier job can be resumed depends on the models, so that is checked later.

    Args:
        out: The output directory, or None.
        record_name: The JSON file that describes the job, such as "run.json".
        overwrite: Whether other files are allowed in `out`. None if the command has no such option.
    """
    if out is None:
        return
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out: expected the path of a directory, but got {out!r:.60}.")
    OutputDirectory(Path(out).expanduser(), record_name, "", overwrite).check_usable()


def check_target_files(target: Any) -> None:
    """Raise `InputError` if a target, a mask or a list of them names a file that does not exist."""
    if isinstance(target, list | tuple | Not):
        for member in target.names if isinstance(target, Not) else target:
            check_target_files(member)
    elif isinstance(target, Photo | Map):
        require_path(target.source)
    elif not isinstance(target, str) or FILE_NAME.fullmatch(target):
        require_path(target)


def require_path(source: Any) -> None:
    """Raise `InputError` if `source` is a string or a path, and nothing exists there."""
    # Unlike their pathlib equivalents, these functions accept an unknown ~user and a name that is too long.
    if isinstance(source, str | os.PathLike) and not os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111
        raise InputError(f"There is no file or directory {source}.")


def select_class_targets(task: GuidanceTask, target: Any, image_count: int | None) -> list[Any]:
    """Return the targets that consist of class names or indices, and so need no image to be read.

    Args:
        task: It has classes if it has the option `labels`.
        target: One target or a list.
        image_count: Targets beyond this count are never used. None if all are.

    Returns:
        Up to `MAX_CHECKED_TARGETS` targets.
    """
    if not hasattr(task.options, "labels"):
        return []
    targets = target[:image_count] if isinstance(target, list | tuple) else [target]
    return list(filter(_is_class_target, targets[:MAX_CHECKED_TARGETS]))


def _is_class_target(target: Any) -> bool:
    if isinstance(target, Mapping):
        return not any(isinstance(value, str | os.PathLike) for value in target.values())
    return isinstance(target, str | int | Set | Not) and not fingerprint.is_file(target)
