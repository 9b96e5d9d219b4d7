"""Extracting the image tokens from a transformer block's output, which may also hold text tokens.

A block returns the two streams as separate tensors in either order, or as one sequence in either order, with
padding that may differ by row. Where shapes do not identify the image tokens, the sample is perturbed: the
image tokens are those that respond most at the first block.
"""

import re
from contextlib import suppress
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..guidance.step import StopSampling
from ..priors.activations import get_tapped_module, hook_modules
from .denoiser_call import DenoiserCall

MIN_RELATIVE_CHANGE = 1e-3
"""A token that changes less than this under the perturbation does not depend on the sample."""


def list_sequences(values: Any) -> list[Tensor]:
    """Return the (batch, tokens, channels) tensors in a nested structure."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.ndim == 3]


class ImageTokenSelector:
    """Converts block outputs to feature maps, for calls with the same shapes and prompts.

    Args:
        denoiser: The transformer.
        grid_size: The number of rows and columns of the sample's tokens.
    """

    def __init__(self, denoiser: nn.Module, grid_size: tuple[int, int]) -> None:
        self.denoiser = denoiser
        self.grid_size = grid_size
        self.token_count = grid_size[0] * grid_size[1]
        self._locations: dict[str, tuple[int, Tensor]] = {}

    def to_map(self, tokens: Tensor) -> Tensor:
        """Reshape the first tokens of (batch, tokens, C) to (batch, C, h, w)."""
        return rearrange(tokens[:, : self.token_count], "b (h w) c -> b c h w", h=self.grid_size[0])

    def select_tokens(self, tap: str, output: Any, call: DenoiserCall) -> Tensor | None:
        """Return the image tokens in the `output` of the module `tap` during `call`, as (batch, C, h, w)."""
        # The denoiser's input may hold the tokens of reference images after those of the sample.
        input_length = call.sample.shape[1] if call.sample.ndim == 3 else self.token_count
        sequences = list_sequences(output)
        if not any(sequence.shape[1] >= input_length for sequence in sequences):
            return None
        matches = [sequence for sequence in sequences if sequence.shape[1] == input_length]
        if len(matches) == 1:
            return self.to_map(matches[0])
        if tap not in self._locations:
            self._locations[tap] = self._locate_tokens(tap, call, input_length)
        member, offsets = self._locations[tap]
        sequence = sequences[member]
        positions = offsets[:, None] + torch.arange(self.token_count, device=offsets.device)
        return self.to_map(sequence.take_along_dim(positions[..., None], 1))

    @torch.no_grad()
    def _locate_tokens(self, tap: str, call: DenoiserCall, input_length: int) -> tuple[int, Tensor]:
        """Return the index of the output tensor with the image tokens, and their offset in each row."""
        first_block = get_tapped_module(self.denoiser, re.sub(r"\.\d+(?!.*\.\d)", ".0", tap))
        inputs, outputs = _run_until(first_block, call, call.sample)
        perturbed_inputs, perturbed_outputs = _run_until(first_block, call, -call.sample)
        changes = list(map(_compute_relative_change, outputs, perturbed_outputs))
        candidates = [index for index, output in enumerate(outputs) if output.shape[1] >= input_length]
        member = max(candidates, key=lambda index: float(changes[index].mean()))
        change = changes[member]
        # Before the block's attention has mixed the streams, the contrast between them is larger.
        for before, after in zip(inputs, perturbed_inputs, strict=True):
            if before.shape == outputs[member].shape and change.shape[1] > input_length:
                change = _compute_relative_change(before, after)
                break
        last_offset = change.shape[1] - input_length
        depends_on_sample = change > MIN_RELATIVE_CHANGE
        if not depends_on_sample.all():
            return member, depends_on_sample.int().argmax(1).clamp_max(last_offset)
        is_last = change[:, last_offset:].mean(1) > change[:, :input_length].mean(1)
        return member, is_last.long() * last_offset


def _run_until(module: nn.Module, call: DenoiserCall, sample: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Run the denoiser up to the end of `module`, and return that module's input and output sequences."""
    captured = []

    def capture_and_stop(module: nn.Module, inputs: Any, output: Any) -> None:
        captured.extend([list_sequences(inputs), list_sequences(output)])
        raise StopSampling

    with hook_modules([module], capture_and_stop), suppress(StopSampling):
        call(sample)
    return captured[0], captured[1]


def _compute_relative_change(before: Tensor, after: Tensor) -> Tensor:
    """Return the relative L2 change of each token, shaped (batch, tokens)."""
    before, after = before.float(), after.float()
    return (after - before).norm(dim=2) / (before.norm(dim=2) + after.norm(dim=2)).clamp_min(1e-12)
