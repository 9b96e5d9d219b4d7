"""Capturing the outputs of a denoiser's modules ("taps") during its forward pass."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import ModelError
from ..patching import freeze_parameters, replace_class, share_context


@dataclass(frozen=True)
class ForwardRequirements:
    """What a sampling step needs from the denoiser's forward pass."""

    taps: tuple[str, ...] = ()
    """The modules whose outputs are captured."""
    gradient: bool = False
    """Whether those outputs must be differentiable with respect to the sample."""
    output_gradient: bool = False
    """Whether the denoiser's own output must be differentiable too."""

    @property
    def reads_denoiser(self) -> bool:
        """Whether the step needs more than the value of the denoiser's output."""
        return bool(self.taps) or self.output_gradient


def unwrap_compiled(network: nn.Module) -> nn.Module:
    """Return the module inside a `torch.compile` wrapper, whose submodules have their original names."""
    return getattr(network, "_orig_mod", network)


def get_tapped_module(denoiser: nn.Module, name: str) -> nn.Module:
    try:
        return unwrap_compiled(denoiser).get_submodule(name)
    except AttributeError:
        raise ModelError(f"The prior's denoiser has no module {name!r} to read features from.") from None


def _has_hooks(network: nn.Module) -> bool:
    """Return whether any module has a torch hook, or a replaced `forward` as accelerate's hooks do."""
    modules = network.modules()
    return any("forward" in vars(item) or item._forward_hooks or item._forward_pre_hooks for item in modules)


def retain_weights_in_graph() -> AbstractContextManager[Any]:
    """Save the weights' current data in the graph: offloading and layerwise casting replace it afterward."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


@contextmanager
def hook_modules(modules: Sequence[nn.Module], hook: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    """Call `hook(module, (args, kwargs), output)` after each call of `modules` in the current thread."""
    thread = threading.get_ident()

    def call_hook(module: nn.Module, args: Any, kwargs: Any = None, output: Any = None) -> None:
        if threading.get_ident() == thread:
            hook(module, (args, kwargs), output)

    with ExitStack() as stack:
        if modules:  # compiled code ignores new hooks
            stack.enter_context(share_context("eager", partial(torch.compiler.set_stance, "force_eager")))
        for module in modules:
            stack.enter_context(module.register_forward_hook(call_hook, with_kwargs=True))
        yield


class _CaptureState(threading.local):
    """What the current thread captures. `torch.compile` traces its readers, so it is plain data."""

    def __init__(self) -> None:
        self.taps: tuple[str, ...] = ()
        self.outputs: dict[str, Any] = {}
        self.stops_gradient = False


_CAPTURE = _CaptureState()


def _copy_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True)


@cache
def _create_capturing_class(name: str, cls: type) -> type:
    """Compiled code ignores a new hook, but it is compiled again, once, for a module's new class."""

    def call_module(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = cls.__call__(self, *args, **kwargs)
        if name in _CAPTURE.taps and name not in _CAPTURE.outputs:
            _CAPTURE.outputs[name] = tree_map_only(Tensor, _copy_to_float32, output)
            if _CAPTURE.stops_gradient and len(_CAPTURE.outputs) == len(set(_CAPTURE.taps)):
                torch.set_grad_enabled(False)
        return output

    return type(cls.__name__, (cls,), {"__call__": call_module, "__module__": cls.__module__})


def _allow_repeated_backward() -> AbstractContextManager[Any]:
    """Each guide has its own backward pass, and by default a compiled one overwrites its saved tensors."""
    import torch._functorch.config

    return torch._functorch.config.patch(donated_buffer=False)


@contextmanager
def capture_activations(denoiser: nn.Module, requirements: ForwardRequirements) -> Iterator[dict[str, Any]]:
    """Capture the first output of each tap during the forward pass in the block.

    Autograd stops recording after the last tap, unless the denoiser's output needs a gradient. The rest of
    the pass then costs what an unguided one does, and the backward pass covers only the earlier layers.

    Yields:
        A dict that receives a float32 copy of each tap's output, by name.
    """
    activations: dict[str, Any] = {}
    with ExitStack() as stack:
        for name in requirements.taps:
            module = get_tapped_module(denoiser, name)
            create_subclass = partial(_create_capturing_class, name)
            stack.enter_context(
                share_context((id(module), "tap"), partial(replace_class, module, create_subclass))
            )
        if requirements.gradient:
            stack.enter_context(freeze_parameters(denoiser))
            stack.enter_context(_allow_repeated_backward())
            if _has_hooks(denoiser):  # it costs two Python calls for each saved tensor
                stack.enter_context(retain_weights_in_graph())
        stack.enter_context(torch.set_grad_enabled(requirements.gradient))
        stack.callback(vars(_CAPTURE).update, dict(vars(_CAPTURE)))
        _CAPTURE.taps, _CAPTURE.outputs = requirements.taps, activations
        _CAPTURE.stops_gradient = not requirements.output_gradient
        yield activations


@torch.enable_grad()
def to_feature_maps(
    activations: dict[str, Any], taps: Sequence[str], to_map: Callable[[str, Any], Tensor | None]
) -> dict[str, Tensor]:
    """Convert each tap's captured output to (batch, C, h, w) with `to_map(name, output)`."""
    features = {}
    for name in taps:
        feature_map = to_map(name, activations[name]) if name in activations else None
        if feature_map is None or feature_map.ndim != 4:
            raise ModelError(
                f"The denoiser's module {name!r} was skipped, or its output is not a (batch, C, h, w) map."
            )
        features[name] = feature_map
    return features
