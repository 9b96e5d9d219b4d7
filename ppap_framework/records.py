"""Reading the versioned JSON records of experts, datasets and runs."""

from pathlib import Path

from .config import M, validate_settings
from .errors import FormatError, InputError, format_exception
from .files import parsing

MAX_RECORD_BYTES = {"experts.json": 16 << 20}
"""Size limits by file name. A run record has none, because it grows with its targets and prompts."""


def read_record(path: Path, model: type[M], known_format: int) -> M:
    """Read and validate a versioned JSON record.

    Args:
        path: The JSON file.
        model: The record's pydantic model, which migrates earlier formats.
        known_format: The latest format that `model` supports.

    Returns:
        The validated record.

    Raises:
        FormatError: The file is unreadable or invalid, or has a later format.
    """
    try:
        values = parsing.read_json(path, MAX_RECORD_BYTES.get(path.name))
        file_format = values["format"] = int(values["format"])
        if file_format > known_format:
            raise FormatError(
                f"{path} has format {file_format}, and this release reads up to {known_format}. "
                "Upgrade ppap-framework."
            )
        return validate_settings(model, values)
    except (InputError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is truncated or damaged ({format_exception(error)}).") from error
