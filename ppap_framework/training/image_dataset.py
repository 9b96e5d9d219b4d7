"""The unlabeled training dataset on disk, in shards. docs/architecture.md describes the format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from .. import progress
from ..config import MAX_DATASET_IMAGES, Section
from ..contracts.latents import LatentSpec
from ..errors import FormatError
from ..files import cache, storage
from ..files.images import quantize_to_uint8
from ..hardware import Hardware
from ..models.sources import Source
from ..records import read_record

FORMAT = 2
DATASET_RECORD_FILE = "set.json"
SPAN_BYTES = 8
"""Size of the quantization parameters of one channel: its minimum and its range, in float32."""


def quantize_features(name: str, features: Tensor) -> dict[str, Tensor]:
    """Quantize each channel of each image to 8 bits. The error is far below the noise that training adds.

    Args:
        name: Key of the quantized tensor.
        features: Shape (batch, C, h, w).

    Returns:
        CPU tensors: the uint8 values under `name`, and the minimum and range of each channel under
        `{name}/span`, with shape (batch, C, 2, 1).
    """
    minimum, maximum = features.float().flatten(2).aminmax(dim=2)
    span = torch.stack([minimum, maximum - minimum], 2)[..., None]
    normalized = (features - span[:, :, :1]) / span[:, :, 1:].clamp_min(1e-30)
    return {name: quantize_to_uint8(normalized).cpu(), f"{name}/span": span.cpu()}


def dequantize_features(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Invert `quantize_features`, returning float32 features of shape (batch, C, h, w)."""
    span = tensors.get(f"{name}/span")
    if span is None:  # format 1 stores unquantized float16
        return tensors[name].float()
    return torch.addcmul(span[:, :, :1], tensors[name].float(), span[:, :, 1:] / 255)


class DatasetRecord(Section):
    """The contents of set.json."""

    format: int = FORMAT
    id: str = Field(pattern="^[0-9a-f]{20}$")
    """Digest of everything that determines the images, except their count."""
    images: int = Field(ge=1, le=MAX_DATASET_IMAGES)
    shard: int = Field(ge=1)
    """Number of images per shard."""
    prior: Source
    space: LatentSpec
    taps: dict[str, int]
    """Channel count of each denoiser layer whose features are stored."""
    levels: tuple[float, ...]
    """Log SNR of each step at which features are stored."""
    feature_size: int | None = None
    """Longest side of the stored feature maps."""


@dataclass(frozen=True)
class ImageDataset:
    """A sharded training dataset, as returned by `ppap.generate`. Iterating yields (C, H, W) samples."""

    directory: Path
    record: DatasetRecord

    @classmethod
    def open(cls, directory: Path) -> "ImageDataset":
        """Open the dataset saved in `directory`. Raises `FormatError` if a shard is missing."""
        dataset = cls(directory, read_record(directory / DATASET_RECORD_FILE, DatasetRecord, FORMAT))
        if missing_shards := dataset.find_missing_shards("images"):
            path = dataset.get_shard_path("images", missing_shards[0])
            raise FormatError(f"{path} is missing. Repeat the `generate` command to complete the dataset.")
        return dataset

    def __len__(self) -> int:
        return self.record.images

    def __iter__(self) -> Iterator[Tensor]:
        for shard in self.shards:
            yield from self.read_samples(shard).float()

    @property
    def shards(self) -> list[range]:
        """The image indices of each shard."""
        size = self.record.shard
        return [range(start, min(start + size, len(self))) for start in range(0, len(self), size)]

    def get_shard_path(self, subdirectory: str, shard: range) -> Path:
        """Return the path of a shard. `subdirectory` is `images` or `labels-{key}`."""
        return self.directory / subdirectory / f"{shard.start:08d}-{shard.stop:08d}.safetensors"

    def find_missing_shards(self, subdirectory: str, shards: Sequence[range] | None = None) -> list[range]:
        """Return those of `shards` (by default all) that have no file in `subdirectory`."""
        candidates = shards or self.shards
        return [shard for shard in candidates if not self.get_shard_path(subdirectory, shard).exists()]

    def read_tensors(self, subdirectory: str, shard: range, name: str) -> dict[str, Tensor]:
        """Read the tensor `name` of a shard, with its quantization parameters if it has any."""
        path = self.get_shard_path(subdirectory, shard)
        tensors = storage.load_tensors(path, name)
        if name not in tensors or len(tensors[name]) != len(shard):
            raise FormatError(f"{path} is damaged: tensor {name} is missing or lacks its {len(shard)} rows.")
        return tensors

    def read_features(self, shard: range, name: str) -> Tensor:
        """Read stored denoiser features.

        Args:
            shard: An element of `shards`.
            name: An index into `record.levels` and a layer name, as in `2/mid_block`. The layer name `x`
                selects the noisy sample.

        Returns:
            A float32 tensor of shape (len(shard), C, h, w).
        """
        return dequantize_features(name, self.read_tensors("images", shard, name))

    def read_samples(self, shard: range) -> Tensor:
        """Read clean samples.

        Args:
            shard: An element of `shards`.

        Returns:
            Shape (len(shard), C, H, W): float32 pixels in [-1, 1], or float16 latents.
        """
        samples = self.read_tensors("images", shard, "samples")["samples"]
        return samples / 127.5 - 1 if samples.dtype == torch.uint8 else samples

    def to_storage_dtype(self, samples: Tensor) -> Tensor:
        """Convert latents to float16, and pixels in [-1, 1] to uint8."""
        return samples.half() if self.record.space.is_latent else quantize_to_uint8(samples / 2 + 0.5)

    def write_missing_shards(
        self,
        subdirectory: str,
        compute_shard: Callable[[range], Mapping[str, Tensor]],
        hardware: Hardware,
        description: str,
        shards: Sequence[range] | None = None,
    ) -> None:
        """Compute and write missing shards. Processes and concurrent runs compute each shard only once.

        Args:
            subdirectory: `images` or `labels-{key}`.
            compute_shard: Returns the tensors of a shard, each with one row per image.
            hardware: Distributes the shards over the processes.
            description: Label of the progress bar.
            shards: The shards that are required. By default, all.
        """
        local_shards = hardware.split_between_processes(shards or self.shards)
        pending = [shard for shard in local_shards if not self.get_shard_path(subdirectory, shard).exists()]
        if pending:
            with progress.create_progress_bar(sum(map(len, pending)), description, "image") as progress_bar:
                for shard in pending:
                    path = self.get_shard_path(subdirectory, shard)
                    with cache.lock_path(path):
                        if not path.exists():
                            for partial_file in path.parent.glob(f".{path.name}.*{storage.PARTIAL}"):
                                partial_file.unlink()
                            storage.write_atomically(path, storage.serialize_tensors(compute_shard(shard)))
                    progress_bar.update(len(shard))
        hardware.wait_for_everyone()
