"""Sampling the images of a run into memory, an output directory or the cache."""

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from .. import progress
from ..errors import InputError
from ..files import cache
from ..files.output_directory import LedgerEntry, OutputDirectory
from ..sampling import best_of_n
from ..sampling.scoring import GeneratedImage, evaluate_images
from . import dataset_writer
from .dataset_writer import get_image_name, parse_image_index
from .image_collection import StoredImages
from .metadata import Annotations
from .result import Result
from .run import Run


def sample_to_memory(run: Run) -> Result:
    """Sample in one process. The teachers run only if they must select among attempts."""
    annotations, start_time = Annotations(run), time.perf_counter()
    rgb_by_index: dict[int, Tensor] = {}
    for batch, _ in _generate_batches(run, run.sampler.split_into_batches(), {}):
        annotations.add_images(batch)
        rgb_by_index |= {image.index: image.rgb for image in batch}
    ordered = [rgb_by_index[index] for index in sorted(rgb_by_index)]
    rgb = torch.stack(ordered) if ordered else torch.empty(0, 3, *run.image_size)
    result = Result(run, rgb, annotations, time.perf_counter() - start_time)
    result.warn_about_failures()
    return result


def sample_to_directory(run: Run, directory: OutputDirectory, grid: bool) -> Result:
    """Complete the dataset in `directory`. With `grid`, its grid includes unguided images."""
    hardware = run.sampler.hardware
    with nullcontext() if hardware.rank else directory.acquire_lock(directory.parts):
        result = _stream_images(run, directory, should_evaluate=run.can_evaluate)
        if run.fits_memory and not hardware.group:  # A later run may replace the files.
            result = Result(run, result.images, result.annotations, result.seconds)
        if not hardware.rank:
            dataset_writer.write_summaries(directory, result, lambda: result.grid(grid))
            contents = f"{len(result)} images, their metadata and {dataset_writer.GRID_FILE}"
            progress.log_message(f"{directory.path} holds {contents}. {result.summary}".rstrip())
            result.warn_about_failures()
        hardware.wait_for_everyone()
    return result


def sample_to_cache(run: Run) -> Result:
    """Sample into a cache entry, which is deleted when the result is garbage-collected."""
    path = cache.get_cache_directory() / "results" / run.identity
    directory = dataset_writer.create_output_directory(path, run, overwrite=True, maps=False)
    with ExitStack() as protection:
        protection.enter_context(cache.protect_entry(path))
        with nullcontext() if run.sampler.hardware.rank else directory.acquire_lock(directory.parts):
            result = _stream_images(run, directory, should_evaluate=False)
        cleanup = ExitStack()
        cleanup.callback(cache.CacheEntry(path).delete)
        cleanup.enter_context(protection.pop_all())
    weakref.finalize(result, cleanup.close)
    result.warn_about_failures()
    return result


def _generate_batches(
    run: Run, batches: Sequence[Sequence[int]], rejected_counts: Mapping[int, int]
) -> Iterator[tuple[list[GeneratedImage], dict[int, int]]]:
    """Yield final images, and with `only_satisfied` the number of rejected attempts at other images."""
    if run.max_attempts is None:
        for batch in best_of_n.generate_best_images(run.sampler, run.resolved, batches, run.best_of):
            yield batch, {}
        return
    if batches:
        progress.log_message(f"Sampling each image until it is satisfied, up to {run.max_attempts} times.")
    yield from best_of_n.generate_satisfied_images(
        run.sampler, run.resolved, batches, run.max_attempts, rejected_counts
    )


def _stream_images(run: Run, directory: OutputDirectory, should_evaluate: bool) -> Result:
    """Generate the images that `directory` lacks. Each process writes its own, one batch at a time."""
    hardware, annotations = run.sampler.hardware, Annotations(run)
    batches, rejected_counts = hardware.broadcast_object(
        ([], {}) if hardware.rank else _plan_batches(run, directory)
    )
    start_time = time.perf_counter()

    def write_batch(batch: Sequence[GeneratedImage], rejected: Mapping[int, int]) -> None:
        dataset_writer.write_images(directory, run, batch)
        directory.write_progress(
            {get_image_name(index): rejected[index] for index in rejected}, hardware.rank
        )

    local_batches = hardware.split_between_processes(batches)
    with ThreadPoolExecutor(1) as writer:  # one batch is encoded and written while the next is sampled
        pending_write = writer.submit(write_batch, [], {})
        for batch, rejected in _generate_batches(run, local_batches, rejected_counts):
            if should_evaluate:
                batch = evaluate_images(run.resolved, batch)
            annotations.add_images(batch)
            pending_write.result()
            pending_write = writer.submit(write_batch, batch, rejected)
        pending_write.result()
    hardware.wait_for_everyone()
    seconds = time.perf_counter() - start_time
    entries = hardware.broadcast_object([] if hardware.rank else _list_finished_images(run, directory))
    annotations.encoded = {parse_image_index(entry.name): entry.note for entry in entries}
    stored_images = StoredImages(replace(directory, path=directory.path.absolute()), entries)
    return Result(run, stored_images, annotations, seconds)


def _read_rejected_counts(run: Run, directory: OutputDirectory) -> dict[int, int]:
    counts = directory.read_progress() if run.only_satisfied else {}
    return {parse_image_index(name): count for name, count in counts.items() if name in directory.parts}


def _find_exhausted_indices(run: Run, rejected_counts: Mapping[int, int]) -> set[int]:
    return {index for index, count in rejected_counts.items() if count >= (run.max_attempts or 0)}


def _plan_batches(run: Run, directory: OutputDirectory) -> tuple[list[list[int]], dict[int, int]]:
    """Return the batches to generate, and the number of previously rejected attempts at each image."""
    batch_size, rejected_counts = run.sampler.get_batch_size(), _read_rejected_counts(run, directory)
    missing_names = dataset_writer.list_missing_files(directory, run, directory.list_finished_files())
    pending = set(map(parse_image_index, missing_names))
    if not run.only_satisfied:
        # A partly written batch is generated whole, because rounding depends on the batch.
        interrupted_names = missing_names & directory.list_started_files()
        interrupted_batches = {parse_image_index(name) // batch_size for name in interrupted_names}
        pending |= {index for index in range(run.image_count) if index // batch_size in interrupted_batches}
    if existing_count := run.image_count - len(pending):
        progress.log_message(
            f"{directory.path} already holds {existing_count} of the {run.image_count} images."
        )
    indices = sorted(pending - _find_exhausted_indices(run, rejected_counts))
    batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    return batches, rejected_counts


def _list_finished_images(run: Run, directory: OutputDirectory) -> list[LedgerEntry]:
    """Return the images' ledger entries in order. Only one that reached `max_attempts` may be absent."""
    finished = directory.list_finished_files()
    exhausted = _find_exhausted_indices(run, _read_rejected_counts(run, directory))
    absent_indices = set()
    for name in sorted(dataset_writer.list_missing_files(directory, run, finished)):
        if parse_image_index(name) not in exhausted:
            raise InputError(
                f"{directory.path / name} was modified or deleted during sampling. Run it again."
            )
        absent_indices.add(parse_image_index(name))
    return [
        finished[get_image_name(index)] for index in range(run.image_count) if index not in absent_indices
    ]
