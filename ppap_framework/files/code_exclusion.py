"""A description of code, as in `code_state`, that omits some members of its classes."""

from collections.abc import Callable, Sequence, Set
from types import SimpleNamespace
from typing import Any

from .code_state import Variable, _Describer, _is_library


def describe_objects_without(
    objects: Sequence[Any], hash_data: Callable[[Any], Any], member_names: Set[str]
) -> list[Any]:
    """Describe `objects` without the class members `member_names`, except those that the other code names.

    Args:
        objects: As for `code_state.describe_objects`.
        hash_data: As for `code_state.describe_objects`.
        member_names: The members to omit. A subclass that defines nothing else is described as its base.

    Returns:
        Nested lists and tuples whose `repr` is the same in every process.
    """
    first_pass = _ExcludingDescriber(lambda _: None, set(), member_names)
    description = repr(first_pass.describe_roots(objects))
    if referenced_names := {name for name in member_names if repr(name) in description}:
        return describe_objects_without(objects, hash_data, member_names - referenced_names)
    return _ExcludingDescriber(hash_data, first_pass.modified_variables, member_names).describe_roots(objects)


class _ExcludingDescriber(_Describer):
    def __init__(
        self, hash_data: Callable[[Any], Any], state_variables: set[Variable], member_names: Set[str]
    ) -> None:
        super().__init__(hash_data, state_variables)
        self.member_names = member_names

    def describe_value(self, value: Any) -> Any:
        while isinstance(value, type) and not _is_library(value.__module__):
            if len(value.__bases__) != 1 or self._select_members(value):
                break
            value = value.__bases__[0]
        return super().describe_value(value)

    def _select_members(self, cls: type) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(cls).items()
            if name not in self.member_names and name != "_abc_impl" and (callable(value) or name[:2] != "__")
        }

    def _describe_class(self, cls: type) -> Any:
        reduced_class: Any = SimpleNamespace(**self._select_members(cls), __bases__=cls.__bases__)
        return super()._describe_class(reduced_class)
