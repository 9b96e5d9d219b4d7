"""`adm:FILE`: an unconditional ADM (Dhariwal and Nichol, 2021), such as 256x256_diffusion_uncond.pt."""

from pathlib import Path

from diffusers import DDPMPipeline, DDPMScheduler

from ppap_framework import ModelError
from ppap_framework.contracts.prior import BasePrior

from .openai_unet import convert_unet, load_checkpoint
from .pipelines import wrap_pipeline


def load(file: str) -> BasePrior:
    """Load the ADM checkpoint at the path `file`, with a linear noise schedule."""
    state_dict = load_checkpoint(file)
    if "padding_embedding" in state_dict:
        raise ModelError(f"{file} is a GLIDE checkpoint. Pass it as glide:FILE.")
    unet = convert_unet(state_dict)
    variance_type = "learned_range" if unet.config.out_channels == 6 else "fixed_large"
    prior = wrap_pipeline(DDPMPipeline(unet, DDPMScheduler(variance_type=variance_type)))
    prior.reference = f"adm:{Path(file).expanduser().resolve()}"
    return prior
