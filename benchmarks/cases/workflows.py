"""Editing, several guides and warm starts. Experts are saved in OUT, and reused from there."""

import time
from copy import deepcopy
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import jpeg
import ppap_framework as ppap
from benchmark_data import CLASSES, DataUnavailableError, LocalDataSource
from harness import BenchmarkRunner, quantize_images
from intervals import estimate_mean, estimate_proportion, estimate_ratio

EXAMPLE_EXPERTS = Path(__file__).parents[2] / "examples" / "experts" / "cifar10"
WEAK_IMAGE_COUNT, WEAK_STEPS, FINE_TUNING_STEPS, FINE_TUNING_SEEDS = 2000, 400, 60, 5


def load_or_train(runner: BenchmarkRunner, name: str, task: str, prior: Any, **settings: Any) -> ppap.Experts:
    if (runner.out / name).exists():
        return ppap.load(runner.out / name, prior=prior, backbone=settings["backbone"])
    return runner.train(task, prior, out=runner.out / name, **settings)


@torch.enable_grad()
def fit_classifier(
    model: nn.Module, rgb: Tensor, labels: Tensor, steps: int, learning_rate: float
) -> nn.Module:
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        batch = torch.randint(len(rgb), (64,))
        F.cross_entropy(model(rgb[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.eval()


def train_weak_classifier(runner: BenchmarkRunner) -> tuple[nn.Module, Tensor, Tensor]:
    """Return a three-layer network, and the real images and labels that it was trained on."""
    rgb, labels = (values[:WEAK_IMAGE_COUNT] for values in runner.data_source.load_images("train"))
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 16, 32, 64)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(CLASSES)))
    return fit_classifier(model, rgb, labels, WEAK_STEPS, 5e-3), rgb, labels


@torch.no_grad()
def predict_classes(model: nn.Module, rgb: Tensor) -> Tensor:
    return model(rgb).argmax(1)


def run_editing(runner: BenchmarkRunner) -> None:
    """Edit real images to another class. `change` is the RMS change, relative to an unrelated image's."""
    rgb, labels = runner.data_source.load_images("test")
    originals, unrelated = rgb[: runner.n], rgb[runner.n : 2 * runner.n]
    offsets = torch.randint(
        1, len(CLASSES), (runner.n,), generator=torch.Generator().manual_seed(runner.seed)
    )
    expected = (labels[: runner.n] + offsets) % len(CLASSES)
    experts = ppap.load(EXAMPLE_EXPERTS, prior=runner.prior)
    result = runner.sample(experts, expected.tolist(), image=list(originals), denoising_strength=0.5)
    changes = [(other - originals).flatten(1).norm(dim=1) for other in (result.images, unrelated)]
    runner.report_images(
        result,
        lambda edited: (
            {"accuracy": estimate_proportion(runner.scorer.predict_classes(edited) == expected)}
            | runner.scorer.score_realism(edited)
        ),
        change=estimate_ratio(*changes),
    )


def run_hard_examples(runner: BenchmarkRunner) -> None:
    """Guide toward a class and away from a weak classifier's prediction of it, then fine-tune that."""
    weak, real_rgb, real_labels = train_weak_classifier(runner)
    weak_experts = load_or_train(runner, "weak-experts", "classifier", runner.prior, backbone=weak)
    classes = runner.expected.tolist()
    guides = [
        ppap.Guide(ppap.load(EXAMPLE_EXPERTS, prior=runner.prior), classes),
        ppap.Guide(weak_experts, [ppap.Not(index) for index in classes]),
    ]
    result = runner.sample(guides, None)
    hard = quantize_images(result.images)
    is_correct = runner.scorer.predict_classes(hard) == runner.expected
    is_missed = predict_classes(weak, hard) != runner.expected
    runner.report_classes(
        result, weak_errors=estimate_proportion(is_missed), hard=estimate_proportion(is_correct & is_missed)
    )

    dataset = ppap.generate(prior=runner.prior, preset=runner.preset, **runner.overrides)
    unguided = torch.stack(list(islice(dataset, runner.n))) / 2 + 0.5
    teacher_labels = predict_classes(runner.data_source.load_resnet(20), unguided.to(runner.device)).cpu()
    test_rgb, test_labels = runner.data_source.load_images("test")
    additions = {
        "none": (hard[:0], real_labels[:0]),
        "hard": (hard, runner.expected),
        "unguided": (unguided, teacher_labels),
    }
    for name, (rgb, labels) in additions.items():
        accuracies = []
        for seed in range(FINE_TUNING_SEEDS):
            torch.manual_seed(seed)
            examples = torch.cat([real_rgb, rgb]), torch.cat([real_labels, labels])
            model = fit_classifier(deepcopy(weak), *examples, FINE_TUNING_STEPS, 1e-3)
            accuracies.append((predict_classes(model, test_rgb) == test_labels).float().mean())
        runner.record_result(f"-training-{name}", accuracy=estimate_mean(torch.stack(accuracies)))


def run_warm_start(runner: BenchmarkRunner) -> None:
    """Fine-tune the teacher, then train from scratch and with `init_from`, both on the cached dataset."""
    weak, _, _ = train_weak_classifier(runner)
    initial = load_or_train(runner, "weak-experts", "classifier", runner.prior, backbone=weak)
    rgb, labels = (values[WEAK_IMAGE_COUNT:] for values in runner.data_source.load_images("train"))
    updated = fit_classifier(deepcopy(weak), rgb, labels, FINE_TUNING_STEPS, 1e-3)
    for name, settings in (("-warm", {"init_from": initial}), ("-cold", {})):
        start = time.process_time()
        experts = runner.train(backbone=updated, **settings)
        seconds = time.process_time() - start
        runner.report_images(
            runner.sample(experts, runner.expected.tolist()),
            lambda images: {
                "accuracy": estimate_proportion(predict_classes(updated, images) == runner.expected)
            },
            name,
            processor_seconds=seconds,
            validation_agreement=sum(score.agreement for score in experts.scores) / len(experts.scores),
        )


def run_depth_with_reward(runner: BenchmarkRunner) -> None:
    """Measure each guide's gain over unguided portraits when both act, relative to its gain alone."""
    if not isinstance(runner.data_source, LocalDataSource):
        raise DataUnavailableError("The portrait prior needs --local.")
    prior = runner.data_source.portrait_prior
    midas = runner.data_source.get_teacher_reference("depth")
    depth = load_or_train(runner, "portrait-depth", "depth", prior, backbone=midas, backbone_size=128)
    reward = load_or_train(runner, "portrait-reward", "reward", prior, backbone=jpeg.get_file_size)
    photos = ppap.sample(None, prior=prior, n=runner.n, seed=runner.seed + 1).images
    guides = [ppap.Guide(depth, [ppap.Photo(photo) for photo in photos]), ppap.Guide(reward, "max")]
    joint = runner.sample(guides, None)
    joint.grid().save(runner.out / f"{runner.case}-grid.png")
    unguided_losses = joint.losses_of(runner.get_unguided_images(runner.n, prior))
    for index, name in enumerate(("depth", "reward")):
        (solo_losses,) = runner.sample(guides[index], None, n=runner.n).losses
        gains = [unguided_losses[index] - losses for losses in (joint.losses[index], solo_losses)]
        runner.record_result(f"-{name}", n=runner.n, retained_gain=estimate_ratio(*gains))


CASES = {
    "editing": run_editing,
    "hard-examples": run_hard_examples,
    "warm-start": run_warm_start,
    "depth-with-reward": run_depth_with_reward,
}
