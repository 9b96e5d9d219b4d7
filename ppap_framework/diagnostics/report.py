"""The report of `ppap check`. It contains no user name or path."""

import getpass
import platform
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

import torch

from ..errors import format_exception
from ..hardware import Hardware

LIBRARIES = ("ppap-framework", "torch", "diffusers", "peft", "accelerate")


@dataclass(frozen=True)
class CheckResult:
    outcome: Literal["ok", "slow", "skipped", "FAILED"]
    """`slow` means that the check ran without error but missed its speed target."""
    detail: str


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The results of `ppap.check`. It prints as a table."""

    machine: dict[str, str]
    """The device, the operating system and the library versions."""
    findings: list[tuple[str, CheckResult]]
    """Each result with the name of its check."""

    @property
    def passed(self) -> bool:
        """Whether at least one check ran and none failed. A slow check is not a failure."""
        outcomes = {result.outcome for _, result in self.findings} - {"skipped"}
        return bool(outcomes) and "FAILED" not in outcomes

    def __repr__(self) -> str:
        width = max(len(name) for name, _ in self.findings)
        header = [f"{name}: {value}" for name, value in self.machine.items()]
        rows = [f"{result.outcome:8}{name:{width}}  {result.detail}" for name, result in self.findings]
        counts = Counter(result.outcome for _, result in self.findings)
        verdict = "Passed" if self.passed else "FAILED" if counts["FAILED"] else "NOT VERIFIED, no check ran"
        summary = f"{verdict}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}."
        return "\n".join([*header, "", *rows, "", summary])


def describe_machine(hardware: Hardware) -> dict[str, str]:
    """Return the device, the operating system and the library versions."""
    device = hardware.device.type
    if device == "cuda":
        properties = torch.cuda.get_device_properties(hardware.device)
        device = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return {
        "device": f"{device}, {hardware.precision}",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "libraries": ", ".join(f"{name} {version(name)}" for name in LIBRARIES),
    }


def redact_error(error: Exception) -> str:
    """Format `error` without the user name, and truncate it at the first path, which may contain spaces."""
    text = re.sub(r"\S*[/\\].*", "[redacted from the first path]", format_exception(error))
    with suppress(KeyError, OSError):  # the account may have no name
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "[user]", text)
    return text
