"""Fingerprints of weights, code and inputs: exact digests, and a sample that tolerates fine-tuning."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .cache import DIGEST_LENGTH, SAMPLE_STRIDE
from .code_exclusion import describe_objects_without
from .code_state import describe_objects
from .weights import WeightReader

ADAPTER_WEIGHT_PATTERNS = ("lora_", ".processor.", "encoder_hid_proj.")
"""Substrings of the names of the weights that LoRA and IP-Adapter add to a model."""
SAMPLED_WEIGHT_COUNT, SAMPLES_PER_WEIGHT = 16, 24
MIN_FINE_TUNE_SIMILARITY = 0.7
CHECKSUM_COLUMNS = 1021
"""A prime, so that the columns of the checksum do not align with those of a weight."""

_SHA256_BY_CHECKSUM: dict[str, str] = {}


def hash_tensors(*tensors: Tensor) -> str:
    """Return the truncated SHA-256 digest of the shapes and bytes of `tensors`."""
    return _compute_sha256(tensors)


def _compute_sha256(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(_view_bytes(tensor.detach().cpu()).numpy().data)
    return digest.hexdigest()[:DIGEST_LENGTH]


def _view_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)


def hash_weights(*modules: nn.Module) -> str:
    """Compute a checksum of all parameters and buffers, for cache keys.

    Each tensor is reduced on its own device to the row and column sums of its 64-bit words, and only those
    sums, about 0.1% of a large tensor, are copied and hashed. Every byte is read on every call, because
    torch's version counters miss edits through `.data`. The checksum is not cryptographic.

    Args:
        *modules: The models, which may be quantized or offloaded.

    Returns:
        A digest that does not depend on the device.
    """
    digest = hashlib.sha256()
    for tensor in chain.from_iterable(WeightReader(module).iterate_tensors() for module in modules):
        digest.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(_reduce_bytes(_view_bytes(tensor)).cpu().numpy().data)
    return digest.hexdigest()[:DIGEST_LENGTH]


def _reduce_bytes(data: Tensor) -> Tensor:
    """Return the bytes of the wrapping row and column sums, followed by those of the last, partial row."""
    row_bytes = CHECKSUM_COLUMNS * torch.int64.itemsize
    length = len(data) // row_bytes * row_bytes
    if not length:
        return data
    aligned = data.clone() if data.storage_offset() % torch.int64.itemsize else data
    words = aligned[:length].view(torch.int64).view(-1, CHECKSUM_COLUMNS)
    return torch.cat([_view_bytes(words.sum(1)), _view_bytes(words.sum(0)), data[length:]])


def compute_weights_sha256(module: nn.Module) -> str:
    """Return the digest of all weights that manifests store. It is memoized by `hash_weights(module)`."""
    checksum = hash_weights(module)
    if checksum not in _SHA256_BY_CHECKSUM:
        _SHA256_BY_CHECKSUM[checksum] = _compute_sha256(WeightReader(module).iterate_tensors())
    return _SHA256_BY_CHECKSUM[checksum]


def is_file(value: Any) -> bool:
    """Return whether `value` is the path of an existing file whose name has a suffix."""
    if not isinstance(value, str | PathLike):
        return False
    try:
        return bool(Path(value).suffix) and Path(value).expanduser().is_file()
    except (OSError, RuntimeError):  # The name is too long, or starts with an unknown ~user.
        return False


def hash_content(value: Any) -> Any:
    """Describe a value by its content, so that editing a file changes the result although its path does not.

    Args:
        value: A path, tensor, array, PIL image, function or other object, or nested containers of these.

    Returns:
        A JSON-serializable value with the same nesting.
    """
    if isinstance(value, list | tuple):
        unique_items = {id(item): item for item in value}
        digests = {key: hash_content(item) for key, item in unique_items.items()}
        return [digests[id(item)] for item in value]
    if isinstance(value, Mapping):
        return {str(key): hash_content(item) for key, item in value.items()}
    if is_file(value):
        with Path(value).expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(value, Tensor):
        return hash_tensors(value)
    if hasattr(value, "tobytes"):  # An array or a PIL image.
        layout = [getattr(value, name, None) for name in ("shape", "size", "mode", "dtype")]
        palette = value.getpalette() if hasattr(value, "getpalette") else None
        return [hashlib.sha256(value.tobytes()).hexdigest(), repr(layout), palette]
    if isinstance(value, FunctionType):
        return hash_code(value)
    if type(value).__repr__ is object.__repr__:
        return [type(value).__name__, hash_content(getattr(value, "__dict__", None))]
    return repr(value)


def hash_code(*objects: Any, exclude: Collection[str] = ()) -> str:
    """Compute a digest of non-library code, of the constants that it reads, and of adapter settings.

    Args:
        *objects: Functions, classes and instances, as for `code_state.describe_objects`. Pass every
            submodule of a model, so that LoRA scales and the active adapters are included.
        exclude: Names of class members to omit. One that the remaining code refers to is still hashed.

    Returns:
        A digest that is the same in every process of one Python version.
    """

    def hash_data(value: Any) -> Any:
        return hash_weights(value) if isinstance(value, nn.Module) else hash_content(value)

    if exclude:
        description = describe_objects_without(objects, hash_data, set(exclude))
    else:
        description = describe_objects(objects, hash_data)
    return hashlib.sha256(repr(description).encode()).hexdigest()[:DIGEST_LENGTH]


def sample_weights(module: nn.Module | None) -> tuple[float, ...]:
    """Sample a model's weights at fixed indices. Manifests store the result, so the indices must not change.

    Fine-tuning and quantization change the sample slightly; an independent training run decorrelates it.

    Args:
        module: The model, which may be quantized or offloaded, or have adapters or fused projections.

    Returns:
        A unit vector of `SAMPLES_PER_WEIGHT` values for each of the first `SAMPLED_WEIGHT_COUNT` matrices
        and convolution kernels, concatenated. Empty if `module` is None.
    """
    if module is None:
        return ()
    fused_ids = {
        id(weight)
        for layer in module.modules()
        if getattr(layer, "fused_projections", False)
        for name, weight in layer.named_parameters()
        if "kv" in name
    }
    base_weights = [
        (name, weight)
        for name, weight in module.named_parameters()
        if weight.ndim > 1
        and id(weight) not in fused_ids
        and not any(pattern in name for pattern in ADAPTER_WEIGHT_PATTERNS)
    ]
    reader, indices = WeightReader(module), torch.arange(SAMPLES_PER_WEIGHT) * SAMPLE_STRIDE
    values: list[float] = []
    for name, weight in base_weights[:SAMPLED_WEIGHT_COUNT]:
        sample = reader.read_elements(name, weight, indices)
        values += [round(value, 3) for value in (sample / (sample.norm() + 1e-12)).tolist()]
    return tuple(values)


def is_same_base_model(first: Sequence[float], second: Sequence[float]) -> bool:
    """Return whether two results of `sample_weights` come from one model or from its fine-tunes."""
    if len(first) != len(second):
        return False
    if tuple(first) == tuple(second):
        return True
    similarity = torch.cosine_similarity(torch.tensor(first), torch.tensor(second), dim=0)
    return float(similarity) > MIN_FINE_TUNE_SIMILARITY
