"""A description of user and plugin code, and of the constants that it reads, for use in cache keys.

It is built from bytecode, so it also covers classes defined in a notebook. A variable that the code itself
modifies, such as a call counter or a memo, is state rather than a constant, and is left out.
"""

import dis
import re
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

LIBRARIES = {
    *("torch", "torchvision", "timm", "transformers", "diffusers", "peft", "accelerate"),
    *("torchao", "bitsandbytes", "numpy", "PIL", "pydantic", "pydantic_core", "ppap_framework"),
    *sys.stdlib_module_names,
}
"""Packages whose code is not described. Their versions and the probe outputs identify them."""

_SCALAR_TYPES = (Number, str, bytes, range, slice, PurePath, Enum, re.Pattern, torch.dtype)
_MUTATING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}
_MUTATING_INSTRUCTION = re.compile(r"(STORE|DELETE)_(GLOBAL|DEREF|ATTR|SUBSCR|SLICE)")
_VARIABLE_INSTRUCTION = re.compile(r"((?:LOAD|STORE)_(?:GLOBAL|DEREF|ATTR|FAST))\w*")
_ADAPTER_ATTRIBUTES = {"scale", "scaling", "_active_adapter", "_disable_adapters", "merged_adapters"}
"""The settings that peft layers and IP-Adapter processors store outside tensors."""

Variable = tuple[str, str]
"""An opcode name and a variable name. `STORE_*` means reassigned, and `LOAD_*` modified in place."""


def describe_objects(objects: Sequence[Any], hash_data: Callable[[Any], Any]) -> list[Any]:
    """Describe the code of `objects`, all code that it references, and the constants that it reads.

    Args:
        objects: Functions, classes and instances. An instance contributes its class and its function
            attributes, and a torch module also its float attributes and adapter settings. The items of a
            list are described with all their attributes.
        hash_data: Returns the digest of a tensor, of an array, or of the weights of a torch module.

    Returns:
        Nested lists and tuples whose `repr` is the same in every process.
    """
    # The first pass finds the state variables, since one function may read what another modifies.
    first_pass = _Describer(lambda _: None, set())
    first_pass.describe_roots(objects)
    return _Describer(hash_data, first_pass.modified_variables).describe_roots(objects)


class _Describer:
    def __init__(self, hash_data: Callable[[Any], Any], state_variables: set[Variable]) -> None:
        self.hash_data, self.state_variables = hash_data, state_variables
        self.modified_variables: set[Variable] = set()
        # Each value is stored with its index, which keeps its id unique.
        self.visited: dict[int, tuple[int, Any]] = {}

    def describe_roots(self, objects: Iterable[Any]) -> list[Any]:
        values: list[Any] = []
        for root in objects:
            if isinstance(root, type | FunctionType | MethodType | partial | list):
                values.append(root)
                continue
            values.append(type(root))
            for name, value in getattr(root, "__dict__", {}).items():
                if isinstance(value, FunctionType | MethodType):
                    values.append(getattr(value, "__func__", value))
                elif isinstance(root, nn.Module) and (name in _ADAPTER_ATTRIBUTES or type(value) is float):
                    values.append((name, _round_floats(value)))
        return [description for value in values if (description := self.describe_value(value)) is not None]

    def describe_value(self, value: Any) -> Any:
        """Return None for a value that is not described, such as a library's function or a lock."""
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, Tensor | np.ndarray):
            return self.hash_data(value)
        if isinstance(value, tuple):
            return tuple(map(self.describe_value, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe_value(item)) for item in value)
        if isinstance(value, MethodType):
            return self.describe_value((value.__func__, value.__self__))
        if isinstance(value, partial):
            return self.describe_value((value.func, value.args, value.keywords))
        if isinstance(value, property | cached_property):
            return self.describe_value(value.fget if isinstance(value, property) else value.func)
        if not (describe := self._select_method(value)):
            # The wrappers of staticmethod, classmethod, functools.cache and library decorators.
            wrapped = value.__func__ if isinstance(value, staticmethod | classmethod) else None
            if callable(value) and not isinstance(value, type):
                wrapped = getattr(value, "__dict__", {}).get("__wrapped__", wrapped)
            return None if wrapped is None else self.describe_value(wrapped)
        if id(value) in self.visited:
            return self.visited[id(value)][0]
        self.visited[id(value)] = len(self.visited), value
        return describe(value)

    def _select_method(self, value: Any) -> Callable[[Any], Any] | None:
        if isinstance(value, list | deque):
            return lambda items: self.describe_value(tuple(items))
        if isinstance(value, dict):
            return lambda items: self.describe_value(tuple(items.items()))
        if isinstance(value, FunctionType):
            return None if _is_library(value.__globals__.get("__name__")) else self._describe_function
        if isinstance(value, type):
            return None if _is_library(value.__module__) else self._describe_class
        if isinstance(value, nn.Module):
            return lambda model: (self.hash_data(model), self.describe_roots(model.modules()))
        return self._describe_instance if _has_settings(value) else None

    def _describe_variables(self, scope: str, variables: Iterable[tuple[str, Any]]) -> list[Any]:
        descriptions = []
        for name, value in variables:
            # In `a.b += 1`, only `b` is state. `tensor.add(x)` does not modify a tensor.
            is_data = isinstance(value, Number | str | tuple | list | dict | set | deque | np.ndarray)
            is_rebound = ("STORE_" + scope, name) in self.state_variables
            if is_rebound or (is_data and ("LOAD_" + scope, name) in self.state_variables):
                continue
            if (description := self.describe_value(value)) is not None:
                descriptions.append((name, description))
        return descriptions

    def _describe_class(self, cls: type) -> Any:
        # Python and libraries add dunder attributes to a class while it is in use.
        members = [(name, value) for name, value in vars(cls).items() if callable(value) or name[:2] != "__"]
        # Assigning to an instance's attribute does not modify the class's method or default of that name.
        defaults = [value for _, value in members if isinstance(value, FunctionType | str | float | bool)]
        return self.describe_value((*defaults, *cls.__bases__)), self._describe_variables("ATTR", members)

    def _describe_instance(self, instance: Any) -> Any:
        attributes = getattr(instance, "__dict__", {}).items()
        return self.describe_value(type(instance)), self._describe_variables("ATTR", attributes)

    def _describe_function(self, function: FunctionType) -> Any:
        code = function.__code__
        global_names, attribute_names, modified_variables = _analyze_code(code)
        for opname, name in modified_variables:
            is_local = "FAST" in opname or ("DEREF" in opname and name not in code.co_freevars)
            if not is_local:
                self.modified_variables.add((opname, name))
        global_variables = [(name, function.__globals__.get(name)) for name in global_names]
        closure_variables = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                closure_variables.append((name, cell.cell_contents))
        referenced = [value for _, value in global_variables + closure_variables]
        module_variables = [
            (name, value)
            for name, value in _find_module_attributes(referenced, attribute_names)
            if self.state_variables.isdisjoint({("LOAD_GLOBAL", name), ("STORE_GLOBAL", name)})
        ]
        parameter_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameter_names, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        constant_defaults = [
            (name, value) for name, value in defaults.items() if ("LOAD_FAST", name) not in modified_variables
        ]
        return (
            _describe_bytecode(code),
            self._describe_variables("GLOBAL", global_variables),
            self._describe_variables("DEREF", closure_variables),
            self._describe_variables("ATTR", module_variables),
            self._describe_variables("FAST", constant_defaults),
        )


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in LIBRARIES


def _has_settings(instance: Any) -> bool:
    """Whether the attributes are described. Those of installed packages' objects may be run-time state."""
    if is_dataclass(instance) or isinstance(instance, SimpleNamespace | Namespace | BaseModel):
        return True
    module_name = type(instance).__module__
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not _is_library(module_name) and not re.search("(site|dist)-packages", file)


def _round_floats(value: Any) -> Any:
    """Diffusers multiplies and divides a LoRA scale around each call, which changes its last bits."""
    if isinstance(value, dict):
        return tuple((key, _round_floats(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_round_floats, value))
    return f"{value:.10g}" if isinstance(value, int | float) else value


def _find_module_attributes(values: Iterable[Any], names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes called `names` of the non-library modules in `values`, and of their submodules."""
    modules = [value for value in values if isinstance(value, ModuleType)]
    for module in modules:
        for name in () if _is_library(module.__name__) else names:
            value = vars(module).get(name)
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
            yield name, value


def _describe_bytecode(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_describe_bytecode(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@lru_cache(4096)
def _analyze_code(code: CodeType) -> tuple[list[str], list[str], set[Variable]]:
    """Return the global names and attribute names that `code` reads, and the variables that it modifies."""
    instructions = list(dis.get_instructions(code))
    global_names = [item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    attribute_names = list(code.co_names)
    # All instructions of an expression such as `a.b[i] += 1` or `a.b.append(x)` start at the position of `a`.
    expressions = defaultdict(list)
    for instruction in instructions:
        if position := instruction.positions:
            expressions[position.lineno, position.col_offset].append(instruction)
    modified_variables: set[Variable] = set()
    for expression in expressions.values():
        if code.co_name not in ("__init__", "__post_init__") and any(map(_is_mutation, expression)):
            modified_variables |= {
                (match[1], instruction.argval)
                for instruction in expression
                if (match := _VARIABLE_INSTRUCTION.fullmatch(instruction.opname))
            }
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_attributes, inner_modified = _analyze_code(constant)
            global_names += inner_globals
            attribute_names += inner_attributes
            modified_variables |= inner_modified
    return list(dict.fromkeys(global_names)), list(dict.fromkeys(attribute_names)), modified_variables


def _is_mutation(instruction: dis.Instruction) -> bool:
    if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return instruction.argval in _MUTATING_METHODS
    return bool(_MUTATING_INSTRUCTION.fullmatch(instruction.opname))
