"""Exceptions for problems that a user can correct. The CLI prints them without a traceback and exits 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class PPAPError(Exception):
    """The base class of all errors that a user can correct."""


class InputError(PPAPError):
    """An argument, recipe, target or directory is invalid."""


class ModelError(PPAPError):
    """A model cannot be loaded, is not supported, or is incompatible with the experts."""


class PluginError(PPAPError):
    """A plugin is missing, fails to load or violates its contract."""


class FormatError(PPAPError):
    """Saved experts or data are corrupt, or were written by a later release."""


class NumericalError(PPAPError):
    """A loss or gradient is not finite, or a guide has no gradient."""


class ResourceError(PPAPError):
    """Memory or disk space is insufficient."""


class PPAPWarning(UserWarning):
    """The category of every warning that ppap-framework issues."""


def format_suggestions(name: str, known: Iterable[str]) -> str:
    """Suggest valid names for an error message.

    Args:
        name: The name that was not found.
        known: The valid names.

    Returns:
        A sentence that lists all valid names if there are at most 21, otherwise up to 8 similar ones.
    """
    known = list(dict.fromkeys(known))
    if len(known) <= 21:
        return f"Choose from: {', '.join(known)}."
    query = name.casefold()
    options = {option.casefold(): option for option in known}
    matches = [*get_close_matches(query, options, 4), *(key for key in options if query in key)]
    if not matches:
        return f"None of the {len(known)} names is similar."
    similar_names = list(dict.fromkeys(options[key] for key in matches))
    return f"Similar names: {', '.join(similar_names[:8])}."


def format_exception(error: BaseException) -> str:
    """Return an exception's type and the first line of its message, truncated to 240 characters."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:240]}".rstrip(":. ")
