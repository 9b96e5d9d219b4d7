"""Convert a pixel prior exactly to a v-prediction, flow or latent model in a diffusers pipeline."""

from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from ppap_framework import Prior
from ppap_framework.noise import Level


class OrthogonalVAE(diffusers.ModelMixin, ConfigMixin):
    """A pixel unshuffle followed by an orthogonal channel rotation, which preserves white noise."""

    config_name = "config.json"

    def __init__(self, fold: int, seed: int = 0) -> None:
        super().__init__()
        self.register_to_config(scaling_factor=0.5, block_out_channels=[1] * fold)
        self.fold, self.encoder = (
            fold,
            nn.Conv2d(3 * fold**2, 3 * fold**2, 1, bias=False).requires_grad_(False),
        )
        nn.init.orthogonal_(self.encoder.weight, generator=torch.Generator().manual_seed(seed))

    def to_latents(self, pixels: Tensor) -> Tensor:
        return self.encoder(F.pixel_unshuffle(pixels, self.fold))

    def to_pixels(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(F.conv_transpose2d(latents, self.encoder.weight), self.fold)

    def encode(self, pixels: Tensor, return_dict: bool = False) -> tuple[Tensor]:
        return (self.to_latents(pixels) * 2,)

    def decode(self, latents: Tensor, return_dict: bool = True) -> Any:
        pixels = self.to_pixels(latents / 2)
        return SimpleNamespace(sample=pixels) if return_dict else (pixels,)


class ReparameterizedUNet(diffusers.ModelMixin, ConfigMixin):
    """Registers the prior's modules under their original names, so that its readouts still apply."""

    config_name = "config.json"

    def __init__(self, prior: Prior, prediction: str, vae: OrthogonalVAE | None) -> None:
        super().__init__()
        self.parts = prior, prediction, vae
        for name, part in [*prior.denoiser.named_parameters(recurse=False), *prior.denoiser.named_children()]:
            setattr(self, name, part)
        fold = vae.fold if vae else 1
        self.register_to_config(
            sample_size=prior.shape[1] // fold, in_channels=3 * fold**2, out_channels=3 * fold**2
        )

    def forward(self, sample: Tensor, timestep: Any, return_dict: bool = True) -> Any:
        prior, prediction, vae = self.parts
        t, x = float(torch.as_tensor(timestep).flatten()[0]), sample
        if prediction == "flow_prediction":
            level = Level.from_scales(1 - t / 1000, t / 1000)
            x = sample * (level.alpha + level.sigma)
        else:
            level = Level(float(prior.schedule.log_snr([t])[0]))
        clamped_level = Level(max(level.log_snr, prior.schedule.table[-1]))
        x0 = prior.predict(vae.to_pixels(x) if vae else x, clamped_level, None).x0
        x0 = x0.clamp(-prior.clip, prior.clip) if prior.clip else x0
        a, b = level.get_x0_coefficients(prediction)
        output = ((vae.to_latents(x0) if vae else x0) - a * x) / b
        return UNet2DOutput(output) if return_dict else (output,)


def reparameterize_prior(
    prior: Prior, prediction: str = "epsilon", fold: int | None = None, scheduler: Any = None
) -> Any:
    """Wrap a pixel prior in a diffusers pipeline with another parameterization.

    Args:
        prior: The prior to wrap.
        prediction: "epsilon", "v_prediction" or "flow_prediction".
        fold: The downscaling factor of the latent space, or None for pixel space.
        scheduler: Defaults to DDIM, or to flow-matching Euler for "flow_prediction".

    Returns:
        A DDPMPipeline, or an LDMPipeline if `fold` is given.
    """
    if scheduler is None and prediction == "flow_prediction":
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler = scheduler or diffusers.DDIMScheduler(prediction_type=prediction, clip_sample=False)
    vae = OrthogonalVAE(fold) if fold else None
    unet = ReparameterizedUNet(prior, prediction, vae)
    pipe = diffusers.LDMPipeline(vae, unet, scheduler) if vae else diffusers.DDPMPipeline(unet, scheduler)
    pipe.set_progress_bar_config(disable=True)
    return pipe
