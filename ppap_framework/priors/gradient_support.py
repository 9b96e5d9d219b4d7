"""Rejecting denoisers whose features or gradients would be wrong without raising an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import ModelError
from .activations import ForwardRequirements, hook_modules, unwrap_compiled

ADVICE = 'or use kind="lora", which needs no gradient through the denoiser'
FORWARD_ONLY_BACKENDS = ("sage", "sparge")
"""Substrings of the names of diffusers' attention backends that have no backward pass."""
_CHECKED_LAYERS: WeakKeyDictionary[nn.Module, set[Any]] = WeakKeyDictionary()


def _has_block_cache(denoiser: nn.Module) -> bool:
    registries = [vars(module).get("_diffusers_hook") for module in denoiser.modules()]
    hook_sources = {
        type(hook).__module__ for registry in registries if registry for hook in registry.hooks.values()
    }
    hook_sources.discard("diffusers.hooks.text_kv_cache")  # it reuses nothing that depends on the sample
    return any(source.endswith(("_cache", "_broadcast")) for source in hook_sources)


def _find_forward_only_backend(denoiser: nn.Module) -> str | None:
    processors: list[Any] = [getattr(module, "processor", None) for module in denoiser.modules()]
    backends = [
        processor._attention_backend for processor in processors if hasattr(processor, "_attention_backend")
    ]
    if None in backends:
        from diffusers.models.attention_dispatch import _AttentionBackendRegistry

        backends.append(_AttentionBackendRegistry.get_active_backend()[0])
    names = [getattr(backend, "value", backend) for backend in backends if backend]
    return next((name for name in names if any(part in name for part in FORWARD_ONLY_BACKENDS)), None)


def _requires_grad(values: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(values))


@contextmanager
def check_gradient_support(denoiser: nn.Module, requirements: ForwardRequirements) -> Iterator[None]:
    """Check that the forward pass in the block gives correct features and gradients.

    A residual connection carries a gradient around a layer that has none, so autograd alone would return a
    partial gradient.

    Raises:
        ModelError: If a cache skips blocks, or an attention or linear layer has no backward pass.
    """
    is_compiled = unwrap_compiled(denoiser) is not denoiser
    is_compiled = is_compiled or any(module._compiled_call_impl for module in denoiser.modules())
    denoiser = unwrap_compiled(denoiser)
    if requirements.reads_denoiser and _has_block_cache(denoiser):
        raise ModelError(
            f"The denoiser's cache skips blocks that are read. Call its disable_cache(), {ADVICE}."
        )
    if requirements.gradient and (backend := _find_forward_only_backend(denoiser)):
        raise ModelError(
            f"The attention backend {backend!r} has no backward pass. Call the denoiser's "
            f'set_attention_backend("native"), {ADVICE}.'
        )
    names = {
        module: name
        for name, module in denoiser.named_modules()
        if requirements.gradient and (isinstance(module, nn.Linear) or "Attention" in type(module).__name__)
    }

    def check_output(module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled() and _requires_grad(inputs) and not _requires_grad(output):
            raise ModelError(
                f"The denoiser's module {names[module]!r} has no backward pass. Change its attention backend "
                f"or quantization, {ADVICE}."
            )

    # The hooks make a compiled denoiser run eagerly, so its layers are checked only when they have changed.
    layer_types = [(type(module).__name__, type(getattr(module, "processor", None))) for module in names]
    key = (requirements, tuple(layer_types))
    is_checked = is_compiled and key in _CHECKED_LAYERS.get(denoiser, ())
    with hook_modules([] if is_checked else list(names), check_output):
        yield
    if is_compiled:
        _CHECKED_LAYERS.setdefault(denoiser, set()).add(key)
