"""One call of a pipeline's denoiser, stored so that it can be repeated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def _stack_rows(values: Any) -> Tensor:
    """Some denoisers take and return a list with one tensor for each image."""
    return values if isinstance(values, Tensor) else torch.stack(list(values))


def get_output(result: Any) -> Tensor:
    """Return the tensor in a denoiser's result, which may be a tensor, a tuple or an output class."""
    return result if isinstance(result, Tensor) else _stack_rows(result[0])


def replace_output(result: Any, output: Tensor) -> Any:
    """Return a result of the same type as `result` that holds `output`."""
    if isinstance(result, Tensor):
        return output
    first_member = output if isinstance(result[0], Tensor) else list(output)
    if isinstance(result, Mapping):
        return type(result)(**{**result, next(iter(result)): first_member})
    return (first_member, *result[1:])


@dataclass(frozen=True)
class DenoiserCall:
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sample_parameter: str
    """The name of the denoiser's first parameter."""

    @property
    def _sample_argument(self) -> Any:
        return self.args[0] if self.args else self.kwargs[self.sample_parameter]

    @property
    def sample(self) -> Tensor:
        return _stack_rows(self._sample_argument)

    def __call__(self, sample: Tensor | None = None) -> Any:
        """Run the denoiser, on `sample` in place of the original input if it is given."""
        if sample is None:
            return self.forward(*self.args, **self.kwargs)
        argument = sample if isinstance(self._sample_argument, Tensor) else list(sample)
        if self.args:
            return self.forward(argument, *self.args[1:], **self.kwargs)
        return self.forward(**self.kwargs | {self.sample_parameter: argument})

    def select_rows(self, rows: slice) -> "DenoiserCall":
        """Return the call for some rows. Tensors are cloned: a graph cannot hold inference tensors."""
        batch_size = len(self._sample_argument)

        def clone_rows(tensor: Tensor) -> Tensor:
            return (tensor[rows] if tensor.shape[:1] == (batch_size,) else tensor).clone()

        args, kwargs = tree_map_only(Tensor, clone_rows, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)
