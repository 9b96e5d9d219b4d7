"""Guidance to masks, depth, boxes, and the example plugins' maps."""

import runpy
from functools import partial
from pathlib import Path
from typing import Any

import ppap_framework as ppap
from benchmark_data import MIDAS_SIZE, TARGET_COUNT, VOC
from harness import BenchmarkRunner
from intervals import estimate_ratio
from scoring import compute_bounding_boxes

EXAMPLES = Path(__file__).parents[2] / "examples"
COCO = {"aeroplane": "airplane"}
"""The detector's names for the VOC classes whose names differ."""


def train_segmentation_experts(runner: BenchmarkRunner, kind: str = "readout") -> ppap.Experts:
    return runner.train("segmentation", backbone=runner.get_map_teacher("masks", kind == "lora"), kind=kind)


def get_mask_targets(runner: BenchmarkRunner) -> list[ppap.Map]:
    return [ppap.Map(mask, convention="indices") for mask in runner.data_source.targets[1][: runner.n]]


def run_masks(runner: BenchmarkRunner, kind: str = "readout") -> None:
    runner.report_images(
        runner.sample(train_segmentation_experts(runner, kind), get_mask_targets(runner)),
        runner.scorer.score_masks,
    )


def run_depth(runner: BenchmarkRunner, kind: str = "readout") -> None:
    experts = runner.train(
        "depth",
        backbone=runner.data_source.get_teacher_reference("depth"),
        backbone_size=MIDAS_SIZE,
        kind=kind,
    )
    photos = [ppap.Photo(photo) for photo in runner.data_source.targets[0][: runner.n]]
    runner.report_images(runner.sample(experts, photos), runner.scorer.score_depth)


def run_boxes(runner: BenchmarkRunner) -> None:
    _, regions, labels = (each[: runner.n] for each in runner.data_source.targets)
    names = [VOC[label][1] for label in labels.tolist()]
    edges = (compute_bounding_boxes(regions > 0) / regions.shape[-1]).tolist()
    targets = [{COCO.get(name, name): tuple(box)} for name, box in zip(names, edges, strict=True)]
    runner.report_images(runner.sample(runner.train("boxes"), targets), runner.scorer.score_boxes)


def load_example_task(name: str) -> Any:
    return runpy.run_path(str(EXAMPLES / f"ppap-plugin-{name}" / f"ppap_plugin_{name}.py"))[name.title()]


def run_example_plugin(runner: BenchmarkRunner, name: str, on_faces: bool = False) -> None:
    """Run an example plugin with default settings. `loss` is relative to unguided images."""
    if on_faces:
        prior, photos, score = (
            runner.data_source.faces.prior,
            runner.data_source.faces.unguided,
            runner.scorer.score_faces,
        )
    else:
        prior, photos, score = None, runner.data_source.targets[0], runner.scorer.score_realism
    targets = [ppap.Photo(photo) for photo in photos[: min(runner.n, TARGET_COUNT)]]
    result = runner.sample(runner.train(load_example_task(name), prior), targets)
    (unguided,) = result.losses_of(runner.get_unguided_images(len(targets), prior))
    runner.report_images(result, score, loss=estimate_ratio(result.losses[0], unguided))


CASES = {
    "masks": run_masks,
    "masks-lora": partial(run_masks, kind="lora"),
    "depth": run_depth,
    "depth-lora": partial(run_depth, kind="lora"),
    "boxes": run_boxes,
    "edges": partial(run_example_plugin, name="edges"),
    "faces-edges": partial(run_example_plugin, name="edges", on_faces=True),
    "faces-layout": partial(run_example_plugin, name="layout", on_faces=True),
}
