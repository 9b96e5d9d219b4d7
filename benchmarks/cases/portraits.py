"""Map guidance of the portrait prior, which is cheap enough for the paper's ablations on a real teacher."""

from functools import partial
from typing import Any

import ppap_framework as ppap
from benchmark_data import MIDAS_SIZE
from harness import BenchmarkRunner
from ppap_framework.config import merge_settings

ABLATION_STEPS, ABLATION_IMAGES = 480, 640


def train_portrait_experts(runner: BenchmarkRunner, maps: str = "depth", **settings: Any) -> ppap.Experts:
    prior = runner.data_source.portrait_prior
    if maps == "masks":
        return runner.train("segmentation", prior, backbone=runner.get_map_teacher(maps), **settings)
    backbone = runner.data_source.get_teacher_reference(maps)
    return runner.train("depth", prior, backbone=backbone, backbone_size=MIDAS_SIZE, **settings)


def get_photo_targets(runner: BenchmarkRunner) -> list[ppap.Photo]:
    return [ppap.Photo(photo) for photo in runner.data_source.portrait_photos[: runner.n]]


def run_portraits(runner: BenchmarkRunner, maps: str = "depth", **settings: Any) -> None:
    result = runner.sample(train_portrait_experts(runner, maps, **settings), get_photo_targets(runner))
    runner.report_images(result, partial(runner.scorer.score_portraits, maps))


def run_ablation(runner: BenchmarkRunner, experts: int = 4, **changes: Any) -> None:
    """Train LoRA experts for the same total number of steps, and search each one's guidance."""
    settings = {
        "kind": "lora",
        "data": {"images": ABLATION_IMAGES},
        "training": {"ranges": experts, "steps": ABLATION_STEPS // experts, "batch_size": 16},
        "search": {"trials": 6, "images": 32, "steps": 16},
        "sampling": {"steps": 16},
        "lora": {"size": 64},
    }
    run_portraits(runner, **merge_settings(settings, changes))


ABLATIONS = {
    **{f"portraits-experts-{count}": partial(run_ablation, experts=count) for count in (1, 4, 8)},
    "portraits-time-conditioned": partial(run_ablation, experts=1, lora={"time_conditioned": True}),
    "portraits-full-fine-tune": partial(run_ablation, lora={"tune": "all"}, training={"learning_rate": 3e-4}),
}
CASES = {
    "portraits-depth": run_portraits,
    "portraits-depth-lora": partial(run_portraits, kind="lora"),
    "portraits-masks": partial(run_portraits, maps="masks"),
}
