"""Read access to a model's weights, also when they are quantized or offloaded to disk."""

from collections.abc import Iterator
from copy import copy
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn


class WeightReader:
    """Reads the parameters and buffers of a model one at a time, without modifying the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._disk_locations: dict[int, tuple[str, str]] = {}
        for module in model.modules():
            # Group offloading to disk leaves uninitialized memory in the parameters.
            hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
            group = getattr(hooks.get("group_offloading"), "group", None)
            if group is not None and group.offload_to_disk_path is not None:
                for tensor, key in group.tensor_to_key.items():
                    if isinstance(tensor, nn.Parameter):
                        self._disk_locations[id(tensor)] = group.safetensors_file_path, key

    def iterate_tensors(self) -> Iterator[Tensor]:
        """Yield plain tensors that determine the parameters and then the buffers, in module order."""
        for name, tensor in chain(self.model.named_parameters(), self.model.named_buffers()):
            yield from _flatten_subclass(self._read_tensor(name, tensor))

    def read_elements(self, name: str, tensor: Tensor, indices: Tensor) -> Tensor:
        """Read elements of a weight as they are in the unquantized model, up to quantization error.

        Args:
            name: The weight's name in `model.named_parameters()`.
            tensor: The weight.
            indices: (count,) indices into the flattened, unquantized weight, taken modulo its size.

        Returns:
            (count,) float32 values on the CPU.
        """
        weight = self._read_tensor(name, tensor)
        indices = indices % weight.numel()
        if hasattr(weight, "__tensor_flatten__"):  # A wrapper subclass, as in torchao.
            if type(weight).dequantize is Tensor.dequantize:
                # The packed int4 formats implement only `linear`. One-hot inputs select columns.
                rows, columns = torch.unravel_index(indices, weight.shape)
                one_hot = F.one_hot(columns, weight.shape[1]).to(weight.device, weight.dtype)
                return F.linear(one_hot, weight).float().cpu()[torch.arange(len(rows)), rows]
            weight = weight.dequantize()
        return weight.reshape(-1)[indices].float().cpu()

    def _read_tensor(self, name: str, tensor: Any) -> Any:
        """Load an offloaded tensor, and dequantize the formats that store packed integers as its data."""
        layer_name, _, attribute = name.rpartition(".")
        layer: Any = self.model.get_submodule(layer_name)
        stored = tensor
        if id(tensor) in self._disk_locations:
            path, key = self._disk_locations[id(tensor)]
            with safe_open(path, "pt") as file:
                stored = file.get_tensor(key)
        elif tensor.is_meta and hasattr(layer, "_hf_hook"):  # Offloaded by accelerate.
            stored = layer._hf_hook.weights_map[attribute]
        if getattr(tensor, "quant_state", None) is not None:
            return _dequantize_bitsandbytes_4bit(stored.data, tensor.quant_state)
        if hasattr(tensor, "SCB") and stored.dtype == torch.int8:  # bitsandbytes LLM.int8()
            row_scales = layer.state.SCB if tensor.SCB is None else tensor.SCB
            return stored.data * row_scales.to(stored.device)[:, None] / 127
        if hasattr(tensor, "quant_shape"):
            return _dequantize_gguf(stored, tensor.quant_type)
        return stored.detach()


def _dequantize_bitsandbytes_4bit(packed: Tensor, quant_state: Any) -> Tensor:
    from bitsandbytes import functional

    if getattr(quant_state, "packing_format_for_cpu", False):  # Inference on a CPU repacks the weight.
        packed, quant_state = functional._convert_weight_packed_for_cpu_inverse(packed, copy(quant_state))
    return functional.dequantize_4bit(packed, quant_state)


def _dequantize_gguf(packed: Tensor, quant_type: Any) -> Tensor:
    from diffusers.quantizers.gguf import utils

    weight = packed.as_subclass(Tensor).detach()
    if quant_type in utils.UNQUANTIZED_TYPES and weight.is_floating_point():
        return weight
    return utils.dequantize_gguf_tensor(utils.GGUFParameter(weight, quant_type=quant_type))


def _flatten_subclass(tensor: Any) -> Iterator[Tensor]:
    """Yield the inner tensors of a wrapper subclass, such as torchao's integers and scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _flatten_subclass(getattr(tensor, name))
    else:
        yield tensor
