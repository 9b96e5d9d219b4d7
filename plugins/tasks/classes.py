"""Classes by name or index, and groups of them. The classifier and segmentation tasks share this."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ppap_framework import Backbone, InputError
from ppap_framework.contracts.task_state import SavableState
from ppap_framework.errors import format_suggestions
from ppap_framework.files.migrations import LEGACY_VOCABULARY

from .scores import TINY, ScoreOptions, Scores

CIFAR10: dict[str, list[int | str]] = {
    "airplane": [404, 895],
    "automobile": [436, 468, 511, 609, 627, 656, 751, 817],
    "bird": ["7-24", "80-100", "127-146"],
    "cat": ["281-285"],
    "deer": ["351-353"],
    "dog": ["151-268"],
    "frog": ["30-32"],
    "horse": [339, 603],
    "ship": [403, 484, 510, 554, 625, 628, 724, 780, 814, 871, 914],
    "truck": [555, 569, 675, 864, 867],
}
"""CIFAR-10's classes as ImageNet-1k indices. ImageNet has no deer, so antelopes stand in."""


class ClassOptions(ScoreOptions):
    labels: tuple[str, ...] | None = None
    """Names for the backbone's outputs, if it has none."""
    groups: dict[str, tuple[int | str, ...]] | None = None
    """Your own classes, each a list of the backbone's: names, indices, or spans such as "151-268"."""
    vocabulary: Literal["cifar10", "auto", "cifar10-0.2"] | None = None
    """Pool an ImageNet-1k backbone into CIFAR-10's classes, unless `groups` is set. "auto" skips others."""


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def find_class_index(value: Any, names: Sequence[str]) -> int:
    """Resolve a class.

    Args:
        value: An index, a label, or one of a label's comma-separated synonyms.
        names: The label of each class.

    Returns:
        The class index.
    """
    if isinstance(value, str):
        query = _normalize_name(value)
        indices = [index for index, name in enumerate(names) if _normalize_name(name) == query]
        if not indices:
            synonym_sets = (map(_normalize_name, name.split(",")) for name in names)
            indices = [index for index, synonym_set in enumerate(synonym_sets) if query in synonym_set]
        if len(indices) > 1:
            choices = "; ".join(f"{index} ({names[index]})" for index in indices)
            raise InputError(f"The class {value!r} is ambiguous. Give its index: {choices}.")
        if indices:
            return indices[0]
        if not query.isdecimal():
            synonyms = [synonym.strip() for name in names for synonym in name.split(",")]
            raise InputError(f"There is no class {value!r}. {format_suggestions(value, synonyms)}")
        value = int(query)
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < len(names):
        raise InputError(f"A class is a name, or an index from 0 to {len(names) - 1}, not {value!r:.60}.")
    return int(value)


def _find_imagenet_offset(names: Sequence[str]) -> int | None:
    """Return the index of ImageNet-1k's first class in `names`, or None for another label set."""
    if len(names) not in (1000, 1001):  # The extra class is a background, either first or last.
        return None
    for offset in range(len(names) - 999):
        if _normalize_name(names[offset]).startswith(("tench", "n01440764")):
            return offset
    return None


class Classes(SavableState):
    """A task's classes: the backbone's own, or groups of them."""

    def __init__(self, options: ClassOptions, backbone: Backbone, scores: Scores) -> None:
        count, self.multi_label = scores.count, scores.multi_label
        labels = options.labels or backbone.labels
        if labels and len(labels) == 1 and scores.single:
            labels = [f"not {labels[0].split(',')[0]}", labels[0]]
        if labels and len(labels) != count:
            raise InputError(f"There are {len(labels)} labels for a backbone with {count} classes.")
        self.names = list(labels or map(str, range(count)))
        imagenet_offset = _find_imagenet_offset(self.names)
        if options.vocabulary == LEGACY_VOCABULARY:
            imagenet_offset = 0 if count == 1000 and self.names[0].startswith("tench") else None
        if options.vocabulary == "cifar10" and imagenet_offset is None and not options.groups:
            raise InputError(
                f'options.vocabulary="cifar10" needs ImageNet-1k labels, but the backbone has {count} other '
                "classes. Remove the option, or set options.labels or options.groups."
            )
        self.vocabulary = bool(options.vocabulary and imagenet_offset is not None and not options.groups)
        groups: Mapping[str, Sequence[int | str]] = CIFAR10 if self.vocabulary else options.groups or {}
        self.members = [self._resolve_members(name, members) for name, members in groups.items()]
        if self.vocabulary and imagenet_offset:
            self.members = [[index + imagenet_offset for index in group] for group in self.members]
        ungrouped = sorted(set(range(count)).difference(*self.members))
        if groups:
            self.names = list(groups)
            if ungrouped and not self.vocabulary:
                self.names.append("everything else")
                self.members.append(ungrouped)

    def _resolve_members(self, group: str, members: Sequence[int | str]) -> list[int]:
        indices: set[int] = set()
        for member in members:
            span = re.fullmatch(r"(\d+)\s*-\s*(\d+)", str(member))
            bounds = span.groups() if span else (member, member)
            first, last = (find_class_index(bound, self.names) for bound in bounds)
            indices.update(range(first, last + 1))
        if not indices:
            raise InputError(f"The group {group!r} is empty.")
        return sorted(indices)

    def pool_logits(self, logits: Tensor) -> Tensor:
        """Pool classes into groups: sum their probabilities, or use a noisy OR if `multi_label`.

        Args:
            logits: (batch, classes, ...) logits.

        Returns:
            (batch, groups, ...) logits.
        """
        if not self.members:
            return logits
        if self.multi_label:
            neg_log_none = torch.stack([F.softplus(logits[:, members]).sum(1) for members in self.members], 1)
            return neg_log_none + (-(-neg_log_none).expm1()).clamp_min(TINY).log()
        return torch.stack([logits[:, members].logsumexp(1) for members in self.members], 1)

    def get_short_name(self, index: int) -> str:
        return self.names[index].split(",")[0]

    def get_unique_key(self, index: int) -> str | int:
        """Return the name of a class, or its index if another class has the same name."""
        name = self.names[index]
        return name if list(map(_normalize_name, self.names)).count(_normalize_name(name)) == 1 else index


def compute_balancing_offset(logits: Tensor) -> Tensor:
    """Equalize the mean class probabilities by Sinkhorn iteration.

    Args:
        logits: (N, classes) logits.

    Returns:
        (classes,) biases to add to the logits.
    """
    offset = torch.zeros(logits.shape[1])
    for _ in range(200):
        offset -= (logits + offset).log_softmax(1).logsumexp(0)
        offset -= offset.mean()
    return offset
