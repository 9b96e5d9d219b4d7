"""`onnx:DIRECTORY` or `onnx:FILE`: an exported model, run by ONNX Runtime without gradients."""

import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppap_framework import ModelError
from ppap_framework.files.images import quantize_to_uint8, resize_batch
from ppap_framework.progress import emit_warning

from ..references import explain_load_errors
from .image_processors import ImageProcessorBackbone

CONFIG_FILE, PROCESSOR_FILE = "config.json", "preprocessor_config.json"
INPUT_DTYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}
PIXEL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
"""The values of black and white for each `Image.NominalPixelRange` in ONNX's metadata specification."""
IMAGE_METADATA = {
    "Image.BitmapPixelFormat": ("rgb8", "bgr8"),
    "Image.ColorSpaceGamma": ("srgb", "linear"),
    "Image.NominalPixelRange": tuple(PIXEL_RANGES),
}
"""The supported values of each metadata key. Keys and values are case-insensitive."""
GPU_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider")
"""The execution providers for torch's `cuda` device type, which includes AMD GPUs."""
FILE_ADVICE = (
    f"It must be a complete ONNX model, with any external data beside it. {CONFIG_FILE} and "
    f"{PROCESSOR_FILE} are optional, and follow the format of transformers."
)


class OnnxGraph:
    """A model file with one image input. It is immutable, so copies of a backbone share it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.sessions: dict[torch.device, Any] = {}
        session = self.get_session(torch.device("cpu"))
        self.output_names = [output.name for output in session.get_outputs()]
        self.output_lengths = {length for output in session.get_outputs() for length in output.shape[1:]}
        self.image_metadata = _read_image_metadata(session, file)
        image, *other_inputs = session.get_inputs()
        shape = [side if isinstance(side, int) and side > 0 else None for side in image.shape]
        self.input_name, self.dtype = (
            image.name,
            INPUT_DTYPES.get(image.type.removeprefix("tensor(").removesuffix(")")),
        )
        self.channels_last = len(shape) == 4 and shape[1] != 3 and shape[3] == 3
        is_rgb_batch = len(shape) == 4 and (self.channels_last or shape[1] in (3, None))
        if other_inputs or self.dtype is None or not is_rgb_batch:
            signature = ", ".join(
                f"{entry.name} {entry.type} {entry.shape}" for entry in session.get_inputs()
            )
            raise ModelError(f"{file} takes {signature}. Export it with one input: a batch of RGB images.")
        self.batch_size = shape[0]
        self.sides = shape[1:3] if self.channels_last else shape[2:]

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def get_session(self, device: torch.device) -> Any:
        """Return the cached inference session for `device`."""
        try:
            import onnxruntime
        except ImportError as error:
            raise ModelError(
                'onnx: backbones need ONNX Runtime: pip install "ppap-framework[onnx]"'
            ) from error
        if device not in self.sessions:
            providers: list[Any] = ["CPUExecutionProvider"]
            if device.type != "cpu":
                available = [name for name in GPU_PROVIDERS if name in onnxruntime.get_available_providers()]
                if device.type != "cuda" or not available:
                    advice = " Install onnxruntime-gpu in place of onnxruntime." * (device.type == "cuda")
                    emit_warning(f"{self.file.name} runs on the CPU: no provider serves {device}.{advice}")
                    return self.sessions.setdefault(device, self.sessions[torch.device("cpu")])
                providers.insert(0, (available[0], {"device_id": device.index}))
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            # Threads that spin while idle would take cores from the prior.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            self.sessions[device] = onnxruntime.InferenceSession(self.file, options, providers)
        return self.sessions[device]

    def __call__(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return outputs by name for (batch, 3, H, W) inputs, in any batch size and layout."""
        session, results = self.get_session(pixels.device), []
        # On a CPU one image at a time is fastest, as its activations stay in the cache.
        is_on_gpu = session.get_providers()[0] in GPU_PROVIDERS
        batch_size = self.batch_size or (len(pixels) if is_on_gpu else 1)
        for batch in pixels.cpu().split(batch_size):
            padded = batch[torch.arange(batch_size) % len(batch)]
            padded = padded.permute(0, 2, 3, 1) if self.channels_last else padded
            outputs = session.run(None, {self.input_name: np.ascontiguousarray(padded.numpy(), self.dtype)})
            results.append([_add_batch_axis(output, batch_size)[: len(batch)] for output in outputs])
        outputs_by_name = {}
        for name, chunks in zip(self.output_names, zip(*results, strict=True), strict=True):
            if len({chunk.shape[1:] for chunk in chunks}) == 1:  # a list of detections varies in length
                outputs_by_name[name] = self._to_channels_first(torch.cat(chunks).to(pixels.device), pixels)
        return outputs_by_name

    def _to_channels_first(self, output: Tensor, pixels: Tensor) -> Tensor:
        """Find a map's spatial axes by the input's aspect ratio. In a tie, use the input's layout."""
        if output.ndim != 4 or not output.numel() or output.shape[2:] == (1, 1):
            return output
        aspect = pixels.shape[2] / pixels.shape[3]
        nhwc_error = abs(math.log(output.shape[1] / output.shape[2] / aspect))
        nchw_error = abs(math.log(output.shape[2] / output.shape[3] / aspect))
        is_nhwc = nhwc_error < nchw_error or (nhwc_error == nchw_error and self.channels_last)
        return output.permute(0, 3, 1, 2) if is_nhwc else output


def _read_image_metadata(session: Any, file: Path) -> dict[str, str]:
    """Return the model's lowercase values for the keys of `IMAGE_METADATA` that it declares."""
    metadata = {key.lower(): value for key, value in session.get_modelmeta().custom_metadata_map.items()}
    declared = {key: metadata[key.lower()].lower() for key in IMAGE_METADATA if key.lower() in metadata}
    for key, value in declared.items():
        if value not in IMAGE_METADATA[key]:
            raise ModelError(f"{file} declares {key}={value}. Supported: {', '.join(IMAGE_METADATA[key])}.")
    return declared


def _add_batch_axis(output: Any, batch_size: int) -> Tensor:
    """Add the batch axis, which a single-image model may omit."""
    tensor = torch.as_tensor(output)
    return tensor if tensor.shape[:1] == (batch_size,) else tensor[None]


class OnnxBackbone(ImageProcessorBackbone):
    """An ONNX model, with an optional transformers config and image processor."""

    differentiable = False

    def __init__(self, reference: str) -> None:
        super().__init__()
        file = _find_model_file(Path(reference).expanduser().absolute())
        self.reference = f"onnx:{file}"
        # A hub repository keeps its exports in onnx/, below its config files.
        has_config = any((file.parent / name).is_file() for name in (CONFIG_FILE, PROCESSOR_FILE))
        directory = file.parent.parent if file.parent.name == "onnx" and not has_config else file.parent
        with explain_load_errors("onnx", str(file), FILE_ADVICE):
            self.graph = OnnxGraph(file)
            config, settings = _read_json(directory / CONFIG_FILE), _read_json(directory / PROCESSOR_FILE)
            self.read_config(config, self.graph.output_lengths)
            self.processor: Any = None
            if settings:
                processor = _load_processor(directory, config, settings)
                if self.graph.dtype == np.uint8:  # a uint8 model rescales internally
                    processor.do_rescale = processor.do_normalize = False
                self.set_processor(processor, settings)
            self.digest = _compute_digest(file, config, settings)
        if any(self.graph.sides):
            self.resizable, self.square = False, True
            self.size = self.size or min(filter(None, self.graph.sides))
            self.own_size = self.size
        if not settings and "Image.NominalPixelRange" not in self.graph.image_metadata:
            value_range = "0 to 255" if self.graph.dtype == np.uint8 else "0 to 1"
            emit_warning(
                f"{file.name} has no {PROCESSOR_FILE} and declares no Image.NominalPixelRange, so its input "
                f"is from {value_range}."
            )

    def identity(self) -> str:
        return self.digest

    def preprocess(self, rgb: Tensor) -> Tensor:
        rgb, metadata = rgb.detach(), self.graph.image_metadata
        if metadata.get("Image.ColorSpaceGamma") == "linear":
            rgb = torch.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
        if self.processor is not None:
            pixels = super().preprocess(rgb)
        else:
            pixels = self.resize_input(rgb) if self.resizable else rgb
        height, width = (
            fixed or side for fixed, side in zip(self.graph.sides, pixels.shape[2:], strict=True)
        )
        pixels = resize_batch(pixels, (height, width))
        is_flipped = self.own_processing and getattr(self.processor, "do_flip_channel_order", False)
        if metadata.get("Image.BitmapPixelFormat") == "bgr8" and not is_flipped:
            pixels = pixels.flip(1)
        is_uint8 = self.graph.dtype == np.uint8
        if self.processor is not None:
            if not is_uint8 and self._is_scaled_by_processor():
                return pixels
            pixels = pixels / 255 if is_uint8 else pixels
        default_range = (0, 255) if is_uint8 else (0, 1)
        black, white = PIXEL_RANGES.get(metadata.get("Image.NominalPixelRange", ""), default_range)
        if is_uint8:
            return quantize_to_uint8(black / 255 + (white - black) / 255 * pixels)
        return black + (white - black) * pixels

    def _is_scaled_by_processor(self) -> bool:
        """Whether the processor's settings specify a value range, which then overrides the metadata."""
        keys = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_processor_type")
        return any(key in self.settings for key in keys) or bool(self.processor.do_normalize)

    def forward(self, rgb: Tensor) -> Tensor | dict[str, Tensor]:
        outputs = self.graph(self.preprocess(rgb))
        if self.aligned and self.processor is not None:
            for name, output in outputs.items():
                if output.ndim in (3, 4):
                    outputs[name] = self.remove_padding(output, rgb)
        is_single = len(outputs) == len(self.graph.output_names) == 1 and self.part is None
        return outputs[self.graph.output_names[0]] if is_single else outputs


def _find_model_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise ModelError(f"There is no file or directory {path}. onnx: takes a model on disk.")
    matches = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
    candidates = [file for file in matches if file.name == "model.onnx"] or matches
    if len(candidates) != 1:
        names = ", ".join(file.name for file in matches) or "no .onnx file"
        raise ModelError(f"{path} holds {names}. Name the model's file, as in onnx:DIRECTORY/FILE.")
    return candidates[0]


def _read_json(file: Path) -> dict[str, Any]:
    with explain_load_errors("onnx", str(file), "It must hold a JSON object."):
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _load_processor(directory: Path, config: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Load the declared processor class, or else a generic one that applies only `settings`."""
    import transformers

    if {"image_processor_type", "feature_extractor_type"} & set(settings) or "model_type" in config:
        return transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    implied = {"do_resize": "size" in settings, "do_normalize": "image_mean" in settings}
    processor = transformers.ViTImageProcessor.from_dict(implied | settings)
    for key, value in settings.items():
        if key.startswith("do_") and value and not hasattr(type(processor), key):
            raise ModelError(f"{directory / PROCESSOR_FILE} sets {key}, so it needs an image_processor_type.")
    return processor


def _compute_digest(file: Path, *configs: dict[str, Any]) -> str:
    """Hash the model, its external weight files and its settings."""
    model = file.read_bytes()
    digest = hashlib.sha256(model)
    # Protobuf writes a location as this key, a tag, a length, and the name.
    matches = re.finditer(rb"\x0a\x08location\x12([\x01-\x7f])", model)
    for name in sorted({model[match.end() : match.end() + match[1][0]] for match in matches}):
        if (data_file := file.parent / os.fsdecode(name)).is_file():
            with data_file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    digest.update(json.dumps(configs, sort_keys=True).encode())
    return digest.hexdigest()[:20]
