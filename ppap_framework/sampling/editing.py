"""Editing: sampling starts from a noised image (SDEdit), and a mask limits it to a region (inpainting)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..contracts.prior import BasePrior
from ..contracts.transforms import pool_features
from ..errors import InputError, NumericalError, PluginError
from ..files import fingerprint
from ..files.images import Size, check_image_file, files_under, photo, read_weight_mask, resize_batch
from ..files.raster import describe_source, read_raster
from ..hardware import Hardware
from ..noise import Level
from ..patching import use_eval_mode
from .vae import run_vae

DEFAULT_DENOISING_STRENGTH = 0.5
MAX_UPDATE_FACTOR = 1.6
MAX_LAYOUT_WEIGHT, LAYOUT_SIZE = 0.6, 4
"""Each guided step removes up to this fraction of the difference from the original, at this resolution."""


@dataclass(frozen=True)
class EncodedEdit:
    """The originals of one batch, in the prior's sample space."""

    samples: Tensor
    """(batch, C, H, W): the encoded images."""
    masks: Tensor | None
    """(batch, 1, H, W): True where a sample is repainted."""
    noise: Tensor
    """(batch, C, H, W): the same at every level, as in diffusers."""

    def add_noise(self, level: Level | None) -> Tensor:
        """Return the originals at this noise level. None means no noise."""
        return self.samples if level is None else level.alpha * self.samples + level.sigma * self.noise

    def adapt_update(self, update: Tensor, x0: Tensor, denoising_strength: float) -> Tensor:
        """Adapt a guidance update to `x0`, both (batch, C, H, W), for an edit that skips the first steps.

        The update grows to make up for the skipped steps, and the original's coarse colors are retained.
        """
        update = update * min(1 / denoising_strength, MAX_UPDATE_FACTOR)
        coarse_difference = pool_features(self.samples - x0 - update, LAYOUT_SIZE)
        layout_weight = MAX_LAYOUT_WEIGHT * (1 - denoising_strength)
        return update + layout_weight * resize_batch(coarse_difference, (x0.shape[2], x0.shape[3]))

    def restore_unmasked(self, x: Tensor, level: Level | None) -> Tensor:
        """Return `x`, (batch, C, H, W) at `level`, with the noised originals outside the masks."""
        return x if self.masks is None else x.where(self.masks, self.add_noise(level))


@dataclass(frozen=True, eq=False)
class Edit:
    """The images that a run edits. Pixels are read when a batch needs them.

    A source is a path, a PIL image, an array or a tensor. It is center-cropped and resized to the run's size.

    Args:
        images: One source, or a list, a directory or a 4-dimensional batch, assigned round-robin.
        denoising_strength: The fraction of the prior's training timesteps at which sampling starts, in
            (0, 1]. At 1 it starts from pure noise. Default: 1 with `masks`, otherwise 0.5.
        masks: In the same forms as `images`. White pixels are repainted, and the others are kept.

    Raises:
        InputError: A source is missing or is not an image, or `denoising_strength` is out of range.
    """

    images: Any
    denoising_strength: Any = None
    masks: Any = None
    image_sources: Sequence[Any] = field(init=False, repr=False)
    """`images` as a list of single sources, with absolute paths."""
    mask_sources: Sequence[Any] = field(init=False, repr=False)
    """The same for `masks`. It is empty if there are none."""

    def __post_init__(self) -> None:
        strength = self.denoising_strength
        if strength is None:
            strength = DEFAULT_DENOISING_STRENGTH if self.masks is None else 1.0
        if isinstance(strength, bool) or not isinstance(strength, Real) or not 0 < float(strength) <= 1:
            raise InputError(f"denoising_strength: expected a number in (0, 1], but got {strength!r:.60}.")
        object.__setattr__(self, "denoising_strength", float(strength))
        object.__setattr__(self, "image_sources", _list_sources(self.images, "image"))
        mask_sources = [] if self.masks is None else _list_sources(self.masks, "mask_image")
        object.__setattr__(self, "mask_sources", mask_sources)

    @property
    def source_count(self) -> int:
        """The number of images that a run needs to use every image and mask."""
        return max(len(self.image_sources), len(self.mask_sources))

    def read_images(self, indices: Sequence[int], size: Size) -> Tensor:
        """Return the originals of the run's images with these indices, (batch, 3, *size) in [0, 1]."""
        return _read_round_robin(self.image_sources, indices, size, photo)

    def read_masks(self, indices: Sequence[int], size: Size) -> Tensor | None:
        """Return their masks, (batch, 1, *size) and True where repainted, or None if there are none."""
        return _read_round_robin(self.mask_sources, indices, size, _read_mask) if self.mask_sources else None

    def hash_inputs(self, indices: Sequence[int]) -> list[Any]:
        """Return, for each index, JSON that identifies the strength and the content of its image and mask."""
        columns = [
            fingerprint.hash_content([sources[index % len(sources)] for index in indices])
            for sources in (self.image_sources, self.mask_sources)
            if sources
        ]
        return [[self.denoising_strength, *digests] for digests in zip(*columns, strict=True)]

    def encode_batch(
        self, prior: BasePrior, hardware: Hardware, size: Size, indices: Sequence[int], noise: Tensor
    ) -> EncodedEdit:
        """Encode the originals with these indices at the image size `size`. `noise` is (batch, C, H, W)."""
        samples = _encode_images(prior, self.read_images(indices, size), hardware)
        masks = self.read_masks(indices, size)
        if masks is not None:  # a latent is repainted if any of its pixels is
            masks = F.adaptive_max_pool2d(masks.float(), samples.shape[2:]).bool().to(samples.device)
        return EncodedEdit(samples, masks, noise.to(samples.device))

    def restore_unmasked_pixels(self, rgb: Tensor, indices: Sequence[int]) -> Tensor:
        """Copy the originals' pixels outside the masks to `rgb`, (batch, 3, H, W), since a VAE is lossy."""
        size = (rgb.shape[2], rgb.shape[3])
        masks = self.read_masks(indices, size)
        if masks is None:
            return rgb
        return rgb.where(masks.to(rgb.device), self.read_images(indices, size).to(rgb))

    def check_prior(self, prior: BasePrior, hardware: Hardware, size: Size | None) -> None:
        """Raise a `PPAPError` unless the first image and mask can be read, and the prior can encode them."""
        image_size, expected_shape = prior.get_image_size(size), (1, *prior.get_sample_shape(size))
        self.read_masks([0], image_size)
        samples = _encode_images(prior, self.read_images([0], image_size), hardware)
        name = type(prior).__name__
        if samples.shape != expected_shape:
            raise PluginError(
                f"{name} cannot edit: `encode` returns {tuple(samples.shape)}, not {expected_shape}."
            )
        if type(prior).encode is BasePrior.encode:
            with torch.no_grad():
                round_trip = prior.encode(prior.decode(samples))
            if not torch.allclose(round_trip, samples, atol=1e-2):
                raise InputError(f"{name} cannot encode RGB images: it defines `decode`, but not `encode`.")


def _list_sources(value: Any, parameter: str) -> list[Any]:
    if isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 4):
        if not len(value):
            raise InputError(f"{parameter}: expected at least one image, but got an empty list.")
        return [source for item in value for source in _list_sources(item, parameter)]
    if isinstance(value, str | PathLike) and str(value):
        path = Path(value).expanduser().absolute()
        paths = files_under(path) if path.is_dir() else [path]
        for file in paths:
            check_image_file(file)
        return paths
    if isinstance(value, Tensor | np.ndarray):
        read_raster(value, (1, 1))
    elif not isinstance(value, Image.Image):
        raise InputError(
            f"{parameter}: expected a path, a PIL image, an array or a tensor, but got {value!r:.60}."
        )
    return [value]


def _read_round_robin(sources: Sequence[Any], indices: Sequence[int], size: Size, read_source: Any) -> Tensor:
    positions = [index % len(sources) for index in indices]
    values = {position: read_source(sources[position], size) for position in set(positions)}
    return torch.stack([values[position] for position in positions])


def _read_mask(source: Any, size: Size) -> Tensor:
    mask = read_weight_mask(source, size) >= 0.5
    if not mask.any():
        raise InputError(f"mask_image ({describe_source(source)}) has no white pixel at the size {size}.")
    return mask


@torch.no_grad()
def _encode_images(prior: BasePrior, rgb: Tensor, hardware: Hardware) -> Tensor:
    with use_eval_mode(prior.networks()):
        samples = run_vae(prior.encode, rgb, prior, hardware)
    if not samples.isfinite().all():
        raise NumericalError(
            'The prior\'s encoder returned values that are not finite. Set precision="fp32".'
        )
    return samples
