"""Rewards, likeness, text, classes to avoid, `best_of`, and whether guided images can train a network."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from scipy.special import comb
from torch import Tensor

import jpeg
import ppap_framework as ppap
import student_network
from benchmark_data import CLASSES
from cases.classes import train_resnet20_experts
from harness import BenchmarkRunner, quantize_images
from intervals import (
    estimate_by_bootstrap,
    estimate_mean,
    estimate_proportion,
    estimate_ratio,
    estimate_time_ratio,
)
from ppap_framework.files.images import to_pil
from scoring import Estimates

CANDIDATE_COUNT, REFERENCE_COUNT, BEST_OF = 8, 20, 4
AVOIDED = ("airplane", "bird", "deer", "frog", "ship")
"""Each has a visually similar class among the other five."""


def _compute_expected_maximum(values: Tensor) -> Tensor:
    """Return the expected maximum of `CANDIDATE_COUNT` values sampled without replacement."""
    weights = torch.from_numpy(
        comb(range(len(values)), CANDIDATE_COUNT - 1) / comb(len(values), CANDIDATE_COUNT)
    )
    return values.double().sort().values @ weights


def run_reward(runner: BenchmarkRunner) -> None:
    """`moved` and `picking` are in standard deviations of unguided images, toward the goal."""

    def get_jpeg_sizes(rgb: Tensor) -> Tensor:
        return torch.tensor([float(jpeg.get_file_size(to_pil(image))) for image in rgb])

    experts, unguided = (
        runner.train("reward", backbone=jpeg.get_file_size),
        get_jpeg_sizes(runner.get_unguided_images(runner.n)),
    )
    for goal, sign in (("max", 1), ("min", -1)):
        result = runner.sample(experts, goal, n=runner.n)
        guided = get_jpeg_sizes(result.images)
        moved = estimate_by_bootstrap(lambda a, b: (a - b).mean() / b.std(), sign * guided, sign * unguided)
        picking = estimate_by_bootstrap(
            lambda b: (_compute_expected_maximum(b) - b.mean()) / b.std(), sign * unguided
        )
        runner.report_images(result, runner.scorer.score_realism, f"-{goal}", moved=moved, picking=picking)


def _measure_memorization(
    runner: BenchmarkRunner, rgb: Tensor, references: Tensor, others: Tensor
) -> Estimates:
    """A copy is closer to a reference or its flip than half the minimum distance of other real images."""
    both = torch.cat([references, references.flip(3)]).flatten(1)
    generated_distances, real_distances = (
        torch.cdist(each.flatten(1), both).amin(1) for each in (rgb, others)
    )
    reference_features = F.normalize(runner.scorer.extract_features(references))
    similarity, real_similarity = (
        (F.normalize(runner.scorer.extract_features(each)) @ reference_features.T).amax(1)
        for each in (rgb, others[: len(rgb)])
    )
    return {
        "copies": estimate_proportion(generated_distances < real_distances.min() / 2),
        "similarity": estimate_mean(similarity),
        "real_similarity": estimate_mean(real_similarity),
    }


def run_likeness(runner: BenchmarkRunner, **settings: Any) -> None:
    """Guide to each class in round-robin order, with a directory of its first photos as the target."""
    photos, labels = runner.data_source.load_images("train")
    chosen = torch.cat([(labels == label).nonzero()[:REFERENCE_COUNT, 0] for label in range(len(CLASSES))])
    experts = runner.train("likeness", **settings)
    with TemporaryDirectory() as temporary_directory:
        directories = [Path(temporary_directory, name) for name in CLASSES]
        for index in chosen.tolist():
            directories[labels[index]].mkdir(exist_ok=True)
            to_pil(photos[index]).save(directories[labels[index]] / f"{index}.png")
        result = runner.sample(experts, [str(directories[label]) for label in runner.expected])
        others = runner.data_source.load_images("test")[0]
        runner.report_classes(
            result, **_measure_memorization(runner, quantize_images(result.images), photos[chosen], others)
        )


def run_text(runner: BenchmarkRunner) -> None:
    prompts = [f"a photo of {'an' if name[0] == 'a' else 'a'} {name}" for name in CLASSES]
    runner.report_classes(runner.sample(runner.train("text"), [prompts[label] for label in runner.expected]))


def run_exclusion(runner: BenchmarkRunner, resnet20: bool = False) -> None:
    """Compare guided images with real images of the allowed classes, and unguided ones with all."""
    avoided = torch.tensor([name in AVOIDED for name in CLASSES])

    def score_images(rgb: Tensor, allowed: Tensor | None = None) -> Estimates:
        return {
            "avoided": estimate_proportion(avoided[runner.scorer.predict_classes(rgb)])
        } | runner.scorer.score_realism(rgb, allowed)

    experts = train_resnet20_experts(runner) if resnet20 else runner.train()
    result = runner.sample(experts, ppap.Not(*avoided.nonzero()[:, 0].tolist()), n=runner.n)
    runner.report_images(result, partial(score_images, allowed=(~avoided).nonzero()[:, 0]))
    runner.report_images(runner.get_unguided_images(runner.n), score_images, "-unguided")


def run_best_of(runner: BenchmarkRunner) -> None:
    """`work` is the ratio of denoiser evaluations, which does not depend on machine load."""
    experts, expected, passes, is_incorrect = train_resnet20_experts(runner), runner.expected.tolist(), [], []
    for attempt_count in (1, BEST_OF):
        rows: list[int] = []
        with runner.prior.denoiser.register_forward_pre_hook(
            lambda _, given, rows=rows: rows.append(len(given[0]))
        ):
            result = runner.sample(experts, expected, best_of=attempt_count)
        passes.append(sum(rows))
        is_incorrect.append(runner.scorer.predict_classes(quantize_images(result.images)) != runner.expected)
        runner.report_classes(result, f"-{attempt_count}", errors=int(is_incorrect[-1].sum()))
    runner.record_result(errors=estimate_ratio(is_incorrect[1], is_incorrect[0]), work=passes[1] / passes[0])


def time_best_of(runner: BenchmarkRunner) -> None:
    sample_images = partial(runner.sample, train_resnet20_experts(runner), runner.expected.tolist())
    seconds = runner.time_jobs({"once": sample_images, "best": partial(sample_images, best_of=BEST_OF)})
    runner.record_result(n=runner.n, time=estimate_time_ratio(seconds["best"], seconds["once"]))


def run_student_training(runner: BenchmarkRunner) -> None:
    """Train a classifier on 10 n guided, unguided or real images, and test it on real images."""
    experts, expected = runner.train(), runner.expected.repeat(10)
    unguided = runner.get_unguided_images(len(expected))
    datasets = {
        "guided": (quantize_images(runner.sample(experts, expected.tolist()).images), expected),
        "unguided": (unguided, experts.teacher.predict_resized(unguided).argmax(1)),
        "real": tuple(each[: len(expected)] for each in runner.data_source.load_images("train")),
    }
    test_images, test_labels = runner.data_source.load_images("test")
    for name, (rgb, labels) in datasets.items():
        predictions = student_network.train_and_predict(rgb, labels, test_images, runner.device, runner.seed)
        runner.report_images(
            rgb, lambda _: {}, f"-{name}", accuracy=estimate_proportion(predictions == test_labels)
        )


CASES = {
    "reward": run_reward,
    "likeness": run_likeness,
    "likeness-resnet50": partial(run_likeness, backbone="hf:microsoft/resnet-50"),
    "text": run_text,
    "not": run_exclusion,
    "not-resnet20": partial(run_exclusion, resnet20=True),
    "best-of": run_best_of,
    "speed-best-of": time_best_of,
    "teaching": run_student_training,
}
