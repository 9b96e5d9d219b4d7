"""Disk space checks and time estimates, which run before any long stage starts."""

import shutil

from .. import progress
from ..errors import ResourceError
from ..hardware import Hardware
from .budget import estimate_search_seconds, estimate_training_seconds
from .costs import Costs, get_pass_seconds
from .dataset_builder import DatasetBuilder

MAX_BUDGET_RATIO = 1.25
"""An estimate above this multiple of `max_minutes` causes a warning."""


def _check_disk_space(builder: DatasetBuilder, label_bytes: int) -> int:
    """Return the dataset's size in bytes. Raises `ResourceError` above `data.max_gb` or the free space."""
    bytes_per_image = builder.bytes_per_image + label_bytes
    total_bytes = len(builder.dataset) * bytes_per_image
    if total_bytes > builder.data.max_gb * 1e9:
        raise ResourceError(
            f"The dataset would take {total_bytes / 1e9:.3g} GB, over data.max_gb = {builder.data.max_gb:g}. "
            "Raise data.max_gb, or lower data.images, data.feature_mb or data.map_size."
        )
    required_bytes = sum(map(len, builder.dataset.find_missing_shards("images"))) * bytes_per_image
    parent = next(path for path in builder.dataset.directory.absolute().parents if path.exists())
    if required_bytes > (free_bytes := shutil.disk_usage(parent).free):
        raise ResourceError(
            f"The dataset needs {required_bytes / 1e9:.3g} GB, and {parent} has "
            f"{free_bytes / 1e9:.3g} GB free."
        )
    return total_bytes


def plan_generation(builder: DatasetBuilder, label_bytes: int = 0) -> tuple[list[str], float]:
    """Check that the dataset fits on disk, and estimate the time to generate its missing shards.

    Args:
        builder: The dataset's builder.
        label_bytes: Disk space of one image's label.

    Returns:
        Descriptions of the pending stages, and their duration in seconds.
    """
    total_bytes = _check_disk_space(builder, label_bytes)
    stages, pass_count = [], 0
    if image_count := sum(map(len, builder.dataset.find_missing_shards("images"))):
        verb = "generate up to" if builder.has_automatic_size else "generate"
        verb = "read" if builder.image_paths else verb
        stages.append(f"{verb} {image_count:,} images ({total_bytes / 1e9:.2g} GB of cache)")
        if builder.taps or not builder.image_paths:
            pass_count += image_count * len(builder.runner.levels)
    if not pass_count:
        return stages, 0.0
    return stages, pass_count * get_pass_seconds(builder) / builder.hardware.process_count


def log_plan(stages: list[str], seconds: float, hardware: Hardware) -> None:
    """Log the pending `stages`, which take `seconds`."""
    if stages:
        duration = progress.format_duration(seconds)
        progress.log_message(
            f"To do once: {', '.join(stages)}. About {duration} on {hardware.device} in "
            f"{hardware.precision}. If interrupted, the same command resumes."
        )


def log_job_plan(costs: Costs, is_training: bool, is_calibrating: bool) -> None:
    """Check the disk space, and log the pending stages of a training job with their estimated time."""
    labels, recipe, hardware = costs.labels, costs.labels.recipe, costs.labels.builder.hardware
    stages, seconds = plan_generation(labels.builder, labels.bytes_per_label)
    if unlabeled_count := sum(map(len, labels.store.find_missing_shards(labels.subdirectory, labels.shards))):
        stages.append(f"label {unlabeled_count:,} images")
        seconds += unlabeled_count * costs.label_seconds / hardware.process_count
    if is_training:
        stages.append(f"train {len(costs.experts.ranges)} {recipe.kind} experts")
        seconds += estimate_training_seconds(costs, recipe)
    if is_calibrating:
        stages.append("calibrate guidance")
        seconds += estimate_search_seconds(costs, recipe, recipe.search)
    log_plan(stages, seconds, hardware)
    if recipe.max_minutes and seconds > 60 * recipe.max_minutes * MAX_BUDGET_RATIO:
        progress.emit_warning(
            f"The preparation takes about {progress.format_duration(seconds)}, over max_minutes = "
            f"{recipe.max_minutes:g}: explicit sizes are kept, and each default size has a minimum."
        )
