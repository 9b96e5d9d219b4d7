"""Recursive search for image files, with a warning that lists what was skipped."""

import re
from collections import defaultdict, deque
from pathlib import Path

from PIL import Image

from ..errors import InputError
from ..progress import emit_warning
from .raster import list_formats


def files_under(directory: Path) -> list[Path]:
    """List the image files in a directory tree, following symbolic links.

    Args:
        directory: The root of the tree.

    Returns:
        The sorted paths. A `PPAPWarning` counts the skipped entries by reason.

    Raises:
        InputError: `directory` is missing or unreadable, or contains no images.
    """
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}.")
    try:
        image_files, skipped = _scan_tree(directory)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    counts = "; ".join(
        f"{len(paths)} {reason} ({paths[0].relative_to(directory)}{', ...' if paths[1:] else ''})"
        for reason, paths in skipped.items()
    )
    if not image_files:
        raise InputError(f"{directory} holds no images." + (f" Skipped: {counts}." if skipped else ""))
    if skipped:
        emit_warning(f"Found {len(image_files)} images in {directory}. Skipped: {counts}.")
    return sorted(image_files)


def _scan_tree(root: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return the image files, and the skipped entries grouped by reason."""
    formats = list_formats()
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in formats}
    image_files: list[Path] = []
    skipped: dict[str, list[Path]] = defaultdict(list)
    queue, visited = deque([root]), set(root.resolve().parents)
    while queue:
        directory = queue.popleft()
        if directory.resolve() in visited:
            skipped["cyclic or duplicate links"].append(directory)
            continue
        visited.add(directory.resolve())
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):
                skipped["hidden"].append(path)
            elif not path.exists():
                skipped["broken links"].append(path)
            elif _is_run_visualization(path):
                skipped["grids or maps of a run"].append(path)
            elif path.is_dir() and path.is_symlink():
                # Links go last, so that a directory is listed under its own name, which may be a label.
                queue.append(path)
            elif path.is_dir():
                queue.appendleft(path)
            elif path.is_file() and (path.suffix.lower() in suffixes or _has_image_signature(path)):
                image_files.append(path)
            else:
                skipped[f"of type {path.suffix.lower()}" if path.suffix else "without a suffix"].append(path)
    return image_files, skipped


def _is_run_visualization(path: Path) -> bool:
    if re.fullmatch(r"maps(_\d+)?", path.name):
        return (path.parent.resolve().parent / "run.json").is_file()
    return path.name == "grid.png" and path.with_name("run.json").is_file()


def _has_image_signature(path: Path) -> bool:
    """Identify an image by its magic bytes, since downloaded files often have a missing or wrong suffix."""
    formats_with_signature = [name for name in list_formats() if Image.OPEN[name][1]]
    try:
        Image.open(path, formats=formats_with_signature).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
