"""TFG with the same prior, teacher, targets and precision as ppap, after a search on the tuning seed.

The search is coordinate ascent. Each trial is stored in results.jsonl, so an interrupted search resumes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ppap_framework as ppap
from cases.classes import create_face_scorer, train_hair_color_experts, train_resnet20_experts
from cases.maps import get_mask_targets, train_segmentation_experts
from cases.portraits import get_photo_targets, train_portrait_experts
from harness import TUNING_SEED, BenchmarkRunner, find_rows, quantize_images, write_row
from intervals import estimate_mean, estimate_time_ratio
from ppap_framework.config import Solver
from ppap_framework.sampling.solver import compute_levels
from scoring import Estimates
from training_free import TFG, DepthLikelihood, Likelihood

STEPS = 50


class Setting(NamedTuple):
    spacing: str
    """`leading` is the TFG paper's timestep spacing, and `ours` is ppap's."""
    rho: float
    mu: float


PUBLISHED_SETTING = Setting("leading", 1.0, 0.25)
"""For CIFAR-10 classes."""


@dataclass(frozen=True)
class Comparison:
    name: str
    prior: ppap.Prior
    likelihood: Callable[[Tensor, Tensor], Tensor]
    expected: Tensor
    score: Callable[[Tensor], Estimates]
    """Scores images generated for the first entries of `expected`."""
    ppap_trainers: dict[str, Callable[[], ppap.Experts]]
    targets: list[Any]
    """`expected` in the format of `ppap.sample`."""
    start: Setting
    search_factor: float = 4.0
    """The factor by which the search changes `rho` and `mu`."""
    iterations: int = 4
    metric: str = "accuracy"
    distance_weight: float = 0.05
    """The search maximizes `metric - distance_weight * distance`."""


def create_class_comparison(runner: BenchmarkRunner) -> Comparison:
    return Comparison(
        name="classes",
        prior=runner.prior,
        likelihood=Likelihood(runner.data_source.load_resnet(20)),
        expected=runner.expected,
        score=lambda rgb: runner.scorer.score_classes(rgb, runner.expected[: len(rgb)]),
        ppap_trainers={
            kind: partial(train_resnet20_experts, runner, kind=kind) for kind in ("readout", "lora")
        },
        targets=runner.expected.tolist(),
        start=Setting("ours", 0.35, 0.1),
        search_factor=2.0,
    )


def create_mask_comparison(runner: BenchmarkRunner) -> Comparison:
    """The segmenter costs more than the prior, so TFG takes one step at the denoised image, not four."""
    return Comparison(
        name="masks",
        prior=runner.prior,
        likelihood=Likelihood(runner.data_source.load_map_teacher("masks")),
        expected=runner.data_source.targets[1][: runner.n],
        score=runner.scorer.score_masks,
        ppap_trainers={"readout": partial(train_segmentation_experts, runner)},
        targets=get_mask_targets(runner),
        start=Setting("ours", 0.25, 0.0625),
        iterations=1,
        metric="iou",
    )


def create_face_comparison(runner: BenchmarkRunner) -> Comparison:
    faces = runner.data_source.faces
    expected = torch.arange(runner.n) % len(faces.colors)
    return Comparison(
        name="faces",
        prior=faces.prior,
        likelihood=Likelihood(faces.teacher),
        expected=expected,
        score=lambda rgb: create_face_scorer(runner, faces.teacher, expected[: len(rgb)])(rgb),
        ppap_trainers={"readout": partial(train_hair_color_experts, runner)},
        targets=expected.tolist(),
        start=Setting("ours", 0.35, 0.1),
        distance_weight=0.02,
    )


def create_portrait_comparison(runner: BenchmarkRunner) -> Comparison:
    source = runner.data_source
    prior = source.portrait_prior
    return Comparison(
        name="portraits",
        prior=prior,
        likelihood=DepthLikelihood(prior, source.load_map_teacher("depth")),
        expected=source.predict_maps("depth", source.portrait_photos[: runner.n]),
        score=partial(runner.scorer.score_portraits, "depth"),
        ppap_trainers={"readout": partial(train_portrait_experts, runner)},
        targets=get_photo_targets(runner),
        start=Setting("ours", 1.0, 1.0),
        search_factor=2.0,
        iterations=1,
        metric="match",
        distance_weight=0.02,
    )


class TFGRunner:
    def __init__(self, runner: BenchmarkRunner, comparison: Comparison) -> None:
        self.runner, self.comparison = runner, comparison
        ppap_solver = runner.sample_unguided(1, comparison.prior).recipe.sampling.model_copy(
            update={"steps": STEPS}
        )
        spacings = {"leading": Solver(steps=STEPS, spacing="leading"), "ours": ppap_solver}
        self.samplers = {
            name: TFG(compute_levels(solver, comparison.prior.schedule), comparison.iterations)
            for name, solver in spacings.items()
        }

    def generate_images(self, setting: Setting, count: int, seed: int) -> Tensor:
        runner, comparison, sampler = self.runner, self.comparison, self.samplers[setting.spacing]
        batches = comparison.expected[:count].to(runner.device).split(runner.batch_size)
        sample_batch = partial(
            sampler, comparison.prior, comparison.likelihood, rho=setting.rho, mu=setting.mu
        )
        torch.manual_seed(seed)
        with runner.hardware.autocast():
            return quantize_images(torch.cat([sample_batch(expected) for expected in batches]))

    def _evaluate_setting(self, setting: Setting) -> float:
        runner, case = self.runner, f"tfg-{self.comparison.name}-trial"
        trial = {"n": runner.trial_images, **setting._asdict(), "seed": TUNING_SEED}
        trial |= {"source": runner.data_source.name, "precision": runner.hardware.precision}
        if not find_rows(runner.out, case, **trial):
            estimates = self.comparison.score(self.generate_images(setting, runner.trial_images, TUNING_SEED))
            write_row(runner.out, case, **trial, **estimates)
        row = find_rows(runner.out, case, **trial)[-1]
        return row[self.comparison.metric][0] - self.comparison.distance_weight * row["distance"][0]

    def tune_setting(self) -> Setting:
        return run_coordinate_search(
            self._evaluate_setting, self.comparison.start, self.comparison.search_factor
        )

    def sample_targets(self, setting: Setting) -> Tensor:
        return self.generate_images(setting, len(self.comparison.expected), self.runner.seed)


def run_coordinate_search(
    objective: Callable[[Setting], float], best: Setting, search_factor: float
) -> Setting:
    for name in ("rho", "mu"):
        for factor in (search_factor, 1 / search_factor):
            while objective(best) < objective(
                candidate := best._replace(**{name: getattr(best, name) * factor})
            ):
                best = candidate
    return max((best._replace(spacing=spacing) for spacing in ("ours", "leading")), key=objective)


def run_quality(runner: BenchmarkRunner, create_comparison: Callable[[BenchmarkRunner], Comparison]) -> None:
    tfg_runner = TFGRunner(runner, create_comparison(runner))
    setting = tfg_runner.tune_setting()
    runner.report_images(tfg_runner.sample_targets(setting), tfg_runner.comparison.score, **setting._asdict())


def run_published_setting(runner: BenchmarkRunner) -> None:
    runner.report_classes(
        TFGRunner(runner, create_class_comparison(runner)).sample_targets(PUBLISHED_SETTING),
        **PUBLISHED_SETTING._asdict(),
    )


def _time_samplers(runner: BenchmarkRunner, comparison: Comparison, **peers: Callable[[], Tensor]) -> None:
    """Time whole calls, from targets to images on the CPU."""
    jobs = {
        kind: partial(runner.sample, train(), comparison.targets)
        for kind, train in comparison.ppap_trainers.items()
    }
    jobs["unguided"] = partial(jobs["readout"], strength=0)
    seconds, count = runner.time_jobs(jobs | peers), len(comparison.expected)
    for name, durations in seconds.items():
        ratios = {
            f"over_{other}": estimate_time_ratio(durations, seconds[other])
            for other in ("unguided", *peers)
            if other != name
        }
        runner.record_result(
            f"-{name}", n=count, ms_per_image=estimate_mean(1000 * durations / count), **ratios
        )


def run_speed(runner: BenchmarkRunner, create_comparison: Callable[[BenchmarkRunner], Comparison]) -> None:
    """All of TFG's settings cost the same, so there is no search."""
    comparison = create_comparison(runner)
    _time_samplers(
        runner, comparison, tfg=partial(TFGRunner(runner, comparison).sample_targets, comparison.start)
    )


def run_overhead(runner: BenchmarkRunner) -> None:
    """Omit TFG, which leaves time for enough rounds to resolve a small difference."""
    _time_samplers(runner, create_class_comparison(runner))


COMPARISONS = {
    "classes": create_class_comparison,
    "masks": create_mask_comparison,
    "faces": create_face_comparison,
    "portraits": create_portrait_comparison,
}
CASES = {"tfg-authors": run_published_setting, "speed-overhead": run_overhead} | {
    f"{prefix}-{name}": partial(case, create_comparison=create_comparison)
    for prefix, case in (("tfg", run_quality), ("speed", run_speed))
    for name, create_comparison in COMPARISONS.items()
}
