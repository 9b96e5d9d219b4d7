"""Classifier targets as logits.

A single-label target holds log probabilities, and a `Not` is -inf at each excluded class.
A multi-label target holds one logit per label, and 0 leaves a label unconstrained.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ppap_framework import InputError

from ..classes import Classes, find_class_index

MAX_LOGIT = 30.0
"""The logit magnitude that represents a probability of 0 or 1."""
MAX_CAPTION_LABELS = 3


def build_target_logits(weights: Mapping[Any, Any], classes: Classes) -> Tensor:
    """Return (classes,) logits for unnormalized class weights, or for multi-label probabilities."""
    weight_by_index: dict[int, float] = {}
    max_weight = 1 if classes.multi_label else math.inf
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not math.isfinite(weight) or not 0 <= float(weight) <= max_weight:
            span = "from 0 to 1" if classes.multi_label else "from 0 up"
            raise InputError(f"The weight of {name!r} must be a number {span}, not {weight!r:.40}.")
        if (index := find_class_index(name, classes.names)) in weight_by_index:
            raise InputError(f"The class {classes.get_short_name(index)!r} is named twice.")
        weight_by_index[index] = float(weight)
    default_weight = 0.5 if classes.multi_label else 0.0
    class_weights = torch.tensor(
        [weight_by_index.get(index, default_weight) for index in range(len(classes.names))]
    )
    if (class_weights == default_weight).all():
        raise InputError(f"The target {dict(weights)!r:.80} asks for nothing. Give a class the weight 1.")
    logits = class_weights.logit() if classes.multi_label else (class_weights / class_weights.sum()).log()
    return logits.clamp(-MAX_LOGIT, MAX_LOGIT)


def build_exclusion_logits(names: Sequence[Any], classes: Classes) -> Tensor:
    """Return (classes,) logits that exclude the classes in `names`."""
    logits = torch.zeros(len(classes.names))
    indices = [find_class_index(name, classes.names) for name in names]
    logits[indices] = -MAX_LOGIT if classes.multi_label else -math.inf
    if logits.isneginf().all():
        raise InputError("This Not names every class, so no image could meet it.")
    return logits


def format_caption(logits: Tensor, classes: Classes) -> str:
    """Format the (classes,) logits of a target or an output."""
    if logits.isnan().any():
        return "NaN"
    ranked = logits.argsort(descending=True, stable=True).tolist()
    is_excluded = logits == -MAX_LOGIT
    if classes.multi_label:
        words = [classes.get_short_name(index) for index in ranked[:MAX_CAPTION_LABELS] if logits[index] > 0]
        words += [f"not {classes.get_short_name(index)}" for index in ranked if is_excluded[index]]
        return ", ".join(words) or "none"
    if logits.isneginf().any():
        excluded_names = [classes.get_short_name(index) for index in ranked if logits[index].isneginf()]
        return f"not {', '.join(excluded_names)}"
    included = [index for index in ranked if logits[index] > -MAX_LOGIT] if is_excluded.any() else []
    if len(included) > 1:
        probabilities = logits.softmax(0)
        return ", ".join(f"{classes.get_short_name(index)} {probabilities[index]:.0%}" for index in included)
    return classes.get_short_name(ranked[0])
