"""Parsing of the targets that a user types on the command line or lists in a file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import fingerprint, parsing, paths
from .target_encoding import decode_target, is_directory

SPREADSHEET_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".ods"}
MIX_ENTRY = r"\s*([^=:]+?)\s*[=:]\s*(\d+\.?\d*|\.\d+)\s*(?:[,;]|$)"
"""`NAME=WEIGHT` and its separator. A name may contain commas, as ImageNet's do."""
DECIMAL_COMMA = r"\d,\d+,"


def parse_target(text: str) -> Any:
    """Parse the value of `--target`: an object if it starts with a brace, and otherwise `text` itself."""
    return decode_target(parsing.parse_value(text)) if text.lstrip().startswith("{") else text


def parse_class_mix(texts: Sequence[str]) -> dict[str, float]:
    """Parse the values of `--mix`, such as `cat=0.7,dog=0.3`, into one weight for each class name."""
    text = ",".join(texts)
    entries = re.findall(MIX_ENTRY, text)
    weights = {name: float(weight) for name, weight in entries}
    is_well_formed = re.fullmatch(f"(?:{MIX_ENTRY})+", text) and not re.search(DECIMAL_COMMA, text)
    if not is_well_formed or len(weights) < len(entries):
        raise InputError(f"--mix takes each class once with its weight, as in cat=0.7,dog=0.3, not {text!r}.")
    return weights


def read_target_list(file: str) -> list[Any]:
    """Read a targets file.

    Args:
        file: A JSON list, a JSON Lines file, or text with one target per line.

    Returns:
        The targets. A path that exists relative to the file's directory is resolved against it.
    """
    path = Path(file).expanduser()
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError(
            f"{path} is a table. Save the column of targets, without its header, as a .txt file."
        )
    values = _read_values(path)
    if not values:
        raise InputError(f"{path} contains no targets.")
    for number, value in enumerate(values, 1):
        if not isinstance(value, str | int | float | dict):
            raise InputError(f"Target {number} of {path} is {value!r:.40}, not a string, number or object.")

    def resolve_path(text: str) -> str:
        candidate = path.parent / text
        exists = fingerprint.is_file(candidate) or ("/" in text and is_directory(candidate))
        return str(candidate) if exists else text

    return decode_target(paths.map_strings(values, resolve_path))


def _read_values(path: Path) -> list[Any]:
    suffix, content = path.suffix.lower(), parsing.read_text(path).strip()
    if suffix == ".json" or (suffix == ".jsonl" and content.startswith("[")):
        document = parsing.read_json(path)
        return document if isinstance(document, list) else [document]
    lines = parsing.read_lines(path) if content else []
    if suffix == ".jsonl":
        return [parsing.parse_value(line) for line in lines if not line.startswith("//")]
    return [parsing.parse_value(line) if line.startswith("{") else line for line in lines]
