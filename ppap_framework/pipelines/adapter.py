"""The parts of a diffusers pipeline that can be read without running it."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..contracts.prior import BasePrior
from ..errors import ModelError
from ..priors.activations import unwrap_compiled
from ..priors.parameterization import infer_parameterization
from .denoiser_call import DenoiserCall
from .image_tokens import ImageTokenSelector
from .modular import check_components, is_modular
from .token_layout import Layout

DENOISER_NAMES = ("unet", "transformer", "decoder", "prior")


class PipelineAdapter(BasePrior):
    """Gives the pipeline hook a pipeline's denoiser, VAE and tensor layout. `Pipeline` completes it."""

    denoiser: Any

    def __init__(self, pipeline: Any) -> None:
        if not (callable(pipeline) and hasattr(pipeline, "components") and hasattr(pipeline, "scheduler")):
            raise ModelError(
                f"A {type(pipeline).__name__} is not a diffusers pipeline with a scheduler. "
                "For a plain network, pass ppap.Denoiser(net, scheduler, shape=(C, H, W))."
            )
        check_components(pipeline)
        self.pipeline = pipeline
        name = pipeline._pretrained_model_name_or_path if is_modular(pipeline) else pipeline.name_or_path
        self.name = name and str(name)
        self.denoiser = self.find_denoiser()
        self.schedule = infer_parameterization(pipeline.scheduler).schedule
        self.vae: Any = next((network for network in self.networks() if hasattr(network, "decode")), None)
        if self.vae is not None:
            self.encoder = getattr(self.vae, "encoder", self.vae)
            config: Any = self.vae.config
            self.latent_scale = config.get("scaling_factor") or 1.0

    def find_denoiser(self) -> nn.Module:
        """Return the component that predicts the noise."""
        for name in DENOISER_NAMES:
            if isinstance(component := self.pipeline.components.get(name), nn.Module):
                return component
        raise ModelError(
            f"{type(self.pipeline).__name__} has no denoiser named {' or '.join(DENOISER_NAMES)}."
        )

    def layout(self, sample: Tensor, aspect: float) -> Layout:
        """Describe how the scheduler's samples map to a (batch, C, H, W) grid.

        Args:
            sample: A sample as the scheduler gets it.
            aspect: The image's height over its width, or NaN if the denoiser's arguments do not give it.
        """
        config = self.vae.config if self.vae is not None else {}
        return Layout.from_sample(sample, config.get("latent_channels") or config.get("z_dim"), aspect)

    def networks(self) -> list[nn.Module]:
        return [
            component for component in self.pipeline.components.values() if isinstance(component, nn.Module)
        ]

    @cached_property
    def _sample_parameter(self) -> str:
        return list(inspect.signature(type(unwrap_compiled(self.denoiser)).forward).parameters)[1]

    def create_call(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DenoiserCall:
        return DenoiserCall(forward, args, kwargs, self._sample_parameter)

    def create_token_selector(self, layout: Layout) -> ImageTokenSelector | None:
        """Return None if the denoiser declares no patch size, or a subclass overrides `feature_map`."""
        config = getattr(self.denoiser, "config", {})
        patch = layout.patch or config.get("patch_size") or config.get("all_patch_size")
        patch = patch[-1] if isinstance(patch, list | tuple) else patch
        if not patch or type(self).feature_map is not BasePrior.feature_map:
            return None
        return ImageTokenSelector(self.denoiser, (layout.shape[1] // patch, layout.shape[2] // patch))
