"""Divides `max_minutes` among calibration, training and the dataset, and derives their sizes.

The sizes are defaults of the recipe, which records them, so a repeated run does not depend on timings.
"""

import math
from typing import Any

from ..config import Recipe, Search
from ..contracts.prior import BasePrior
from ..files.images import Size
from ..hardware import Hardware
from ..sampling.timestep_spacing import PIPELINE_STEPS, SOLVER_STEPS
from .costs import Costs

VECTOR_READOUT_MINUTES, DEFAULT_MINUTES = 9, 14
SEARCH_FRACTION, TRAINING_FRACTION, RESERVE_FRACTION = 0.25, 0.55, 0.08
"""Upper limits. The reserve covers loading, pilot runs and scoring, and the dataset gets the remainder."""

MIN_IMAGES, MIN_DEFAULT_IMAGES, MAX_IMAGES = 64, 672, 4096
"""The larger minimum applies without `max_minutes`, so that a slow device does not get poor experts."""
MIN_TRAINING_STEPS, NOMINAL_TRAINING_STEPS = 50, 300
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 64
BACKBONE_LEARNING_RATE = 4e-3
"""For an expert that adapts the backbone. It falls with the square root of steps above the nominal count."""

MIN_TRIAL_IMAGES, MAX_TRIAL_IMAGES = 12, 128
MIN_SEARCH_TRIALS, MAX_TRIALS = 4, 16
"""Fewer trials than the minimum cannot search, so a smaller budget only verifies the initial settings."""
MAX_FUNCTION_IMAGES, MAX_FUNCTION_TRIALS, MAX_FUNCTION_TRIAL_IMAGES = 1024, 8, 32
"""Limits for a teacher that is a function of one image, whose calls may cost money as well as time."""
GUIDED_STEP_FRACTION, BACKWARD_PASS_FRACTION = 0.7, 0.5
"""Typical values: of the steps in a trial, and of a denoiser pass."""
MAX_FEEDBACK_COST = 0.1
"""Teacher feedback is searched if a label costs at most this fraction of a denoiser pass."""
VECTOR_STEP_COUNTS, MAP_STEP_COUNTS = (SOLVER_STEPS["sampling"], 24), (24, 32)
"""The default `sampling.steps` of our solver: the larger if the largest search is affordable with it."""

HOST_BATCH_SIZE, ACCELERATOR_BATCH_PIXELS, MAX_ACCELERATOR_BATCH_SIZE = 16, 2**20, 128
MIN_SHARD_SIZE = 32


def get_memory_defaults(prior: BasePrior, hardware: Hardware, size: Size | None) -> dict[str, Any]:
    """Return the recipe defaults that depend only on the device and on the image size."""
    if hardware.device.type == "cpu":
        return {"data": {"batch_size": HOST_BATCH_SIZE}, "training": {"window_mb": 512}}
    image_count = max(ACCELERATOR_BATCH_PIXELS // math.prod(prior.get_image_size(size)), 1)
    batch_size = min(2 ** int(math.log2(image_count)), MAX_ACCELERATOR_BATCH_SIZE)
    data = {"batch_size": batch_size, "shard": max(batch_size, MIN_SHARD_SIZE)}
    return {"data": data, "training": {"window_mb": 4096}}


def _clamp(value: float, low: int, high: int) -> int:
    return min(max(int(value), low), high)


def estimate_search_seconds(costs: Costs, recipe: Recipe, search: Search) -> float:
    """Return the time of one unguided trial, and of the guided trials with the experts of `recipe`."""
    unguided_seconds = (search.steps + 2) * costs.pass_seconds + costs.label_seconds  # 2 for the features
    step_seconds = BACKWARD_PASS_FRACTION * costs.pass_seconds + costs.get_example_seconds(recipe)
    guided_seconds = unguided_seconds + GUIDED_STEP_FRACTION * search.steps * step_seconds
    return search.images * (unguided_seconds + search.trials * guided_seconds)


def estimate_training_seconds(costs: Costs, recipe: Recipe) -> float:
    """Return the time to train all experts with `recipe`."""
    example_count = len(costs.experts.ranges) * recipe.training.steps * recipe.training.batch_size
    return example_count * costs.get_example_seconds(recipe) / costs.labels.builder.hardware.process_count


def _plan_search(costs: Costs, recipe: Recipe, seconds: float) -> Search:
    def estimate_seconds(trials: int, images: int, steps: int) -> float:
        return estimate_search_seconds(costs, recipe, Search(trials=trials, images=images, steps=steps))

    teacher = costs.labels.teacher
    steps, more_steps = MAP_STEP_COUNTS if len(teacher.shape) == 3 else VECTOR_STEP_COUNTS
    if costs.labels.builder.runner.has_own_scheduler:
        steps = PIPELINE_STEPS["sampling"]
    elif estimate_seconds(MAX_TRIALS, MAX_TRIAL_IMAGES, more_steps) <= seconds:
        steps = more_steps
    sample_seconds = estimate_seconds(MAX_TRIALS, MAX_TRIAL_IMAGES, steps) / MAX_TRIALS / MAX_TRIAL_IMAGES
    sample_count = seconds / sample_seconds
    images = _clamp(2 * math.sqrt(sample_count), MIN_TRIAL_IMAGES, MAX_TRIAL_IMAGES)  # four per trial
    trials = min(int(sample_count / images) - 1, MAX_TRIALS)
    if trials < MIN_SEARCH_TRIALS:
        trials, images = 1, MIN_TRIAL_IMAGES
    if not teacher.backbone.batched:
        trials, images = min(trials, MAX_FUNCTION_TRIALS), min(images, MAX_FUNCTION_TRIAL_IMAGES)
    is_teacher_cheap = costs.label_seconds <= MAX_FEEDBACK_COST * costs.pass_seconds
    feedback = is_teacher_cheap and teacher.backbone.batched
    return Search(trials=trials, images=images, steps=steps, feedback=feedback)


def _plan_training(costs: Costs, recipe: Recipe, seconds: float) -> dict[str, Any]:
    experts, process_count = costs.experts, costs.labels.builder.hardware.process_count

    def count_examples(defaults: dict[str, Any]) -> float:
        example_seconds = costs.get_example_seconds(recipe.with_defaults(defaults))
        return seconds * process_count / len(experts.ranges) / example_seconds

    # A larger expert is selected only if it can still be trained for the nominal number of steps.
    cheapest, *larger = [
        {recipe.kind: entry} for entry in experts.kind.list_size_settings(experts.create_spec())
    ] or [{}]
    defaults, nominal_count = cheapest, NOMINAL_TRAINING_STEPS * MAX_BATCH_SIZE
    for candidate in larger:
        if count_examples(defaults) < nominal_count or count_examples(candidate) < nominal_count:
            break
        defaults = candidate
    example_count = count_examples(defaults)
    batch_size = 2 ** int(
        math.log2(_clamp(example_count / NOMINAL_TRAINING_STEPS, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    )
    batch_size = max(batch_size, 2 * recipe.training.accumulate * process_count)
    batch_size = recipe.with_defaults({"training": {"batch_size": batch_size}}).training.batch_size
    steps = _clamp(example_count / batch_size // 10 * 10, MIN_TRAINING_STEPS, experts.kind.max_training_steps)
    training: dict[str, Any] = {"batch_size": batch_size, "steps": steps}
    if not experts.kind.reads_features:
        steps = recipe.with_defaults({"training": training}).training.steps
        training["learning_rate"] = BACKBONE_LEARNING_RATE * min(NOMINAL_TRAINING_STEPS / steps, 1) ** 0.5
    return defaults | {"training": training}


def _plan_dataset(costs: Costs, recipe: Recipe, seconds: float) -> int:
    labels, builder = costs.labels, costs.labels.builder
    image_seconds = len(builder.runner.levels) * costs.pass_seconds + costs.label_seconds
    affordable_count = seconds * builder.hardware.process_count / image_seconds
    disk_count = recipe.data.max_gb * 1e9 / (builder.bytes_per_image + labels.bytes_per_label)
    max_count = MAX_IMAGES if labels.teacher.backbone.batched else MAX_FUNCTION_IMAGES
    count = int(min(affordable_count, disk_count, max_count))
    min_count = MIN_IMAGES if recipe.max_minutes else MIN_DEFAULT_IMAGES
    return max(count - count % recipe.data.shard, min_count)


def fit_to_budget(recipe: Recipe, costs: Costs) -> Recipe:
    """Fill in the sizes that `recipe` leaves unset.

    Args:
        recipe: The job's settings. Its explicit values are kept, even if they exceed the budget.
        costs: The job's timings.

    Returns:
        A copy with `search`, `sampling.steps`, the training sizes and `data.budget` set.
    """
    is_vector_readout = costs.experts.kind.reads_features and len(costs.labels.teacher.shape) == 1
    seconds = 60 * (recipe.max_minutes or (VECTOR_READOUT_MINUTES if is_vector_readout else DEFAULT_MINUTES))
    recipe = recipe.with_defaults(_plan_training(costs, recipe, TRAINING_FRACTION * seconds))
    search = _plan_search(costs, recipe, SEARCH_FRACTION * seconds)
    recipe = recipe.with_defaults({"search": search.model_dump(), "sampling": {"steps": search.steps}})
    # The planned search is subtracted, not the recipe's, so that another search reuses the trained experts.
    search_seconds = estimate_search_seconds(costs, recipe, search)
    training_seconds = min(estimate_training_seconds(costs, recipe), TRAINING_FRACTION * seconds)
    dataset_seconds = (1 - RESERVE_FRACTION) * seconds - search_seconds - training_seconds
    return recipe.with_defaults({"data": {"budget": _plan_dataset(costs, recipe, dataset_seconds)}})
