"""Temporary changes to the caller's objects. Each lasts for a `with` block and is then undone."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")
Wrapper = Callable[..., Any]
"""Called as `wrapper(original, *args, **kwargs)`."""


@dataclass
class _SharedContext:
    exit_stack: ExitStack
    value: Any
    user_count: int = 0


_SHARED_CONTEXTS: dict[Hashable, _SharedContext] = {}
_LOCK = threading.RLock()


@contextmanager
def share_context(key: Hashable, create_context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """Enter a context once for all overlapping users of `key`, in any thread. The last user exits it."""
    with _LOCK:
        if key not in _SHARED_CONTEXTS:
            exit_stack = ExitStack()
            _SHARED_CONTEXTS[key] = _SharedContext(exit_stack, exit_stack.enter_context(create_context()))
        shared = _SHARED_CONTEXTS[key]
        shared.user_count += 1
    try:
        yield shared.value
    finally:
        with _LOCK:
            shared.user_count -= 1
            if not shared.user_count:
                _SHARED_CONTEXTS.pop(key).exit_stack.close()


class _ThreadWrappers(threading.local):
    """The wrappers that the current thread has put around one callable."""

    def __init__(self) -> None:
        self.wrappers: list[Wrapper] = []

    def wrap_callable(self, original: Callable[..., Any]) -> Callable[..., Any]:
        for wrapper in self.wrappers:
            original = partial(wrapper, original)
        return original

    @contextmanager
    def add_wrapper(self, wrapper: Wrapper) -> Iterator[None]:
        self.wrappers.append(wrapper)
        try:
            yield
        finally:
            self.wrappers.remove(wrapper)


@contextmanager
def _replace_method(owner: Any, name: str) -> Iterator[_ThreadWrappers]:
    original = getattr(owner, name)
    was_own_attribute = name in vars(owner)
    wrappers = _ThreadWrappers()

    @wraps(original)  # pipelines inspect the signature of `scheduler.step`
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        return wrappers.wrap_callable(original)(*args, **kwargs)

    setattr(owner, name, dispatch_call)
    try:
        yield wrappers
    finally:
        if was_own_attribute:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


@contextmanager
def intercept_method(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Send the current thread's calls of a method to `wrapper`. `owner` is an instance or a class."""
    with (
        share_context((id(owner), name), partial(_replace_method, owner, name)) as wrappers,
        wrappers.add_wrapper(wrapper),
    ):
        yield


_MODULE_WRAPPERS: dict[int, _ThreadWrappers] = {}


@cache
def _create_intercepting_class(cls: type) -> type:
    def call_module(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        original = cls.__call__.__get__(self)
        wrappers = _MODULE_WRAPPERS.get(id(self))
        return (wrappers.wrap_callable(original) if wrappers else original)(*args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call_module, "__module__": cls.__module__})


@contextmanager
def replace_class(module: nn.Module, create_subclass: Callable[[type], type]) -> Iterator[None]:
    """Give a module, in all threads, the subclass that `create_subclass` returns for its class."""
    original_class: type = type(module)
    object.__setattr__(module, "__class__", create_subclass(original_class))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", original_class)


@contextmanager
def _enable_wrappers(module: nn.Module) -> Iterator[_ThreadWrappers]:
    wrappers = _MODULE_WRAPPERS[id(module)] = _ThreadWrappers()
    try:
        with replace_class(module, _create_intercepting_class):
            yield wrappers
    finally:
        del _MODULE_WRAPPERS[id(module)]


@contextmanager
def intercept_calls(module: nn.Module, wrapper: Wrapper) -> Iterator[None]:
    """Send the current thread's calls of a module to `wrapper`.

    This swaps the module's class, as `torch.nn.utils.parametrize` does, because offloading resets `forward`
    after each pipeline call and compiled code ignores new hooks.
    """
    with (
        share_context((id(module), "__call__"), partial(_enable_wrappers, module)) as wrappers,
        wrappers.add_wrapper(wrapper),
    ):
        yield


def is_intercepted(module: nn.Module) -> bool:
    """Return whether the current thread is inside `intercept_calls` for this module."""
    wrappers = _MODULE_WRAPPERS.get(id(module))
    return bool(wrappers and wrappers.wrappers)


@contextmanager
def _clear_flag(owners: Iterable[Any], flag: str) -> Iterator[None]:
    changed = [owner for owner in owners if getattr(owner, flag, False) is True]
    try:
        for owner in changed:
            setattr(owner, flag, False)
        yield
    finally:
        for owner in changed:
            setattr(owner, flag, True)


def use_eval_mode(networks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Disable dropout and batch-norm updates."""
    return _clear_flag((module for network in networks for module in network.modules()), "training")


@contextmanager
def freeze_parameters(network: nn.Module) -> Iterator[None]:
    """Disable parameter gradients and gradient checkpointing, so that a graph serves the input alone."""
    modules = list(network.modules())  # one traversal: a guided step on a GPU is bound by Python
    parameters = (parameter for module in modules for parameter in module._parameters.values())
    checkpointed = (module for module in modules if "gradient_checkpointing" in vars(module))
    clear_requires_grad = partial(_clear_flag, parameters, "requires_grad")
    clear_checkpointing = partial(_clear_flag, checkpointed, "gradient_checkpointing")
    with (
        share_context((id(network), "requires_grad"), clear_requires_grad),
        share_context((id(network), "gradient_checkpointing"), clear_checkpointing),
    ):
        yield


@contextmanager
def upcast_to_float32(networks: Sequence[nn.Module]) -> Iterator[None]:
    """Convert half-precision weights to float32. Converting back restores them exactly."""
    tensors = [tensor for network in networks for tensor in chain(network.parameters(), network.buffers())]
    tensors = [tensor for tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter)]  # not quantized
    half_tensors = [(t, t.dtype) for t in tensors if t.dtype in (torch.float16, torch.bfloat16)]
    try:
        for tensor, _ in half_tensors:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, dtype in half_tensors:
            tensor.data = tensor.data.to(dtype)
