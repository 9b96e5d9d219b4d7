"""Parsing of user-written text: command-line values, prompt lists, TOML and JSON."""

import ast
import re
import tomllib
import unicodedata
from contextlib import suppress
from json import JSONDecodeError, detect_encoding, loads
from pathlib import Path
from typing import Any

from ..errors import InputError

MAX_BYTES = 64 << 20
_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}

_QUOTED_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOML_MULTILINE_STRING = r'"""(?:[^\\]|\\[\s\S])*?"{3,5}' + r"|'{3}[\s\S]*?'{3,5}"
_TOML_STRING_OR_COMMENT = rf"{_TOML_MULTILINE_STRING}|{_QUOTED_STRING}|'[^'\n]*'|#.*"
_JSON_COMMENT = r"//.*|/\*[\s\S]*?\*/"
_NONSTANDARD_WHITESPACE = r"[^\S \t\n]|[\u200b\ufeff]"


def parse_value(text: str) -> Any:
    """Parse the VALUE of a KEY=VALUE argument.

    Args:
        text: The argument's text after the equals sign.

    Returns:
        The value as JSON, TOML or a Python literal, tried in that order; otherwise `text` itself.

    Raises:
        InputError: `text` starts with a brace but is not a valid table.
    """
    stripped = text.strip()
    if stripped.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[stripped.lower()]
    for parse in (loads, _parse_toml_value, _parse_python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            parsed = parse(stripped)
            if isinstance(parsed, str | int | float | list | tuple | dict):  # A TOML date stays a string.
                return parsed
    if stripped.startswith("{"):
        raise InputError(
            f"Cannot read {text!r} as a table. Write it as in Python, JSON or TOML, and put single quotes "
            """around it for the shell: 'classes={255: "horse"}'."""
        )
    return text


def _parse_toml_value(text: str) -> Any:
    return tomllib.loads(f"value = {text}")["value"]


class _NameToConstant(ast.NodeTransformer):
    """Converts unquoted names to strings, as shells strip quotes, and JSON keywords to their values."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_KEYWORD_VALUES.get(node.id.lower(), node.id))


def _parse_python_literal(text: str) -> Any:
    tree = ast.parse(text, mode="eval")
    return ast.literal_eval(_NameToConstant().visit(tree) if text.startswith(("{", "[", "(")) else tree)


def read_text(path: Path, limit: int | None = MAX_BYTES) -> str:
    """Read a UTF-8 or UTF-16 text file.

    Args:
        path: The file.
        limit: The maximum file size in bytes, or None for no limit.

    Returns:
        The text, with line endings normalized to line feeds.

    Raises:
        InputError: The file is unreadable, too large or in another encoding.
    """
    try:
        with path.open("rb") as file:
            content = file.read(-1 if limit is None else limit + 1)
        if limit is not None and len(content) > limit:
            raise InputError(f"{path} is larger than the limit of {limit / 2**20:g} MB.")
        return re.sub(r"\r\n?", "\n", content.decode(detect_encoding(content)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a file, without ANSI colors, code fences or redundant whitespace."""
    text = re.sub(r"\x1b\[[\d;]*m|[\u200b\ufeff]", "", _strip_code_fence(read_text(path)))
    prompts = []
    for line_number, line in enumerate(unicodedata.normalize("NFC", text).splitlines(), 1):
        prompt = " ".join(line.replace("\0", " ").split())
        if re.search(r"[\x00-\x1f]", prompt):
            raise InputError(f"{path} is not plain text: line {line_number} has control characters.")
        if prompt:
            prompts.append(prompt)
    if not prompts:
        raise InputError(f"{path} contains no prompts. Write one per line, as plain text.")
    return prompts


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, ignoring a Markdown code fence and nonstandard whitespace outside strings."""
    source = _strip_code_fence(read_text(path))
    source = _replace_with_spaces(source, _NONSTANDARD_WHITESPACE, outside=_TOML_STRING_OR_COMMENT)
    try:
        return tomllib.loads(source)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Put Windows paths in single quotes." if "\\" in source else ""
        if re.search(r"=\s*[\u2018\u201c\u201e]", source):
            hint = " Use straight quotes, not curly ones."
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None


def read_json(path: Path, limit: int | None = MAX_BYTES) -> Any:
    """Read a JSON file of at most `limit` bytes, allowing comments, trailing commas and a code fence."""
    source = read_text(path, limit)
    with suppress(ValueError, RecursionError):  # The substitutions below are slow on a large file.
        return loads(source)
    source = _strip_code_fence(source)
    source = _replace_with_spaces(
        source, f"{_JSON_COMMENT}|{_NONSTANDARD_WHITESPACE}", outside=_QUOTED_STRING
    )
    source = _replace_with_spaces(source, r",(?=\s*[\]}])", outside=_QUOTED_STRING)
    try:
        return loads(source)
    except JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(f"{path} is truncated or is not valid JSON: {cause}.")


def _strip_code_fence(source: str) -> str:
    """Remove a Markdown code fence around `source`, preserving line numbers."""
    match = re.fullmatch(r"(\s*)```[^\n]*(\n.*\n)[ \t]*```\s*", source, re.S)
    return match[1] + match[2] if match else source


def _replace_with_spaces(source: str, pattern: str, outside: str) -> str:
    """Blank the matches of `pattern` that are not within a match of `outside`, preserving positions."""
    return re.sub(f"({outside})|{pattern}", lambda match: match[1] or re.sub(".", " ", match[0]), source)
