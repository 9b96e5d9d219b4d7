"""Reusing a pipeline's probe across jobs, while the state that it depends on is unchanged."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..files import cache, fingerprint
from ..files.images import Size
from .adapter import PipelineAdapter
from .call_arguments import CallArguments
from .probe import ProbeResult

MAX_PROBES_PER_PIPELINE = 8
_SCALAR_TYPES = (bool, int, float, str, torch.dtype, torch.device, type(None))
_PROBES: WeakKeyDictionary[Any, dict[str, tuple[dict[str, Any], ProbeResult]]] = WeakKeyDictionary()


def get_cached_probe(
    prior: PipelineAdapter, arguments: CallArguments, size: Size | None, run_probe: Callable[[], ProbeResult]
) -> ProbeResult:
    """Return the last probe of a pipeline with this structure, or the result of `run_probe`.

    The weights may have changed since, so the result's `sample` and `image` may be out of date.
    """
    key = cache.compute_digest(_describe_structure(prior), fingerprint.hash_content(prior.settings()), size)
    probes = _PROBES.setdefault(prior.pipeline, {})
    if key not in probes:
        result = run_probe()
        variant = {name: getattr(result.arguments, name) for name in ("per_image_names", "use_placeholders")}
        # The arguments refer to the pipeline, and would keep it alive.
        probes[key] = variant, replace(result, arguments=None)  # type: ignore[arg-type]
        if len(probes) > MAX_PROBES_PER_PIPELINE:
            del probes[next(iter(probes))]
    variant, result = probes[key]
    return replace(result, arguments=replace(arguments, **variant))


def _describe_structure(prior: PipelineAdapter) -> list[Any]:
    """Describe what determines the layout, the taps, the VAE scaling and the timesteps."""
    pipeline = prior.pipeline
    public_attributes = {name: value for name, value in vars(pipeline).items() if name[0] != "_"}
    return [
        id(type(prior)),
        str(prior.device),
        [(name, value) for name, value in vars(pipeline.scheduler).items() if type(value) is float],
        [
            (name, _describe_value(value, depth=0), _describe_value(getattr(value, "config", None)))
            for name, value in public_attributes.items()
        ],
        [(name, type(module).__name__) for name, module in prior.denoiser.named_modules()],
        [str(getattr(network, "dtype", None)) for network in prior.networks()],
    ]


def describe_runtime_state(prior: PipelineAdapter) -> str:
    """Return a digest of the attributes, hooks and configs of all components, valid in this process only."""
    owners = [module for network in prior.networks() for module in network.modules()]
    attributes = [_describe_value(vars(owner)) for owner in owners]
    return cache.compute_digest(id(prior.pipeline), _describe_structure(prior), attributes)


def _describe_value(value: Any, depth: int = 1) -> Any:
    """Containers are described by their items. `depth` limits the nesting of other objects' attributes."""
    if isinstance(value, _SCALAR_TYPES):
        return f"{value:.10g}" if isinstance(value, float) else repr(value)  # LoRA scales drift by rounding
    if isinstance(value, dict):
        # Assigning to an attribute of a diffusers config does not change its item.
        attributes = getattr(value, "__dict__", {})
        return [(str(key), _describe_value(attributes.get(key, item), depth)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_describe_value(item, depth) for item in value]
    if isinstance(value, Tensor):
        return str(value.dtype)
    has_settings = depth and not isinstance(value, nn.Module | type)
    return id(value), _describe_value(getattr(value, "__dict__", None), depth - 1) if has_settings else None
