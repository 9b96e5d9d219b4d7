"""Time and memory of whole Python processes."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent.absolute()


class ProcessResult(NamedTuple):
    seconds: float
    peak: int
    """The peak resident set size, in the unit of `ru_maxrss`."""
    last_line: str


def run_python(*arguments: Any, directory: Path, **environment: Any) -> ProcessResult:
    """Run Python in `directory`, with the ppap cache in a subdirectory of it."""
    variables = {"PPAP_CACHE": directory / "cache", "PPAP_QUIET": 1, **environment}
    directory.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        lines = process.stdout.read().splitlines() or [""]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), process.args)
    return ProcessResult(time.perf_counter() - start, usage.ru_maxrss, lines[-1])


def prepend_python_path(first: Path) -> str:
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))


def format_set_flags(pairs: list[str]) -> list[str]:
    return [word for pair in pairs for word in ("--set", pair)]
