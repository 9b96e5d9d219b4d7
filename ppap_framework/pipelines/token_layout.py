"""Converting a pipeline's tensors, which may have a frame axis or be packed tokens, to (batch, C, H, W)."""

import math
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import ModelError
from .denoiser_call import DenoiserCall


def read_aspect_ratio(sample: Tensor, call: DenoiserCall) -> float:
    """Return the height over the width of the scheduler's `sample`, or NaN if it is not declared.

    Packed tokens do not show their grid, but the denoiser's positional arguments do.
    """
    if sample.ndim != 3:
        return sample.shape[-2] / sample.shape[-1]
    token_count = sample.shape[1]
    shapes = tree_leaves(call.kwargs.get("img_shapes") or [], is_leaf=lambda value: isinstance(value, tuple))
    for _, height, width in shapes:
        if height * width == token_count:
            return height / width
    # Column 1 of a position is its row. Reference images follow the sample, and text precedes it.
    for name, tokens in (("img_ids", slice(token_count)), ("position_ids", slice(-token_count, None))):
        if isinstance(positions := call.kwargs.get(name), Tensor):
            rows = (positions[0] if positions.ndim == 3 else positions)[tokens, 1]
            width = int((rows == rows[0]).sum())
            return token_count / width**2
    return math.nan


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int, int]
    """(C, H, W) of one sample."""
    patch: int | None = None
    """The number of latents along the side of a token, if the scheduler's samples are tokens."""

    @classmethod
    def from_sample(cls, sample: Tensor, latent_channels: int | None, aspect: float) -> "Layout":
        """Infer the layout of the scheduler's `sample`, for images whose height over width is `aspect`."""
        if sample.ndim == 4 or (sample.ndim == 5 and sample.shape[2] == 1):
            return cls((sample.shape[1], sample.shape[-2], sample.shape[-1]))
        if sample.ndim != 3:
            raise ModelError(
                f"This pipeline's samples are shaped {tuple(sample.shape)}, which is not an image."
            )
        if math.isnan(aspect):
            raise ModelError(
                f"This pipeline's samples are tokens shaped {tuple(sample.shape)}, and its denoiser gets no "
                "img_ids, position_ids or img_shapes that give their grid. Override ppap.Pipeline.layout."
            )
        _, token_count, token_width = sample.shape
        row_count = round(math.sqrt(token_count * aspect))
        channel_count = latent_channels or token_width
        patch = math.isqrt(token_width // channel_count)
        if patch**2 * channel_count != token_width:
            patch = 1
        return cls((token_width // patch**2, row_count * patch, token_count // row_count * patch), patch)

    def to_grid(self, values: Tensor) -> Tensor:
        """Convert a sample, or a denoiser's input or output, to (batch, C, H, W).

        Channels and tokens after the sample's own are dropped: they hold a mask, an image or a variance.
        """
        channel_count, height, width = self.shape
        if values.ndim != 3:
            return (values[:, :, 0] if values.ndim == 5 else values)[:, :channel_count]
        patch = self.patch or math.isqrt(height * width // values.shape[1])
        tokens = values[:, : height * width // patch**2, : channel_count * patch**2]
        return rearrange(tokens, "b (h w) (c p q) -> b c (h p) (w q)", h=height // patch, p=patch, q=patch)

    def add_grid(self, values: Tensor, update: Tensor) -> Tensor:
        """Add `update`, (batch, C, H, W), to `values`, by applying the transpose of `to_grid`."""
        with torch.enable_grad():
            zeros = torch.zeros_like(values, dtype=update.dtype, requires_grad=True)
            (packed_update,) = torch.autograd.grad(self.to_grid(zeros), zeros, update)
        return (values + packed_update).to(values.dtype)
