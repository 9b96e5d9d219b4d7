"""Run a script or `-m MODULE`, and print last the seconds that it spent on imports and in the models' passes.

    python benchmarks/timing.py -m ppap_framework run classifier --target horse

A pass is a call of a torch module or of autograd. On a GPU each one is waited for, which costs a little.
"""

import importlib
import json
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any


class CallTimer:
    """Only the outermost of nested calls counts."""

    def __init__(self) -> None:
        self.seconds, self.is_timing = {"imports": 0.0, "passes": 0.0}, False

    def instrument_function(
        self, owner: Any, name: str, category: str, read_clock: Callable[[], float] = time.perf_counter
    ) -> None:
        function = getattr(owner, name)

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            if self.is_timing:
                return function(*args, **kwargs)
            self.is_timing, start = True, read_clock()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds[category] += read_clock() - start
                self.is_timing = False

        setattr(owner, name, call_timed)


def main() -> None:
    timer, module = CallTimer(), sys.argv[1] == "-m"
    timer.instrument_function(importlib._bootstrap, "_find_and_load", "imports")
    import torch

    def read_synchronized_clock() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    timer.instrument_function(torch.nn.Module, "_call_impl", "passes", read_synchronized_clock)
    for name in ("grad", "backward"):
        timer.instrument_function(torch.autograd, name, "passes", read_synchronized_clock)
    del sys.argv[: 1 + module]
    try:
        (runpy.run_module if module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        print(json.dumps(timer.seconds))


if __name__ == "__main__":
    main()
