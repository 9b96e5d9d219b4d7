"""Metrics of generated images, as defined in docs/benchmarks.md.

Intervals cover the sampling variance of the generated images, with the real images fixed.
"""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou, masks_to_boxes
from torchvision.transforms.functional import normalize

from benchmark_data import PublicDataSource
from intervals import Estimate, estimate_from_influences, estimate_mean, estimate_proportion, estimate_ratio

Estimates = dict[str, Estimate]
EXTRACTOR = "facebook/dinov2-small"
KNN_COUNT, RECALL_K = 10, 3
VOC_PERSON = 15


def estimate_kernel_distance(generated: Tensor, real: Tensor, classes: Tensor | None = None) -> Estimate:
    """Compute unbiased KID. Variance between the requested `classes` is excluded from the interval."""

    def compute_mean_kernel(a: Tensor, b: Tensor) -> Tensor:
        kernel = (a.double() @ b.double().T / a.shape[1] + 1) ** 3
        return (kernel.sum(1) - kernel.diag()) / (len(a) - 1) if a is b else kernel.mean(1)

    self_kernel, cross_kernel = (
        compute_mean_kernel(generated, generated),
        compute_mean_kernel(generated, real),
    )
    influences = 2 * (self_kernel - cross_kernel)
    for members in (classes == label for label in classes.unique()) if classes is not None else ():
        if (count := int(members.sum())) > 1:
            influences[members] = (influences[members] - influences[members].mean()) / (1 - 1 / count) ** 0.5
    return estimate_from_influences(
        float(self_kernel.mean() - 2 * cross_kernel.mean() + compute_mean_kernel(real, real).mean()),
        influences,
    )


def compute_recall(generated: Tensor, real: Tensor) -> Tensor:
    """Return the fraction of real features within the k-NN radius of some generated feature."""
    radii = torch.cdist(generated, generated).kthvalue(RECALL_K + 1).values
    return (torch.cdist(real, generated) <= radii).any(1).float().mean()


def compute_iou(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return the (predicted, expected) matrix of pairwise IoU."""
    predicted, expected = predicted.flatten(1)[:, None], expected.flatten(1)
    return (predicted & expected).sum(2) / (predicted | expected).sum(2).clamp_min(1)


def compute_bounding_boxes(regions: Tensor) -> Tensor:
    """Left, top, right and bottom edges in pixels. An empty region has no area."""
    boxes, is_nonempty = torch.zeros(len(regions), 4), regions.flatten(1).any(1)
    boxes[is_nonempty] = masks_to_boxes(regions[is_nonempty]) + torch.tensor([0, 0, 1, 1])
    return boxes


def score_matches(table: Tensor, labels: Tensor) -> Estimates:
    """Average each image's score for its own target, and for the other targets of its class."""
    others = (labels[:, None] == labels).fill_diagonal_(False)
    matched, baseline = table.diag(), (table * others).sum(1) / others.sum(1)
    return {
        "match": estimate_mean(matched),
        "chance": estimate_mean(baseline),
        "margin": estimate_mean(matched - baseline),
    }


class Scorer:
    """Computes metrics of (n, 3, H, W) RGB in [0, 1] on the CPU."""

    def __init__(self, data_source: PublicDataSource) -> None:
        self.data_source, self.device = data_source, data_source.device
        self._portrait_targets: dict[str, Tensor] = {}

    @cached_property
    def _extractor(self) -> nn.Module:
        from transformers import AutoModel

        return AutoModel.from_pretrained(EXTRACTOR).eval().to(self.device)

    @torch.no_grad()
    def extract_features(self, rgb: Tensor) -> Tensor:
        def extract_batch(batch: Tensor) -> Tensor:
            resized = F.interpolate(batch.to(self.device), 112, mode="bilinear")
            pixels = normalize(resized, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
            return self._extractor(pixels).pooler_output.cpu()

        return torch.cat([extract_batch(batch) for batch in rgb.split(100)])

    @cached_property
    def real(self) -> tuple[Tensor, Tensor]:
        """The test images' features and labels."""
        rgb, labels = self.data_source.load_images("test")
        return self.extract_features(rgb), labels

    @cached_property
    def _unguided_faces(self) -> Tensor:
        return self.extract_features(self.data_source.faces.unguided)

    @torch.no_grad()
    def predict_classes(self, rgb: Tensor) -> Tensor:
        judge = self.data_source.load_resnet(56)
        return torch.cat([judge(batch.to(self.device)).argmax(1).cpu() for batch in rgb.split(200)])

    def score_realism(self, rgb: Tensor, allowed: Tensor | None = None) -> Estimates:
        """Compare with real images of the `allowed` classes, or of all classes."""
        real, labels = self.real
        real = real if allowed is None else real[torch.isin(labels, allowed)]
        return {"distance": estimate_kernel_distance(self.extract_features(rgb), real)}

    def score_classes(self, rgb: Tensor, expected: Tensor) -> Estimates:
        (real, labels), generated = self.real, self.extract_features(rgb)
        neighbors = (F.normalize(generated) @ F.normalize(real).T).topk(KNN_COUNT).indices
        estimates = {
            "accuracy": estimate_proportion(self.predict_classes(rgb) == expected),
            "neighbours": estimate_proportion(labels[neighbors].mode().values == expected),
            "distance": estimate_kernel_distance(generated, real[torch.isin(labels, expected)], expected),
        }
        pairs = [(generated[expected == label], real[labels == label]) for label in expected.unique()]
        if all(
            RECALL_K < len(generated_features) <= len(real_features) / 2
            for generated_features, real_features in pairs
        ):
            recalls = [
                [
                    compute_recall(each, real_features[len(generated_features) :])
                    for each in (generated_features, real_features[: len(generated_features)])
                ]
                for generated_features, real_features in pairs
            ]
            estimates["variety"] = estimate_ratio(*torch.tensor(recalls).T)
        return estimates

    def score_masks(self, rgb: Tensor) -> Estimates:
        """As for boxes and depth, image k is compared with target k."""
        _, masks, labels = (each[: len(rgb)] for each in self.data_source.targets)
        predicted = self.data_source.predict_maps("masks", rgb).argmax(1)
        is_target_class = predicted == masks.amax((1, 2), keepdim=True)
        overlap = {"iou": estimate_mean(compute_iou(is_target_class, masks > 0).diag())}
        return (
            score_matches(compute_iou(predicted > 0, masks > 0), labels)
            | overlap
            | self.score_classes(rgb, labels)
        )

    def score_boxes(self, rgb: Tensor) -> Estimates:
        _, masks, labels = (each[: len(rgb)] for each in self.data_source.targets)
        predicted = self.data_source.predict_maps("masks", rgb).argmax(1)
        return score_matches(
            box_iou(compute_bounding_boxes(predicted > 0), compute_bounding_boxes(masks > 0)), labels
        ) | self.score_classes(rgb, labels)

    def score_depth(self, rgb: Tensor) -> Estimates:
        photos, _, labels = (each[: len(rgb)] for each in self.data_source.targets)
        ranks = (
            self.data_source.predict_maps("depth", torch.cat([rgb, photos])).flatten(1).argsort().argsort()
        )
        return score_matches(ranks.float().corrcoef()[: len(rgb), len(rgb) :], labels) | self.score_realism(
            rgb
        )

    def _predict_portrait_maps(self, maps: str, rgb: Tensor) -> Tensor:
        predicted = self.data_source.predict_maps(maps, rgb)
        if maps == "masks":
            return (predicted.argmax(1) == VOC_PERSON).float().flatten(1)
        return F.layer_norm(predicted.flatten(1), [predicted[0].numel()], eps=0)

    def score_portraits(self, maps: str, rgb: Tensor) -> Estimates:
        """`match` is the cosine of an image's map and its target's, after the mean target is subtracted."""
        if maps not in self._portrait_targets:
            self._portrait_targets[maps] = self._predict_portrait_maps(maps, self.data_source.portrait_photos)
        targets = self._portrait_targets[maps]
        predicted = self._predict_portrait_maps(maps, rgb)
        cosines = F.cosine_similarity(predicted - targets.mean(0), targets[: len(rgb)] - targets.mean(0))
        distance = estimate_kernel_distance(self.extract_features(rgb), self.data_source.portrait_features)
        return {"match": estimate_mean(cosines), "distance": distance}

    def score_faces(self, rgb: Tensor) -> Estimates:
        import cv2

        detector = cv2.CascadeClassifier(str(self.data_source.faces.detector))
        resized = F.interpolate(rgb.mean(1, keepdim=True), 192, mode="bicubic")[:, 0].clamp(0, 1)
        padded = np.pad((resized * 255).byte().numpy(), ((0, 0), (48, 48), (48, 48)), "edge")
        predicted = [
            detector.detectMultiScale(cv2.equalizeHist(page), 1.05, minNeighbors=3, minSize=(96, 96))
            for page in padded
        ]
        return {
            "faces": estimate_proportion(torch.tensor([len(each) > 0 for each in predicted]))
        } | self.score_face_realism(rgb)

    def score_face_realism(self, rgb: Tensor) -> Estimates:
        return {"distance": estimate_kernel_distance(self.extract_features(rgb), self._unguided_faces)}
