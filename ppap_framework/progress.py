"""Log messages, warnings and progress bars.

Progress messages go to the `ppap_framework` logger at level INFO. They are printed on standard error until
the application configures a handler of its own. Only the process of rank 0 prints, and `PPAP_QUIET=1`
disables printing and progress bars.
"""

import logging
import os
import sys
import warnings

from tqdm.auto import tqdm

from .errors import PPAPWarning

logger = logging.getLogger("ppap_framework")


class _DefaultHandler(logging.Handler):
    """Prints records without breaking a progress bar, unless another handler receives them."""

    def emit(self, record: logging.LogRecord) -> None:
        has_other_handler = len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers)
        if not has_other_handler and not _is_quiet():
            tqdm.write(self.format(record), file=sys.stderr)


logger.addHandler(_DefaultHandler())
logger.setLevel(logger.level or logging.INFO)


def _is_quiet() -> bool:
    return os.environ.get("PPAP_QUIET", "0") != "0" or os.environ.get("RANK", "0") != "0"


def log_message(message: str) -> None:
    """Log a progress message at level INFO."""
    logger.info(message, stacklevel=2)


def emit_warning(message: str) -> None:
    """Issue a `PPAPWarning`: the run continues, but its result may not be the expected one."""
    warnings.warn(message, PPAPWarning, stacklevel=2)


def create_progress_bar(total: int, label: str, unit: str) -> tqdm:
    """Return a progress bar, which refreshes every 10 seconds if standard error is not a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=label, unit=unit, disable=_is_quiet(), mininterval=interval)


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_table(rows: list[list[str]]) -> str:
    """Format rows of equal length as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
