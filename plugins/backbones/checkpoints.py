"""Loading state dicts from training checkpoints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ppap_framework import ModelError
from ppap_framework.errors import format_exception

StateDict = dict[str, Tensor]
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")


def read_state_dict(path: Path) -> StateDict:
    """Read the weights from a checkpoint, which may also hold optimizer state. No code is unpickled."""
    if not path.is_file():
        raise ModelError(f"There is no checkpoint file {path}.")
    try:
        is_safetensors = path.suffix == ".safetensors"
        saved = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ModelError(
            f"{path} is corrupt, or holds more than weights ({format_exception(error):.80}). If it is a "
            "pickled model, load it yourself and pass the module, or save only its state_dict()."
        ) from error
    while isinstance(saved, Mapping):
        wrapper_key = next((name for name in WRAPPER_KEYS if isinstance(saved.get(name), Mapping)), None)
        if wrapper_key is None:
            break
        saved = saved[wrapper_key]
    members = saved.items() if isinstance(saved, Mapping) else ()
    state = {str(name): value for name, value in members if isinstance(value, Tensor)}
    if not state:
        raise ModelError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), FILE).")
    return state


def strip_prefixes(state: StateDict) -> Iterator[StateDict]:
    """Yield `state`, then the result of removing each prefix that most keys share, such as `module.`."""
    while True:
        yield state
        prefix, count = Counter("".join(name.partition(".")[:2]) for name in state).most_common(1)[0]
        if not prefix.endswith(".") or 2 * count <= len(state):
            return
        state = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def match_key_names(model: nn.Module, state: StateDict) -> StateDict:
    """Return `state` with prefixes removed so that most of its keys match the model's."""
    names = set(model.state_dict())
    return max(strip_prefixes(state), key=lambda candidate: len(names.intersection(candidate)))


def load_weights(model: nn.Module, state: StateDict, path: Path, architecture: str) -> None:
    """Load every weight of `model` from `state`, or raise a `ModelError` that lists the mismatched keys."""
    state, expected = match_key_names(model, state), model.state_dict()
    with suppress(RuntimeError, ValueError):
        model.load_state_dict(state)  # layers convert keys of older versions
        return
    mismatches = {
        "lacks": [
            name for name in expected if name not in state and not name.endswith("num_batches_tracked")
        ],
        "also holds": [name for name in state if name not in expected],
        "has other shapes for": [
            name for name in expected if name in state and state[name].shape != expected[name].shape
        ],
    }
    if descriptions := [f"{kind} {format_names(names)}" for kind, names in mismatches.items() if names]:
        raise ModelError(
            f"{path} does not fit {architecture}: it {'; it '.join(descriptions)}. Name the "
            "architecture that it was saved from, or build the model yourself and pass the module."
        )
    expected.update(state)  # some layers need their state dict's version metadata
    model.load_state_dict(expected)


def format_names(names: Sequence[str]) -> str:
    """List the first three names and count the others."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
