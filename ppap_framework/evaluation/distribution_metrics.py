"""FID, KID, precision, recall and Inception score as torch-fidelity defines them, with intervals."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from ..errors import InputError, ModelError, format_exception
from ..files import images
from ..hardware import Hardware
from ..models import loading
from .intervals import Estimate, create_jackknife_subsets, estimate_by_jackknife, estimate_proportion

MIN_IMAGE_COUNT = 4
MAX_REFERENCE_COUNT = 50_000
BATCH_SIZE = 32
JACKKNIFE_BLOCK_COUNT = 10
"""Used for the metrics for which a leave-one-out jackknife is too slow."""


class FeatureExtractor:
    """Inception v3 or a substitute. Only metrics on Inception features are named FID and KID.

    Args:
        backbone: A backbone or its reference, or None for Inception.
        inception: The file with Inception's weights, or None to download them.
        hardware: The device to run on.
    """

    def __init__(self, backbone: Any, inception: str | Path | None, hardware: Hardware) -> None:
        if backbone is not None and inception:
            raise InputError("extractor= replaces Inception, so it cannot be combined with inception=.")
        self.device, self.is_inception = hardware.device, backbone is None
        if backbone is not None:
            self.model: Any = loading.load_backbone(backbone, None, hardware, imports=True)
            self.name = self.model.reference or type(backbone).__name__
            return
        self.name = "inception-v3"
        path = inception and Path(inception).expanduser()
        try:
            if path:  # torch-fidelity unpickles arbitrary objects, so verify that the file has only tensors
                torch.load(path, weights_only=True)
            model = FeatureExtractorInceptionV3(self.name, ["2048", "logits_unbiased"], path)
            self.model = model.to(self.device)
        except Exception as error:
            raise ModelError(
                f"Cannot load Inception's weights ({format_exception(error)}). Pass inception=FILE, or "
                'another model such as extractor="hf:facebook/dinov2-small".'
            ) from error

    def __call__(self, rgb: Tensor) -> list[Tensor]:
        """Map (n, 3, H, W) RGB in [0, 1] to (n, width) features on the CPU, then Inception's logits."""
        batches = [self._extract_batch(batch.to(self.device)) for batch in rgb.split(BATCH_SIZE)]
        return [torch.cat(outputs).float().cpu() for outputs in zip(*batches, strict=True)]

    def _extract_batch(self, rgb: Tensor) -> tuple[Tensor, ...]:
        if self.is_inception:
            return self.model(images.quantize_to_uint8(rgb))
        try:
            output = self.model(rgb)
        except (RuntimeError, ValueError, TypeError) as error:
            size = f"{rgb.shape[3]} x {rgb.shape[2]}"
            raise ModelError(
                f"The extractor {self.name} fails on {size} images ({format_exception(error)})."
            ) from error
        features = output if isinstance(output, Tensor) else getattr(output, "pooler_output", None)
        if features is None:
            raise ModelError(f"The extractor {self.name} returns neither a tensor nor a `pooler_output`.")
        return (features.reshape(len(rgb), -1),)

    def extract_from_files(self, paths: list[Path], size: images.Size) -> Tensor:
        """Return the (len(paths), width) features of image files, center-cropped and resized to `size`."""
        features = []
        for start in range(0, len(paths), BATCH_SIZE):
            rgb = torch.stack([images.photo(path, size) for path in paths[start : start + BATCH_SIZE]])
            features.append(self(rgb)[0])
        return torch.cat(features)


class ReferenceDistribution:
    """The features that generated images are compared with. Intervals cover the variance of both samples.

    Args:
        features: (count, width) features of the reference images.
        is_inception: Whether they are Inception features, which determines the metrics' names.
    """

    def __init__(self, features: Tensor, is_inception: bool) -> None:
        self.features = features
        self.distance_names = ("fid", "kid") if is_inception else ("frechet_distance", "kernel_distance")
        self.gaussian = _fit_gaussian(features)
        subsets = create_jackknife_subsets(len(features), JACKKNIFE_BLOCK_COUNT)
        self.subset_gaussians = [_fit_gaussian(features[subset]) for subset in subsets]
        self.self_kernel = _compute_self_kernel(features)

    def compute_metrics(self, features: Tensor, logits: Tensor | None = None) -> dict[str, Estimate]:
        """Compare generated images with the reference images.

        Args:
            features: (n, width) features of the generated images.
            logits: Their (n, classes) Inception logits, for the Inception score.

        Returns:
            The estimates, by their names in report.json.
        """
        count = len(features)
        subsets = create_jackknife_subsets(count, JACKKNIFE_BLOCK_COUNT)
        frechet_name, kernel_name = self.distance_names
        metrics = {
            frechet_name: self._estimate_frechet_distance(features, subsets),
            kernel_name: self._estimate_kernel_distance(features),
        }
        # Each proportion counts the images of one sample, but also varies with the other sample.
        trial_count = 1 / (1 / count + 1 / len(self.features))
        for name, proportion in compute_precision_recall(features, self.features).items():
            metrics[name] = estimate_proportion(proportion, trial_count)
        if logits is not None:
            split_count = min(10, max(1, count // 100))
            score, *replicates = (
                isc_features_to_metric(logits[subset], split_count)["inception_score_mean"]
                for subset in (torch.arange(count), *subsets)
            )
            metrics["inception_score"] = estimate_by_jackknife(score, torch.tensor(replicates), minimum=1)
        return metrics

    def _estimate_frechet_distance(self, features: Tensor, subsets: list[Tensor]) -> Estimate:
        gaussian = _fit_gaussian(features)
        distance = float(_compute_frechet_distance(gaussian, self.gaussian))
        generated = [_compute_frechet_distance(_fit_gaussian(features[s]), self.gaussian) for s in subsets]
        reference = [_compute_frechet_distance(gaussian, other) for other in self.subset_gaussians]
        return estimate_by_jackknife(distance, torch.stack(generated), torch.stack(reference), minimum=0)

    def _estimate_kernel_distance(self, features: Tensor) -> Estimate:
        """Use the unbiased estimator on all images, which is the expectation of KID over its subsets."""
        generated_mean, generated_replicates = _compute_self_kernel(features)
        reference_mean, reference_replicates = self.self_kernel
        row_sums, column_sums = _compute_kernel_sums(features, self.features)
        total, n, m = row_sums.sum(), len(row_sums), len(column_sums)
        return estimate_by_jackknife(
            float(generated_mean + reference_mean - 2 * total / (n * m)),
            generated_replicates - 2 * (total - row_sums) / ((n - 1) * m),
            reference_replicates - 2 * (total - column_sums) / (n * (m - 1)),
        )


class _Gaussian(NamedTuple):
    mean: Tensor
    factor: Tensor
    """The covariance is `factor.T @ factor`."""


def _fit_gaussian(features: Tensor) -> _Gaussian:
    mean = features.double().mean(0)
    return _Gaussian(mean, torch.linalg.qr((features - mean) / (len(features) - 1) ** 0.5, mode="r").R)


def _compute_frechet_distance(a: _Gaussian, b: _Gaussian) -> Tensor:
    # tr (S_a S_b)^(1/2) is the sum of the singular values of factor_a @ factor_b.T.
    cross_trace = torch.linalg.svdvals(a.factor @ b.factor.T).sum()
    mean_term = (a.mean - b.mean).square().sum()
    return mean_term + a.factor.square().sum() + b.factor.square().sum() - 2 * cross_trace


def _compute_kernel_sums(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row sums and the column sums of KID's cubic kernel matrix."""
    second = second.double()
    row_sums, column_sums = [], second.new_zeros(len(second))
    for batch in first.split(256):
        kernel = (batch.double() @ second.T / first.shape[1] + 1) ** 3
        row_sums.append(kernel.sum(1))
        column_sums += kernel.sum(0)
    return torch.cat(row_sums), column_sums


def _compute_self_kernel(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean off-diagonal kernel value, and its leave-one-out replicates."""
    n = len(features)
    diagonal = (features.double().square().mean(1) + 1) ** 3
    row_sums = _compute_kernel_sums(features, features)[0] - diagonal
    return row_sums.sum() / (n * (n - 1)), (row_sums.sum() - 2 * row_sums) / ((n - 1) * (n - 2))


def compute_precision_recall(generated: Tensor, real: Tensor) -> dict[str, float]:
    """Return `precision` and `recall` of (count, width) features, with k = 3 as in ADM's evaluator."""
    scores = prc_features_to_metric(generated, real, prc_neighborhood=3, verbose=False)
    return {name: scores[name] for name in ("precision", "recall")}


def find_reference_images(directory: str | Path) -> list[Path]:
    """Return the image files under `directory`, evenly subsampled to at most `MAX_REFERENCE_COUNT`."""
    paths = images.files_under(Path(directory).expanduser())
    if len(paths) < MIN_IMAGE_COUNT:
        raise InputError(f"real: {directory} contains {len(paths)} images; the minimum is {MIN_IMAGE_COUNT}.")
    return paths[:: math.ceil(len(paths) / MAX_REFERENCE_COUNT)]
