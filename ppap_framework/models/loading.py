"""Loading plugins and models from what users pass, and checking them against their contracts."""

import inspect
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import registry
from ..config import Guidance, Recipe
from ..contracts.backbone import Backbone, ModuleBackbone
from ..contracts.expert import Expert
from ..contracts.prior import BasePrior, create_contract_error
from ..contracts.rule import Rule
from ..contracts.task import GuidanceTask
from ..contracts.teacher import Teacher
from ..errors import InputError, ModelError, PluginError, format_exception, format_suggestions
from ..files.images import Size
from ..hardware import DTYPES, Hardware
from ..noise import Schedule
from . import functions

CONTRACTS: dict[str, type] = {"tasks": GuidanceTask, "experts": Expert, "rules": Rule}
HALF_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def find_contract_violation(group: str, candidate: Any) -> str | None:
    """Describe how a task, expert or rule class breaks its contract, or return None if it does not."""
    contract = CONTRACTS[group]
    if not (inspect.isclass(candidate) and issubclass(candidate, contract)):
        return f"is not a subclass of {contract.__name__}"
    missing = sorted(getattr(candidate, "__abstractmethods__", ()))
    if missing or getattr(candidate, "forward", None) is Expert.forward:
        return f"does not define {', '.join(missing) or 'forward'}"
    return None if isinstance(getattr(candidate, "name", None), str) else "has no `name`"


def resolve_plugin_class(group: str, plugin: Any) -> Any:
    """Return the validated class for a plugin's name or class."""
    plugin_class = registry.get_plugin_class(group, plugin) if isinstance(plugin, str) else plugin
    if violation := find_contract_violation(group, plugin_class):
        name = getattr(plugin_class, "name", str(plugin))
        raise PluginError(f"{registry.describe_plugin(group, name)} {violation}.")
    return plugin_class


def load_task(task: Any, options: Mapping[str, Any]) -> GuidanceTask:
    """Return a new task from a name, a class or an instance. An instance's own options take precedence."""
    if isinstance(task, str | type):
        return resolve_plugin_class("tasks", task)(**options)
    resolve_plugin_class("tasks", type(task))
    task = deepcopy(task)
    own_options = task.options.model_dump(exclude_unset=True) if task.options is not None else {}
    GuidanceTask.__init__(task, **{**options, **own_options})
    return task


def get_expert_class(name: str) -> type[Expert]:
    return resolve_plugin_class("experts", name)


def create_rule(settings: Guidance) -> Rule:
    return resolve_plugin_class("rules", settings.rule)(settings)


def _check_model(model: Any, contract: type, reference: Any) -> Any:
    if not isinstance(model, contract):
        name = contract.__name__.removeprefix("Base")
        raise PluginError(
            f"The plugin for {reference!r:.80} returned a {type(model).__name__}, not a {name}."
        )
    if isinstance(reference, str):
        model.reference = model.reference or reference  # type: ignore[attr-defined]
    return model


def _load_backbone_reference(reference: str, imports: bool) -> Backbone:
    """Load a plugin's model, or else the callable that `my_module:function` names."""
    if reference.endswith(".py") and Path(reference).expanduser().is_file():
        raise ModelError(f"Name the function too, as in {reference}:my_function.")
    if not functions.NAMED.fullmatch(reference) or registry.find_plugin(
        "backbones", reference.partition(":")[0]
    ):
        return _check_model(registry.load_model("backbones", reference), Backbone, reference)
    if (model := registry.manager.hook.ppap_backbone(reference=reference)) is not None:
        return _check_model(model, Backbone, reference)
    if imports and (function := functions.import_callable(reference)) is not None:
        return _copy_backbone(function)
    try:
        return _check_model(registry.load_model("backbones", reference), Backbone, reference)
    except ModelError as error:
        module = reference.rpartition(":")[0]
        reason = (
            f"Nor is there a Python module {module}" if imports else "Code is imported only for backbone="
        )
        raise ModelError(f"{error}. {reason}.") from None


def _copy_backbone(backbone: Any) -> Backbone:
    if not callable(backbone) or isinstance(backbone, type):
        raise InputError(
            f"backbone: expected a reference such as timm:NAME, a module or a function, not {backbone!r:.60}."
        )
    if not isinstance(backbone, nn.Module):
        return functions.FunctionBackbone(backbone)
    try:
        model = deepcopy(backbone) if isinstance(backbone, Backbone) else ModuleBackbone(deepcopy(backbone))
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"The backbone cannot be copied with deepcopy ({format_exception(error)})."
        ) from error
    model.reference = None  # its weights may have changed since it was loaded
    return model


def load_backbone(backbone: Any, size: int | None, hardware: Hardware, imports: bool = False) -> Backbone:
    """Return a frozen float32 copy of a backbone, so that the caller's model is never changed.

    Args:
        backbone: A reference, a module or a function.
        size: The input size, if not the backbone's own.
        hardware: The device to move it to.
        imports: Whether a reference may name Python code. True only for arguments, never for file contents.
    """
    model = (
        _load_backbone_reference(backbone, imports) if isinstance(backbone, str) else _copy_backbone(backbone)
    )
    if size and model.resizable:
        model.size = size
    return model.float().eval().requires_grad_(False).to(hardware.device)


def create_teacher(
    task: GuidanceTask, backbone: Backbone, size: Size, recipe: Recipe, hardware: Hardware
) -> Teacher:
    backbone.own_processing = recipe.preprocessing == "own"
    return Teacher(task, backbone, size, recipe.data.map_size, hardware, recipe.output)


def load_prior(prior: Any, hardware: Hardware | None = None) -> BasePrior:
    """Return a prior for a reference or a loaded object. A reference is loaded in `hardware`'s precision."""
    if prior is None:
        raise InputError("No prior is named. Pass prior= (--prior), or a preset that has one.")
    if not isinstance(prior, BasePrior):
        reference = str(prior) if isinstance(prior, Path) else prior
        dtype = DTYPES[hardware.precision] if hardware else torch.float32
        prior = _check_model(registry.load_model("priors", reference, dtype=dtype), BasePrior, reference)
        prior.movable = prior.movable or isinstance(reference, str)
    for name, expected_type in (("denoiser", nn.Module), ("schedule", Schedule)):
        if not isinstance(getattr(prior, name, None), expected_type):
            raise create_contract_error(prior, f"must set `{name}` to a {expected_type.__name__}")
    return prior


def check_prompts(prior: BasePrior, prompts: Iterable[str]) -> None:
    """Raise `InputError` for a non-empty prompt that the prior does not accept."""
    for prompt in filter(None, dict.fromkeys(prompts)):
        if not prior.conditional:
            raise InputError(f"prompt={prompt!r:.60} was given, but this prior takes no prompts.")
        if prior.classes and prompt not in prior.classes:
            raise InputError(
                f"This prior's prompts are its classes, and {prompt!r} is not one. "
                f"{format_suggestions(prompt, prior.classes)}"
            )


def _is_quantized(parameter: Tensor) -> bool:
    return parameter.element_size() == 1 or type(parameter) not in (Tensor, nn.Parameter)


def prepare_prior(prior: BasePrior, device: str, precision: str, size: Size | None = None) -> Hardware:
    """Move a prior that we loaded to the device, run it once, and return the hardware to use with it.

    A prior that the caller loaded stays on its device, and its dtype resolves `precision="auto"`.
    """
    hardware = Hardware.select_device(device, precision)
    for network in prior.networks() if prior.movable else ():
        network.eval().requires_grad_(False).to(hardware.device)
        if hardware.device.type != "mps" and all(weight.ndim <= 4 for weight in network.parameters()):
            network.to(memory_format=torch.channels_last)
    weight = next(prior.denoiser.parameters(), None)
    if weight is not None and not prior.movable:
        if device != "auto" and hardware.device.type != prior.device.type:
            raise InputError(f"The prior that you passed is on {prior.device}. Move it to {device} first.")
        hardware = Hardware.select_device(str(prior.device), precision)
    dtype: Any = getattr(prior.denoiser, "dtype", None if weight is None else weight.dtype)
    if dtype in HALF_PRECISIONS and precision == "auto":
        hardware = replace(hardware, precision=HALF_PRECISIONS[dtype])
    if (
        dtype in HALF_PRECISIONS
        and precision == "fp32"
        and any(map(_is_quantized, prior.denoiser.parameters()))
    ):
        raise InputError(
            'This denoiser has quantized weights and computes in half precision. Use precision="auto".'
        )
    prior.check_behavior(hardware, size)
    return hardware
