"""Guidance along directions in an embedding space, for the likeness and text tasks.

Embeddings are centered on the training dataset. Guidance increases the projection on a direction up to a
goal, and leaves the orthogonal components unconstrained.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ppap_framework import Backbone, InputError, ModelError, Not, RelativeTask, Teacher
from ppap_framework.config import Section
from ppap_framework.contracts.backbone import get_output_members, select_output
from ppap_framework.files.fingerprint import hash_tensors

SYNTHETIC_SAMPLE_COUNT = 512
"""The number of Gaussian samples that represent the dataset's covariance in `statistics`."""
MIN_DISTINCT_IMAGES = 8
"""With fewer images, the mean would approximate one image's embedding, so it is not saved."""
MAX_LEVERAGE = 0.1
"""The largest fraction of a saved principal component's variance that one image may contribute."""
MAX_EXCLUSIONS = 16
EMBEDDING_KEYS = ("image_embeds", "pooler_output", "last_hidden_state")
"""The keys of a transformers encoder's embedding, in order of preference."""


class EmbeddingOptions(Section):
    reach: float = Field(default=2.5, gt=0, allow_inf_nan=False)
    """The maximum distance of a goal from the dataset's mean, in standard deviations along its direction."""
    avoid: float = Field(default=0.0, allow_inf_nan=False)
    """The maximum projection on a direction that a `Not` excludes, in the same units."""
    tolerance: float = Field(default=0.5, ge=0, allow_inf_nan=False)
    """The largest distance from the goal, in the same units, that counts as satisfied."""


@dataclass(frozen=True)
class EmbeddingDirection:
    """The direction and distance from the dataset's mean embedding to a target."""

    direction: Tensor
    distance: float
    """The target's projection on `direction`, in the units of an output."""
    caption: str
    thumbnail: Tensor | None = None


class EmbeddingTask(RelativeTask):
    """`statistics` holds the dataset's mean embedding, then centered rows that have its covariance.

    A target has rows (w, goal), each asking that output . w >= goal. Rows of zeros pad it to one shape.
    """

    metric = "cosine similarity"
    Options = EmbeddingOptions

    @abstractmethod
    def compute_direction(self, value: Any, teacher: Teacher) -> EmbeddingDirection:
        """Compute the direction of one target, or of one member of a `Not`."""

    def prepare(self, backbone: Backbone, example: Any) -> None:
        self._previews: dict[str, Tensor | str] = {}
        """The caption or thumbnail of each target, by the hash of its tensor."""
        if make_embedding := getattr(backbone, "make_embedding", None):
            make_embedding()
        if self.read(example).shape[1] < 2:
            raise ModelError(f"The {self.name} task needs a backbone that gives a vector for each image.")

    def read(self, output: Any) -> Tensor:
        """Return (batch, D) unit vectors: the first token of a sequence, or the mean of a feature map."""
        members = get_output_members(output)
        key = next((key for key in EMBEDDING_KEYS if members.get(key) is not None), None)
        features = select_output(output, key).float()
        if features.ndim == 3:
            features = features[:, 0]
        elif features.ndim == 4:
            features = features.mean((2, 3))
        return F.normalize(features.reshape(len(features), -1), dim=1)

    def calibrate(self, outputs: Tensor) -> Tensor:
        """Summarize embeddings without storing any of them, because experts are shared.

        Args:
            outputs: (N, D) unit embeddings of the training images.

        Returns:
            (1 + SYNTHETIC_SAMPLE_COUNT, D): the mean, then samples of a centered Gaussian. Its covariance
            has the principal components that no single image dominates, and is isotropic elsewhere.
        """
        embeddings = outputs.cpu().float().unique(dim=0)
        image_count, dimension = embeddings.shape
        has_enough_images = image_count >= MIN_DISTINCT_IMAGES
        mean = embeddings.mean(0, keepdim=True) if has_enough_images else torch.zeros(1, dimension)
        centered = embeddings - mean
        loadings, singular_values, components = torch.linalg.svd(centered, full_matrices=False)
        is_aggregate = loadings.square().amax(0) <= MAX_LEVERAGE
        stds = singular_values / math.sqrt(image_count)
        factors = (stds[:, None] * components)[is_aggregate]
        residual_std = (stds[~is_aggregate].square().sum() / dimension).sqrt()
        generator = torch.Generator().manual_seed(0)
        residuals = residual_std * torch.randn(SYNTHETIC_SAMPLE_COUNT, dimension, generator=generator)
        coefficients = torch.randn(SYNTHETIC_SAMPLE_COUNT, len(factors), generator=generator)
        return torch.cat([mean, coefficients @ factors + residuals]).to(outputs.device)

    def standardise(self, output: Tensor, statistics: Tensor) -> Tensor:
        return (output - statistics[0].to(output)) / _compute_rms(statistics)

    def _build_constraints(self, directions: Tensor, distances: Tensor) -> Tensor:
        """Return rows (w, goal) in standard deviations along each direction, limited to `reach`."""
        directions = F.normalize(directions, dim=1)
        stds = torch.ones_like(distances)
        if self.statistics is not None:
            samples = self.statistics[1:].to(directions) / _compute_rms(self.statistics)
            stds = (samples @ directions.T).square().mean(0).sqrt().clamp_min(1e-3)
        goals = (distances / stds).clamp_max(self.options.reach)
        return torch.cat([directions / stds[:, None], goals[:, None]], 1)

    def make_target(self, value: Any, teacher: Teacher) -> Tensor:
        values = value.names if isinstance(value, Not) else [value]
        if len(values) > MAX_EXCLUSIONS:
            raise InputError(f"One Not takes up to {MAX_EXCLUSIONS} targets. Give the rest to another guide.")
        goals = [self.compute_direction(member, teacher) for member in values]
        directions = torch.stack([goal.direction for goal in goals])
        rows = self._build_constraints(directions, torch.tensor([goal.distance for goal in goals]))
        preview = goals[0].caption if goals[0].thumbnail is None else goals[0].thumbnail
        if isinstance(value, Not):
            rows[:, -1] = self.options.avoid
            rows, preview = -rows, f"not {', '.join(goal.caption for goal in goals)}"
        target = F.pad(rows, (0, 0, 0, MAX_EXCLUSIONS - len(rows)))
        self._previews[hash_tensors(target)] = preview
        return target

    def _compute_violations(self, output: Tensor, target: Tensor) -> Tensor:
        """Return (batch, rows) constraint violations. A 2D `target` is another image's output."""
        if target.ndim == 2:
            target = self._build_constraints(target, target.norm(dim=1))[:, None]
        return (target[..., -1] - (target[..., :-1] * output[:, None]).sum(2)).relu()

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        return (expert - teacher).square().mean(1)

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self._compute_violations(output, target).square().sum(1) / 2

    def satisfied(self, output: Tensor, target: Tensor) -> Tensor:
        return self._compute_violations(output, target).amax(1) <= self.options.tolerance

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        """Return the cosine similarity with the target direction, or the minimum over those of a `Not`."""
        goals = reference[:, None] if reference.ndim == 2 else reference[..., :-1]
        cosines = torch.cosine_similarity(output[:, None], goals, dim=2)
        return cosines.where(goals.any(2), math.inf).amin(1).clamp_max(1)

    def verdict(self, output: Tensor) -> dict[str, Any]:
        """Report the RMS distance from the dataset's mean, which is about 1 for training images."""
        if output.isnan().any():
            return {"unusualness": None}
        return {"unusualness": round(float(output.square().mean().sqrt()), 3)}

    def draw(self, output: Tensor) -> Tensor | str | None:
        return self._previews.get(hash_tensors(output))


def _compute_rms(statistics: Tensor) -> float:
    return max(float(statistics[1:].square().mean().sqrt()), 1e-8)
