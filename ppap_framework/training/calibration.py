"""Searches the guidance and solver settings: minimize the teacher's loss, subject to a limit on drift."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from torch import Tensor

from .. import progress
from ..config import Guidance, Recipe
from ..contracts.rule import SearchAxis
from ..errors import InputError, NumericalError
from ..experts.calibration_record import GUIDANCE_KEYS, SOLVER_KEY, Calibration, Trial
from ..experts.expert_collection import Experts
from ..experts.manifest import Score
from ..hardware import explain_out_of_memory
from ..models.loading import create_rule, resolve_plugin_class
from .batches import RangeBatches
from .labels import Labels
from .scores import compute_standard_error, predict_validation_split
from .trials import TrialResult, TrialRunner

START_GAIN_FRACTION = 0.45
"""The search starts with guidance from the level at which experts reach this fraction of their best gain."""
LOG_SNR_STEP = 2.0
SOLVER_STEP, SOLVER_BOUNDS = -4.0, (-1, 1.4)
"""The first steps stay stochastic: they remove guidance artifacts that the drift does not detect."""
FEEDBACK_AXIS = SearchAxis({"feedback": 0.0}, 0.5, (0, 2))
MIN_RELATIVE_GAIN = 0.005
"""A smaller fraction of the gain over unguided samples is not worth a stronger setting."""
MIN_STEP_FRACTION = 0.25
"""The search ends when its trust region is smaller than this fraction of each axis's step."""


def get_calibration_settings(recipe: Recipe) -> Guidance | None:
    """Return the guidance settings that calibration starts from.

    Args:
        recipe: The job's settings.

    Returns:
        `recipe.guidance` without the values that calibration selects, so that the result does not depend on
        them. None if `training.calibrate` is false, or if the rule is not calibrated.
    """
    if not recipe.training.calibrate:
        return None
    search_space = resolve_plugin_class("rules", recipe.guidance.rule).search_space
    calibrated_names = {*GUIDANCE_KEYS, *(name for axis in search_space for name in axis.start)}
    settings = recipe.guidance.model_copy(update=dict.fromkeys(calibrated_names))
    try:
        rule = create_rule(settings)
    except InputError:  # the rule requires one of these settings, as `constant` requires `scale`
        settings, rule = recipe.guidance, create_rule(recipe.guidance)
    return settings if rule.calibrates else None


def compute_initial_interval(scores: Sequence[Score], floors: Sequence[float]) -> tuple[float, float]:
    """Return the log SNRs from where the label is predictable until the last range, which only adds detail.

    Args:
        scores: Validation scores, one per expert, from low noise to high.
        floors: Lowest log SNR of each expert's range.
    """
    ceilings = [floors[0] + 2, *floors[:-1]]
    rows = [
        ((floor + ceiling) / 2, score.chance_loss - score.loss)
        for score, floor, ceiling in zip(scores, floors, ceilings, strict=True)
        if score.loss is not None and score.chance_loss is not None
    ]
    if len(rows) < 3:
        return floors[-1], max(floors[0], 0) + LOG_SNR_STEP
    midpoints, gains = zip(*reversed(rows), strict=True)  # in sampling order
    max_gains = np.maximum.accumulate(gains)
    start = float(np.interp(START_GAIN_FRACTION * max_gains[-1], max_gains, midpoints))
    # If most of the gain comes at high log SNR, guidance would start after the image content is fixed.
    start = min(start, midpoints[1])
    return start, max(floors[0] - 1, start + 2 * LOG_SNR_STEP)


def select_trial(results: Sequence[TrialResult], unguided_losses: Tensor, max_drift: float) -> int:
    """Return the index of the realistic trial with the lowest loss, or else the effective one of least drift.

    Losses within a standard error are tied. A tie goes to the initial settings, and then to the least drift.
    """
    effective = [i for i, result in enumerate(results) if _is_lower(result.losses, unguided_losses)]
    realistic = [index for index in effective if _is_realistic(results[index], max_drift)]
    if not realistic:
        return min(effective, key=lambda index: results[index].drift, default=0)
    best_losses = min((results[index].losses for index in realistic), key=lambda losses: float(losses.mean()))
    tolerance = MIN_RELATIVE_GAIN * (unguided_losses - best_losses).mean()
    tied = [index for index in realistic if not _is_lower(best_losses + tolerance, results[index].losses)]
    return 0 if 0 in tied else min(tied, key=lambda index: results[index].drift)


def _is_lower(losses: Tensor, other_losses: Tensor) -> bool:
    gains = other_losses - losses
    return bool(gains.mean() > compute_standard_error(gains))


def _is_realistic(result: TrialResult, max_drift: float) -> bool:
    """The standard error is granted, or a few samples would often reject a good setting."""
    return result.drift - result.drift_error <= max_drift


class Calibrator:
    """Selects the unset `settings` for uncalibrated `experts`, using the prior and dataset of `labels`."""

    def __init__(self, experts: Experts, labels: Labels, settings: Guidance) -> None:
        self.experts, self.labels, self.settings = experts, labels, settings
        self.search = experts.recipe.search
        self.runner = TrialRunner(experts, labels, settings)
        self.trials: list[tuple[dict[str, float], TrialResult]] = []

    def run(self) -> Calibration:
        """Run up to `search.trials` trials, and return the settings of the best."""
        ranges = self.experts.ranges
        range_index = len(ranges) // 3
        expert = self.experts.get_expert(ranges.floors[range_index])
        outputs, _, _ = predict_validation_split(RangeBatches(self.labels, expert, ranges, range_index))
        axes = self._create_search_space(self.runner.compute_loss_matrix(outputs))
        initial = Calibration(
            images=self.search.images, output_mean=float(outputs.mean()), output_std=float(outputs.std())
        ).with_settings(_get_settings(axes, []))
        try:
            with explain_out_of_memory("Lower data.batch_size."):
                self._minimize_loss(axes, initial)
        except NumericalError as error:  # the trained experts and the earlier trials are kept
            progress.emit_warning(f"Calibration stopped. {error}")
        return self._summarize_trials(initial) if self.trials else initial

    def _create_search_space(self, validation_losses: Tensor) -> list[SearchAxis]:
        """List the axes in order of influence, because a small budget searches only the first few."""
        loss_std = float(validation_losses.var(1).mean().sqrt())

        def adapt_to_loss(axis: SearchAxis) -> SearchAxis:
            start = dict(axis.start)
            if (scale := start.pop("scale", None)) and 0 < loss_std < math.inf:
                start["scale"] = scale / loss_std
            if validation_losses.min() < 0:  # the Polyak step assumes a minimum of 0
                start.pop("max_polyak_ratio", None)
            return replace(axis, start=start)

        rule_axes = [adapt_to_loss(axis) for axis in create_rule(self.settings).search_space]
        min_log_snr, max_log_snr = compute_initial_interval(self.experts.scores, self.experts.manifest.floors)
        threshold = self.runner.solver.deterministic_from_log_snr
        return [
            *rule_axes[:1],
            *(
                [SearchAxis({SOLVER_KEY: threshold}, SOLVER_STEP, SOLVER_BOUNDS)]
                if threshold is not None
                else []
            ),
            SearchAxis({"min_log_snr": min_log_snr}, -LOG_SNR_STEP),
            *([FEEDBACK_AXIS] if self.search.feedback else []),
            SearchAxis({"max_log_snr": max_log_snr}, LOG_SNR_STEP),
            *rule_axes[1:],
        ]

    def _minimize_loss(self, axes: Sequence[SearchAxis], initial: Calibration) -> None:
        """Run COBYLA, which needs few evaluations and no gradient, and follows a constraint's boundary."""
        from scipy import optimize

        searched_axes = axes[: self.search.trials // 2]
        with progress.create_progress_bar(self.search.trials, "calibrating", "trial") as progress_bar:

            @cache
            def evaluate(*position: float) -> TrialResult:
                settings = _get_settings(axes, position)
                self.trials.append((settings, self.runner.run_trial(initial.with_settings(settings))))
                progress_bar.update()
                return self.trials[-1][1]

            def compute_margin(position: np.ndarray) -> float:
                result = evaluate(*position)
                return 1 - (result.drift - result.drift_error) / self.search.max_drift

            def stop_if_solved(position: np.ndarray) -> None:
                result, unguided_loss = evaluate(*position), self.runner.unguided[0].mean()
                is_solved = 0 <= result.losses.mean() <= MIN_RELATIVE_GAIN * unguided_loss
                if is_solved and _is_realistic(result, self.search.max_drift):
                    raise StopIteration

            origin = np.zeros(len(searched_axes))
            evaluate(*origin)
            loss_scale = float(self.runner.unguided[0].std()) or 1.0
            if self.search.trials >= len(searched_axes) + 2:
                optimize.minimize(
                    lambda position: float(evaluate(*position).losses.mean()) / loss_scale,
                    origin,
                    method="COBYLA",
                    bounds=[axis.bounds for axis in searched_axes],
                    constraints={"type": "ineq", "fun": compute_margin},
                    callback=stop_if_solved,
                    options={"rhobeg": 1.0, "tol": MIN_STEP_FRACTION, "maxiter": self.search.trials},
                )
            progress_bar.total = len(self.trials)

    def _summarize_trials(self, initial: Calibration) -> Calibration:
        unguided_losses, results = self.runner.unguided[0], [result for _, result in self.trials]
        records = [
            Trial(
                settings=settings,
                loss=float(result.losses.mean()),
                realism={"drift": result.drift, "standard error": result.drift_error},
                helps=_is_lower(result.losses, unguided_losses),
            )
            for settings, result in self.trials
        ]
        index = select_trial(results, unguided_losses, self.search.max_drift)
        summary = {
            "helps": records[index].helps,
            "is_realistic": _is_realistic(results[index], self.search.max_drift),
            "unguided_loss": float(unguided_losses.mean()),
            "trials": tuple(records),
        }
        return initial.with_settings(records[index].settings).model_copy(update=summary)


def _get_settings(axes: Sequence[SearchAxis], position: Sequence[float]) -> dict[str, float]:
    """Return the settings at `position`. Axes beyond its length stay at their start."""
    settings: dict[str, float] = {}
    for index, axis in enumerate(axes):
        settings |= axis.get_settings(float(position[index]) if index < len(position) else 0)
    return settings
