"""A surrogate gradient for ReLU. Outputs are unchanged, and the input gradient has less noise."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

RELU_FUNCTIONS = (F.relu, torch.relu, Tensor.relu)


class _SoftplusGradientRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, width: float) -> Tensor:
        ctx.save_for_backward(x.div(width).sigmoid_())
        return x.relu()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


class SurrogateGradientMode(TorchFunctionMode):
    """A context in which ReLU modules and functions backpropagate like softplus with beta = 1 / `width`."""

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in RELU_FUNCTIONS or not args or not args[0].requires_grad:
            return function(*args, **(kwargs or {}))
        output = _SoftplusGradientRelu.apply(args[0], self.width)
        return args[0].copy_(output) if (kwargs or {}).get("inplace") else output
