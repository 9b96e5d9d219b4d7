"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), for float32 on AVX2.

On such processors 3x3 convolutions dominate a UNet's run time, and oneDNN computes them directly at peak
throughput. This algorithm needs a quarter of the multiplications, and agrees with it to about 1e-5.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MIN_CHANNELS, MIN_TILES = 32, 64
"""Below these, the transforms cost more than they save."""
TILES_PER_THREAD = 64
"""The number of tiles that fit in one core's cache."""


def _create_2d_transform(*rows: tuple[float, ...]) -> Tensor:
    """Extend a 1D transform to both axes of a flattened tile."""
    transform = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(transform, transform)


INPUT_TRANSFORM = _create_2d_transform(
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
KERNEL_TRANSFORM = (
    _create_2d_transform((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)) / 24**2
)
OUTPUT_TRANSFORM = _create_2d_transform(
    (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)
)


def _compute_convolution(x: Tensor, weight: Tensor, bias: Tensor | float) -> Tensor:
    count, in_channels, height, width = x.shape
    out_channels = len(weight)
    kernels = (
        (KERNEL_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, out_channels, in_channels).mT
    )
    result = torch.empty(
        count, out_channels, height, width, dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    chunk_size = max(1, TILES_PER_THREAD * torch.get_num_threads() * 16 // (height * width))
    for chunk, destination in zip(
        x.split(chunk_size), result.permute(0, 2, 3, 1).split(chunk_size), strict=True
    ):
        padded = F.pad(chunk.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = (INPUT_TRANSFORM @ tiles).view(36, -1, in_channels) @ kernels
        output_tiles = (OUTPUT_TRANSFORM @ products.view(36, -1)).view(
            4, 4, len(chunk), height // 4, width // 4, out_channels
        )
        output_tiles = output_tiles.permute(2, 3, 0, 4, 1, 5)
        torch.add(output_tiles, bias, out=destination.view(output_tiles.shape))
    return result


class _Convolution(torch.autograd.Function):
    """The weights are frozen, so only the input has a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _compute_convolution(x, weight, 0.0 if bias is None else bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return _compute_convolution(grad, weight.transpose(0, 1).flip(2, 3), 0.0), None, None


def _is_supported(x: Tensor, weight: Tensor, bias: Tensor | None, *layout: Any) -> bool:
    """`layout` is the stride, padding, dilation and groups, as `nn.Conv2d` passes them."""
    needs_weight_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (weight, bias)
    )
    return (
        not (needs_weight_gradient or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
        and layout == ((1, 1), (1, 1), (1, 1), 1)
        and type(weight) in (Tensor, nn.Parameter)
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.shape[2] % 4 == x.shape[3] % 4 == 0
        and x[:, 0].numel() >= 16 * MIN_TILES
        and x.dtype == weight.dtype == torch.float32
        and x.is_cpu
    )


class Winograd(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.conv2d and len(args) == 7 and _is_supported(*args):
            return _Convolution.apply(*args[:3])
        return function(*args, **(kwargs or {}))


def use_fast_convolutions() -> AbstractContextManager[Any]:
    """Enable the algorithm on AVX2, the only instruction set on which a gain has been measured."""
    return Winograd() if torch.backends.cpu.get_cpu_capability() == "AVX2" else nullcontext()
