"""`ppap check`: the correctness and cost of guidance on this machine. It does not use the network."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from .. import progress
from ..errors import InputError, PPAPWarning, ResourceError
from ..files import storage
from ..hardware import DTYPES, Hardware, isolate_torch_state
from . import cost, gaussian_mixture_check, pipeline_checks
from .random_weight_pipelines import PIPELINE_SPECS
from .report import CheckReport, CheckResult, describe_machine, redact_error

__all__ = ["CheckReport", "check"]

EXPERT_KINDS = ("readout", "lora")
Check = Callable[[], Iterator[CheckResult]]


def _collect_checks(hardware: Hardware) -> dict[str, Check]:
    is_cpu = hardware.device.type == "cpu"
    checks: dict[str, Check] = {}
    for precision in dict.fromkeys(["fp32", hardware.precision] if is_cpu else DTYPES):
        for kind in EXPERT_KINDS:
            checks[f"Gaussian mixture, {kind}, {precision}"] = partial(
                gaussian_mixture_check.check_guidance, kind, hardware.device, precision
            )
    checks["default job"] = partial(gaussian_mixture_check.check_default_job, hardware.device)
    checks["float32 pipeline"] = partial(pipeline_checks.check_pipeline, hardware, is_compiled=False)
    checks["compiled pipeline"] = partial(pipeline_checks.check_pipeline, hardware, is_compiled=True)
    checks["sampling throughput"] = partial(pipeline_checks.measure_throughput, hardware)
    for spec in () if is_cpu else PIPELINE_SPECS:
        checks[spec.name] = partial(cost.measure_guidance_cost, spec, EXPERT_KINDS, hardware)
    return checks


def _run_check(check_function: Check) -> Iterator[CheckResult]:
    """Convert an exception to a result, so that the remaining checks still run."""
    try:
        yield from check_function()
    except (ResourceError, torch.OutOfMemoryError) as error:
        yield CheckResult("skipped", redact_error(error))
    except Exception as error:
        yield CheckResult("FAILED", redact_error(error))


def check(out: str | Path | None = None, device: str = "auto") -> CheckReport:
    """Run every check that applies to the device.

    Args:
        out: A text file to write the report to. It must not exist yet.
        device: The device to check, such as "cuda:1".

    Returns:
        The report. Its `passed` property is the overall result.
    """
    path = None if out is None else Path(out).expanduser()
    if path and (os.path.lexists(path) or not path.parent.is_dir()):
        raise InputError(f"out: cannot write to {path}. Name a new file in an existing directory.")
    hardware = Hardware.select_device(device)
    checks = _collect_checks(hardware)
    results: list[tuple[str, CheckResult]] = []
    with (
        progress.create_progress_bar(len(checks), "checking", "check") as progress_bar,
        TemporaryDirectory() as cache_directory,
        patch.dict(os.environ, PPAP_CACHE=cache_directory, PPAP_QUIET="1"),
        # Experts on random weights learn nothing, and training warns about that.
        warnings.catch_warnings(action="ignore", category=PPAPWarning),
    ):
        for name, check_function in checks.items():
            with isolate_torch_state():
                results += [(name, result) for result in _run_check(check_function)]
            gc.collect()  # release this pipeline's memory before the next one is built
            progress_bar.update()
    if hardware.device.type == "cpu":
        results.append(("SD 1.5, SDXL, Flux", CheckResult("skipped", "These require an accelerator.")))
    report = CheckReport(describe_machine(hardware), results)
    if path:
        storage.write_atomically(path, f"{report}\n".encode())
    return report
