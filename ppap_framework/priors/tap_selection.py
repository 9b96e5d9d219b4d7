"""Selecting the modules of a denoiser that readout experts read."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .activations import hook_modules, unwrap_compiled


@dataclass(frozen=True)
class _Candidate:
    name: str
    channel_count: int
    area: int
    parameter_count: int

    @property
    def parent_name(self) -> str:
        return self.name.rpartition(".")[0]


def find_taps(
    denoiser: nn.Module,
    run_forward: Callable[[], Any],
    to_map: Callable[[Any], Tensor | None],
    size: Sequence[int],
) -> tuple[str, ...]:
    """Select a module that is deep enough to be semantic and keeps the backward pass short, and a later one.

    Args:
        denoiser: The network.
        run_forward: Runs it once.
        to_map: Converts a module's output to (batch, C, h, w), or returns None if it is not spatial.
        size: The height and width of the sample.

    Returns:
        Up to two module names, in execution order.
    """
    candidates = _list_candidates(denoiser, run_forward, to_map, size)
    if not candidates:
        return ()
    output_channels = candidates[-1].channel_count
    hidden = [c for c in candidates if c.channel_count > output_channels or "." in c.name] or candidates
    return _select_unet_taps(hidden) or _select_block_taps(hidden)


def _list_candidates(
    denoiser: nn.Module,
    run_forward: Callable[[], Any],
    to_map: Callable[[Any], Tensor | None],
    size: Sequence[int],
) -> list[_Candidate]:
    """List the modules that return one feature map per pass, in the order in which they return."""
    names = {module: name for name, module in unwrap_compiled(denoiser).named_modules() if name}
    # This excludes attention's (batch, tokens, heads, width), which has four axes too.
    map_sizes = {tuple(math.ceil(side / 2**level) for side in size) for level in range(12)}
    candidates: list[_Candidate] = []

    def record_output(module: nn.Module, inputs: Any, output: Any) -> None:
        features = to_map(output)
        if features is not None and tuple(features.shape[2:]) in map_sizes:
            parameter_count = sum(parameter.numel() for parameter in module.parameters())
            area = math.prod(features.shape[2:])
            candidates.append(_Candidate(names[module], features.shape[1], area, parameter_count))

    with hook_modules(list(names), record_output):
        run_forward()
    call_counts = Counter(candidate.name for candidate in candidates)
    return [c for c in candidates if call_counts[c.name] == 1 and c.area > 1]


def _keep_outermost(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """An outer module returns the residual stream, and its children only an update to it."""
    names = {candidate.name for candidate in candidates}
    return [c for c in candidates if not any(c.name.startswith(f"{name}.") for name in names)]


def _get_first_stage(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    return _keep_outermost([c for c in candidates if c.area == candidates[0].area])


def _select_unet_taps(candidates: Sequence[_Candidate]) -> tuple[str, ...]:
    """Select the middle of the first stage after the bottleneck, and the start of the next stage."""
    bottleneck_area = min(candidate.area for candidate in candidates)
    bottleneck_end = max(index for index, c in enumerate(candidates) if c.area == bottleneck_area)
    decoder = candidates[bottleneck_end + 1 :]
    stage = _get_first_stage(decoder)
    if candidates[0].area == bottleneck_area or len(stage) < 2:
        return ()
    next_stage = _get_first_stage([c for c in decoder if c.area > decoder[0].area])
    return stage[len(stage) // 2].name, *(c.name for c in next_stage[1:2])  # its first module only upsamples


def _select_block_taps(candidates: Sequence[_Candidate]) -> tuple[str, ...]:
    """Select the blocks at 2/5 and 3/5 of the depth of the module list with the most parameters."""
    modules = _keep_outermost(candidates)
    blocks = [module for module in modules if module.name.rpartition(".")[2].isdecimal()] or modules
    parameter_counts: Counter[str] = Counter()
    for block in blocks:
        parameter_counts[block.parent_name] += block.parameter_count
    largest_list = parameter_counts.most_common(1)[0][0]
    main_blocks = [block for block in blocks if block.parent_name == largest_list]
    return tuple(dict.fromkeys(main_blocks[len(main_blocks) * fifths // 5].name for fifths in (2, 3)))
