"""Steer a frozen diffusion model with any off-the-shelf vision model.

Names resolve on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .contracts.targets import Map, Not, Photo
from .errors import (
    FormatError,
    InputError,
    ModelError,
    NumericalError,
    PluginError,
    PPAPError,
    PPAPWarning,
    ResourceError,
)

if TYPE_CHECKING:
    from .api import generate, load, run, sample, train
    from .contracts.backbone import Backbone, Placement
    from .contracts.expert import Examples, Expert, ExpertSpec, NoisySample
    from .contracts.prior import Prediction, Prior
    from .contracts.relative import RelativeTask
    from .contracts.rule import Push, Rule, SearchAxis
    from .contracts.task import GuidanceTask
    from .contracts.teacher import Teacher
    from .diagnostics import check
    from .evaluation.evaluate import evaluate
    from .evaluation.report import Report
    from .experts.expert_collection import Experts
    from .guidance.guide import Guide
    from .guidance.guided_denoiser import GuidedDenoiser
    from .hookspecs import hookimpl
    from .noise import Level, Schedule
    from .outputs.result import Result
    from .pipelines.pipeline import Pipeline
    from .pipelines.pipeline_guidance import guided
    from .priors.denoiser import Denoiser
    from .registry import register, unregister
    from .reproduction import repeat

__all__ = [
    "Backbone",
    "Denoiser",
    "Examples",
    "Expert",
    "ExpertSpec",
    "Experts",
    "FormatError",
    "GuidanceTask",
    "Guide",
    "GuidedDenoiser",
    "InputError",
    "Level",
    "Map",
    "ModelError",
    "NoisySample",
    "Not",
    "NumericalError",
    "PPAPError",
    "PPAPWarning",
    "Photo",
    "Pipeline",
    "Placement",
    "PluginError",
    "Prediction",
    "Prior",
    "Push",
    "RelativeTask",
    "Report",
    "ResourceError",
    "Result",
    "Rule",
    "Schedule",
    "SearchAxis",
    "Teacher",
    "check",
    "evaluate",
    "generate",
    "guided",
    "hookimpl",
    "load",
    "register",
    "repeat",
    "run",
    "sample",
    "train",
    "unregister",
]

_EXPORTS_BY_MODULE = {
    "api": ("generate", "load", "run", "sample", "train"),
    "diagnostics": ("check",),
    "contracts.backbone": ("Backbone", "Placement"),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.report": ("Report",),
    "experts.expert_collection": ("Experts",),
    "hookspecs": ("hookimpl",),
    "contracts.prior": ("Prediction", "Prior"),
    "contracts.expert": ("Examples", "Expert", "ExpertSpec", "NoisySample"),
    "contracts.relative": ("RelativeTask",),
    "contracts.rule": ("Push", "Rule", "SearchAxis"),
    "noise": ("Level", "Schedule"),
    "priors.denoiser": ("Denoiser",),
    "pipelines.pipeline": ("Pipeline",),
    "reproduction": ("repeat",),
    "registry": ("register", "unregister"),
    "guidance.guide": ("Guide",),
    "guidance.guided_denoiser": ("GuidedDenoiser",),
    "pipelines.pipeline_guidance": ("guided",),
    "outputs.result": ("Result",),
    "contracts.task": ("GuidanceTask",),
    "contracts.teacher": ("Teacher",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
