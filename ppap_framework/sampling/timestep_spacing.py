"""Resolving `spacing="auto"` from the log SNR at which a prior's images start to emerge from the noise.

The first principal component of the images, with variance v, exceeds the noise from log SNR -log(v), the
"onset". The image content is fixed within the next few units of log SNR, for any image size and schedule.
"""

import math
from contextlib import suppress
from typing import Any

import torch

from ..config import Recipe, Solver
from ..contracts.prior import BasePrior
from ..errors import ResourceError
from ..files import cache, parsing, storage
from ..files.images import Size
from ..hardware import Hardware
from ..noise import create_generator
from .prior_identity import identify_prior
from .runner import Batch, create_runner

SOLVER_STEPS = {"data": 8, "sampling": 16}
PIPELINE_STEPS = {"data": 20, "sampling": 25}
"""A pipeline's own scheduler needs more steps, because its spacing is not fitted to the prior."""
PILOT_IMAGES, PILOT_STEPS = 16, 5
MAX_START_LOG_SNR = -math.log(250)
"""Sampling starts from pure noise, which approximates x_t only while the SNR is below 1/250."""


def _measure_onset(prior: BasePrior, hardware: Hardware, size: Size | None, batch_size: int) -> float:
    start = -math.log(math.prod(prior.get_sample_shape(size)))  # no component exceeds the total variance
    settings = Solver(
        solver="dpm++",
        steps=PILOT_STEPS,
        spacing="focused",
        start_log_snr=start,
        stop_log_snr=0,
        focus=start / 2,
        size=size,
    )
    runner = create_runner(prior, settings, hardware)
    all_prompts = prior.classes or [""]
    batches = []
    for first_index in range(0, PILOT_IMAGES, batch_size):
        indices = range(PILOT_IMAGES)[first_index : first_index + batch_size]
        generators = [create_generator("probe", index) for index in indices]
        prompts = [all_prompts[index % len(all_prompts)] for index in indices]
        batches.append(runner.generate_samples(Batch(generators, prompts)))
    samples = torch.cat(batches).flatten(1).cpu()
    variance = torch.linalg.svdvals(samples - samples.mean(0))[0] ** 2 / len(samples)
    return round(-4 * math.log(max(float(variance), 1.0))) / 4


def get_onset(prior: BasePrior, hardware: Hardware, size: Size | None, batch_size: int) -> float:
    """Return the onset log SNR, to a multiple of 0.25. It is measured once and cached."""
    prior_key = identify_prior(prior, hardware, size).source.fingerprint
    path = cache.get_cache_directory() / "onsets" / f"{prior_key}.json"
    if path.exists():
        return parsing.read_json(path)
    onset = _measure_onset(prior, hardware, size, batch_size)
    with suppress(ResourceError):
        storage.write_json(path, onset)
    return onset


def _get_dataset_solver_config(onset: float) -> dict[str, Any]:
    """In few steps most solvers lose contrast. SA-Solver's extrapolation compensates for that."""
    return {
        "solver": "sa",
        "eta": 0.3,
        "start_log_snr": min(onset - 1.25, MAX_START_LOG_SNR),
        "focus": onset + 5,
        "focus_width": 3.0,
        "stop_log_snr": 5.5,
    }


def _get_sampling_solver_config(onset: float) -> dict[str, Any]:
    """Early stochastic steps correct the content and remove guidance artifacts. Late ones blur detail."""
    return {
        "start_log_snr": min(onset - 0.5, MAX_START_LOG_SNR),
        "focus": onset + 3.5,
        "focus_width": 2.2,
        "deterministic_from_log_snr": onset + 8.5,
        "extrapolation": 0.7,
        "extrapolate_guidance": False,
    }


def resolve_solver(
    recipe: Recipe, section: str, prior: BasePrior, hardware: Hardware, is_calibrated: bool = False
) -> Recipe:
    """Fill in the step count of a section, and replace an `auto` spacing by a `focused` one.

    Args:
        recipe: Its explicit settings are kept.
        section: "data" or "sampling".
        prior: A pipeline keeps the spacing of its own scheduler.
        hardware: Runs the prior, unless its onset is cached.
        is_calibrated: Whether to leave `deterministic_from_log_snr` for a calibration to supply.

    Returns:
        A copy of `recipe`.
    """
    settings = getattr(recipe, section)
    if create_runner(prior, settings, hardware).has_own_scheduler:
        return recipe.with_defaults({section: {"steps": PIPELINE_STEPS[section]}})
    recipe = recipe.with_defaults({section: {"steps": SOLVER_STEPS[section]}})
    if settings.spacing != "auto":
        return recipe
    onset = hardware.broadcast_object(
        get_onset(prior, hardware, settings.size, settings.batch_size or PILOT_IMAGES)
    )
    explicit = settings.model_dump(exclude_unset=True, exclude_none=True)
    defaults = _get_dataset_solver_config(onset) if section == "data" else _get_sampling_solver_config(onset)
    if explicit.get("solver", "auto") == "auto":
        explicit.pop("solver", None)
    else:
        defaults["eta"] = 0.0
    if is_calibrated:
        del defaults["deterministic_from_log_snr"]
    return recipe.with_settings({section: defaults | explicit | {"spacing": "focused"}})
