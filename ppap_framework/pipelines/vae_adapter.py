"""A pipeline's VAE, with the map from samples to VAE latents fitted on one pipeline call."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ModelError
from ..patching import upcast_to_float32
from ..priors.activations import retain_weights_in_graph

MIN_CORRELATION = 0.99
"""Each latent channel must be this close to an affine function of one sample channel."""


class VAEAdapter:
    """Pipelines scale, shift and permute the channels of each token before they decode a sample.

    Args:
        vae: The pipeline's autoencoder.
        sample: A finished sample, (1, C, H, W).
        latents: What the pipeline passed to `vae.decode` for that sample.
        decode_options: The keyword arguments of that call.
        patch: The number of latents along the side of a token.
    """

    def __init__(
        self, vae: Any, sample: Tensor, latents: Tensor, decode_options: Mapping[str, Any], patch: int
    ) -> None:
        self.vae = vae
        self.decode_options = {**decode_options, "return_dict": False}
        self.has_frame_axis = latents.ndim == 5
        latents = self._remove_frame_axis(latents)
        self.sample_patch = patch
        self.latent_patch = patch * latents.shape[-1] // sample.shape[-1]
        error = ModelError("This pipeline's VAE input is not an affine function of its samples.")
        if sample.numel() != latents.numel() or not self.latent_patch:
            raise error
        source = F.pixel_unshuffle(sample.cpu().double(), self.sample_patch)[0].flatten(1)
        target = F.pixel_unshuffle(latents.cpu().double(), self.latent_patch)[0].flatten(1)
        centered_source = source - source.mean(1, keepdim=True)
        centered_target = target - target.mean(1, keepdim=True)
        correlations = (F.normalize(centered_target) @ F.normalize(centered_source).T).abs()
        if correlations.amax(1).min() < MIN_CORRELATION:
            raise error
        is_identity = correlations.diag().min() > MIN_CORRELATION
        self.permutation = torch.arange(len(source)) if is_identity else correlations.argmax(1)
        permuted = centered_source[self.permutation]
        scale = (centered_target * permuted).sum(1) / permuted.square().sum(1)
        shift = target.mean(1) - scale * source[self.permutation].mean(1)
        self.scale = scale.float().view(-1, 1, 1)
        self.shift = shift.float().view(-1, 1, 1)

    def _remove_frame_axis(self, values: Tensor) -> Tensor:
        return values[:, :, 0] if self.has_frame_axis else values

    def _call_vae(self, method: str, values: Tensor, **options: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(retain_weights_in_graph())
            if self.vae.dtype == torch.float16 and self.vae.config.get("force_upcast"):
                stack.enter_context(upcast_to_float32([self.vae]))
                stack.enter_context(torch.autocast(values.device.type, enabled=False))
            values = values[:, :, None] if self.has_frame_axis else values
            return getattr(self.vae, method)(values.to(self.vae.dtype), **options)[0]

    def decode(self, samples: Tensor) -> Tensor:
        """Convert samples, (batch, C, H, W), to pixels in [-1, 1]."""
        tokens = F.pixel_unshuffle(samples, self.sample_patch)[:, self.permutation.to(samples.device)]
        latents = F.pixel_shuffle(tokens * self.scale.to(tokens) + self.shift.to(tokens), self.latent_patch)
        return self._remove_frame_axis(self._call_vae("decode", latents, **self.decode_options).float())

    def encode(self, pixels: Tensor) -> Tensor:
        """Convert pixels in [-1, 1] to samples, using the mode of the VAE's posterior."""
        posterior = self._call_vae("encode", pixels, return_dict=False)
        latents = (posterior if isinstance(posterior, Tensor) else posterior.mode()).float()
        tokens = F.pixel_unshuffle(self._remove_frame_axis(latents), self.latent_patch)
        tokens = (tokens - self.shift.to(tokens)) / self.scale.to(tokens)
        return F.pixel_shuffle(tokens[:, self.permutation.argsort().to(tokens.device)], self.sample_patch)
