"""The latent space and base model of a prior, which determine whether experts are compatible with it."""

from typing import Any

from pydantic import Field

from ..config import MAX_SIDE, Section, Side, validate_settings
from ..errors import ModelError
from ..files import fingerprint
from .prior import BasePrior


class LatentSpec(Section):
    """Identifies a prior up to fine-tuning.

    Attributes:
        shape: The (channels, height, width) of a sample.
        downscale: The ratio of image side to sample side.
        latent_scale: The scaling factor of the latents.
        encoder: `fingerprint.sample_weights` of the VAE encoder; empty for a pixel-space prior.
        denoiser: `fingerprint.sample_weights` of the denoiser.
    """

    shape: tuple[Side, Side, Side]
    downscale: int = Field(ge=1, le=256)
    latent_scale: float
    encoder: tuple[float, ...]
    denoiser: tuple[float, ...]

    def model_post_init(self, context: Any) -> None:
        if max(self.image_size) > MAX_SIDE or self.shape[0] > 1024:
            raise ValueError(f"the limits are {MAX_SIDE} pixels on a side and 1,024 channels")

    @classmethod
    def from_prior(cls, prior: BasePrior, size: tuple[int, int] | None = None) -> "LatentSpec":
        """Describe a prior.

        Args:
            prior: The prior, which may be quantized or offloaded.
            size: The (height, width) of its images, or None for its default size.

        Returns:
            The description that manifests store.

        Raises:
            InputError: The image size or the channel count exceeds its limit.
        """
        values = {
            "shape": prior.get_sample_shape(size),
            "downscale": prior.downscale,
            "latent_scale": prior.latent_scale,
            "encoder": fingerprint.sample_weights(prior.encoder),
            "denoiser": fingerprint.sample_weights(prior.denoiser),
        }
        return validate_settings(cls, values)

    @property
    def is_latent(self) -> bool:
        """Whether samples are latents rather than RGB images."""
        return bool(self.encoder) or self.downscale > 1 or self.shape[0] != 3

    @property
    def image_size(self) -> tuple[int, int]:
        """The (height, width) of a decoded image."""
        return self.shape[1] * self.downscale, self.shape[2] * self.downscale

    def require_compatible(
        self, prior: BasePrior, features: bool, what: str = "These experts were trained"
    ) -> None:
        """Check compatibility with `prior` from its weights, without running it.

        Args:
            prior: The prior to use.
            features: Whether denoiser features are used, which requires the same base denoiser.
            what: The start of the error message.

        Raises:
            ModelError: `prior` has another latent space or, with `features`, another base denoiser.
        """
        encoder = fingerprint.sample_weights(prior.encoder)
        denoiser = fingerprint.sample_weights(prior.denoiser)
        is_same_denoiser = fingerprint.is_same_base_model(self.denoiser, denoiser)
        is_same_encoder = fingerprint.is_same_base_model(self.encoder, encoder)
        is_same_encoder &= round(self.latent_scale, 4) == round(prior.latent_scale, 4)
        # The denoiser determines the latent space, so its VAE may be replaced, as by AutoencoderTiny.
        if not is_same_encoder and not (is_same_denoiser and self.denoiser and self.encoder and encoder):
            raise _create_latent_space_error(what)
        if features and not is_same_denoiser:
            raise ModelError(
                f"{what} on the features of another denoiser; this prior is not that model or a "
                "fine-tune of it. Train for this prior."
            )

    def require_channels(self, channels: int, what: str = "These experts were trained") -> None:
        """Raise `ModelError`, with a message that starts with `what`, unless samples have `channels`."""
        if channels != self.shape[0]:
            raise _create_latent_space_error(what)


def _create_latent_space_error(what: str) -> ModelError:
    return ModelError(f"{what} in another latent space than this prior's. Train for this prior.")
