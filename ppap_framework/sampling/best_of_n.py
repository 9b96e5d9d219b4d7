"""`best_of` and `only_satisfied`: further attempts at the images that do not satisfy their targets.

Each attempt has its own generator, and is compared only with earlier attempts at the same image. So the
result does not depend on which images share a batch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tqdm.auto import tqdm

from .. import progress
from ..guidance.guide import ResolvedGuide
from .pruning import BatchPruned, CandidatePruner
from .sampler import Sampler
from .scoring import GeneratedImage, evaluate_images


@dataclass
class _ImageSearch:
    index: int
    attempt_count: int = 0
    allows_pruning: bool = True
    best: GeneratedImage | None = None
    pruning_threshold: float = math.inf
    """The larger of the best attempt's actual and predicted loss. Either alone prunes better attempts."""

    def is_finished(self, max_attempts: int) -> bool:
        return self.attempt_count >= max_attempts or (self.best is not None and self.best.is_satisfied)


def _get_sort_key(image: GeneratedImage) -> tuple[bool, int, float]:
    """Order attempts by usability, then by the number of unsatisfied guides, then by total loss."""
    loss = sum(evaluation.loss for evaluation in image.evaluations)
    unsatisfied_count = sum(evaluation.satisfied is False for evaluation in image.evaluations)
    return math.isnan(loss), unsatisfied_count, math.inf if math.isnan(loss) else loss


def _run_attempt(
    sampler: Sampler, guides: Sequence[ResolvedGuide], batch: Sequence[_ImageSearch], bar: tqdm
) -> None:
    """Make one more attempt at each image of `batch`, and keep it if it is the best so far."""
    keys = [(search.index, search.attempt_count) for search in batch]
    is_retry = any(search.attempt_count for search in batch)
    thresholds = [search.pruning_threshold for search in batch] if is_retry else None
    pruner = CandidatePruner(sampler, guides, [search.index for search in batch], thresholds)
    try:
        with pruner.skip_pruned_samples():
            images = sampler.generate_images(keys, pruner, bar.update)
    except BatchPruned:
        for row, search in enumerate(batch):
            search.attempt_count += row not in pruner.active_rows
        if pruner.active_rows:
            _run_attempt(sampler, guides, [batch[row] for row in pruner.active_rows], bar)
        return
    finished = [replace(images[row], rgb=images[row].rgb.clone()) for row in pruner.active_rows]
    for row, image in zip(pruner.active_rows, evaluate_images(guides, finished), strict=True):
        search = batch[row]
        if search.best is None or _get_sort_key(image) < _get_sort_key(search.best):
            search.best = image
            if search.allows_pruning:
                search.pruning_threshold = max(pruner.predicted_losses[row], _get_sort_key(image)[-1])
    for search in batch:
        search.attempt_count += 1


def _run_searches(
    sampler: Sampler, guides: Sequence[ResolvedGuide], batches: list[list[_ImageSearch]], max_attempts: int
) -> Iterator[list[_ImageSearch]]:
    """Yield each batch after an attempt. Unfinished searches are queued until they fill a batch."""
    batch_size, step_count = sampler.get_batch_size(), len(sampler.runner.levels)
    unstarted = batches[::-1]
    batches.clear()  # A finished search holds an image, which must not stay in memory.
    queue: list[_ImageSearch] = []
    with progress.create_progress_bar(len(unstarted) * step_count, "guided", "step") as bar:
        while unstarted or queue:
            if unstarted and len(queue) < batch_size:
                batch = unstarted.pop()
            else:
                batch, queue = queue[:batch_size], queue[batch_size:]
            bar.total = bar.n + (len(unstarted) + 1) * step_count
            sampler.run_within_memory(batch, partial(_run_attempt, sampler, guides, bar=bar))
            queue += [search for search in batch if not search.is_finished(max_attempts)]
            yield batch


def generate_best_images(
    sampler: Sampler, guides: Sequence[ResolvedGuide], batches: Sequence[Sequence[int]], max_attempts: int
) -> Iterator[list[GeneratedImage]]:
    """Generate each image until an attempt satisfies every guide, and otherwise keep its best attempt.

    Args:
        sampler: Generates the batches.
        guides: The guides of the run.
        batches: The image indices of each batch of first attempts.
        max_attempts: The limit for each image. With 1, the teachers do not run.

    Yields:
        The images that have become final, in any order.
    """
    if max_attempts == 1:
        yield from sampler.generate_batches(batches, guides)
        return
    searches = [[_ImageSearch(index) for index in batch] for batch in batches]
    for batch in _run_searches(sampler, guides, searches, max_attempts):
        if finished := [search.best for search in batch if search.best and search.is_finished(max_attempts)]:
            yield finished


def generate_satisfied_images(
    sampler: Sampler,
    guides: Sequence[ResolvedGuide],
    batches: Sequence[Sequence[int]],
    max_attempts: int,
    rejected_counts: Mapping[int, int],
) -> Iterator[tuple[list[GeneratedImage], dict[int, int]]]:
    """Find the first attempt at each image that satisfies every guide.

    No attempt is pruned, so the number of rejected attempts is the only state of a search.

    Args:
        sampler: Generates the batches.
        guides: The guides of the run. Their tasks must define `satisfied`.
        batches: The image indices of each initial batch.
        max_attempts: The limit for each image. An image that reaches it is never yielded.
        rejected_counts: The number of attempts that an earlier run rejected, by image index.

    Yields:
        After each batch, its satisfied images, and the updated `rejected_counts` of its other images.
    """
    searches = [
        [_ImageSearch(index, rejected_counts.get(index, 0), allows_pruning=False) for index in batch]
        for batch in batches
    ]
    for batch in _run_searches(sampler, guides, searches, max_attempts):
        satisfied = {
            search.index: search.best for search in batch if search.best and search.best.is_satisfied
        }
        rejected = {search.index: search.attempt_count for search in batch if search.index not in satisfied}
        yield list(satisfied.values()), rejected
