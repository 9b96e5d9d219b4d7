"""The files of a run's output directory, which is a dataset in the `imagefolder` layout of `datasets`."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..files import images
from ..files.images import Size
from ..files.output_directory import OutputDirectory
from ..sampling.scoring import GeneratedImage
from .image_collection import ImageCollection
from .metadata import create_annotation, get_column_suffix
from .run import Run

RUN_RECORD_FILE, GRID_FILE, METADATA_FILE = "run.json", "grid.png", "images/metadata.jsonl"


def get_image_name(index: int) -> str:
    return f"images/{index:05d}.png"


def parse_image_index(name: str) -> int:
    return int(Path(name).stem)


def _get_map_name(index: int, guide_index: int) -> str:
    return f"images/maps{get_column_suffix(guide_index)}/{index:05d}.png"


def _find_map_guides(run: Run) -> list[int]:
    """Return the indices of the guides whose output is a map that their task draws as an image."""
    teachers = [guide.teacher for guide in run.resolved]
    generator = torch.Generator().manual_seed(0)
    return [
        guide_index
        for guide_index, teacher in enumerate(teachers)
        if len(teacher.shape) == 3
        and isinstance(teacher.task.draw(torch.rand(teacher.shape, generator=generator)), Tensor)
    ]


def create_output_directory(out: str | Path, run: Run, overwrite: bool, maps: bool = True) -> OutputDirectory:
    """Return the directory for the files of `run`, without creating it. `maps` adds the teachers' maps."""
    path, edit = Path(out).expanduser(), run.sampler.edit
    guide_indices = _find_map_guides(run) if maps else []
    parts: dict[str, str] = {}
    for index, identity in enumerate(run.image_identities):
        map_names = [_get_map_name(index, guide_index) for guide_index in guide_indices]
        parts |= dict.fromkeys([get_image_name(index), *map_names], identity)
    image_directory = (path / "images").resolve()
    for source in (*edit.image_sources, *edit.mask_sources) if edit else ():
        if isinstance(source, Path) and source.resolve().is_relative_to(image_directory):
            raise InputError(f"The input {source} is in the output's images. Choose another directory.")
    summaries = (RUN_RECORD_FILE, GRID_FILE, METADATA_FILE)
    return OutputDirectory(path, RUN_RECORD_FILE, run.identity, overwrite, parts, summaries)


def list_missing_files(directory: OutputDirectory, run: Run, finished: Iterable[str]) -> set[str]:
    """Return the names of the images and maps that `run` can write and that are not in `finished`."""
    has_maps = len(directory.parts) > run.image_count and run.can_evaluate
    names = directory.parts.keys() if has_maps else map(get_image_name, range(run.image_count))
    return set(names).difference(finished)


def _encode_map(drawing: Tensor, size: Size) -> bytes:
    """Encode a PNG of this size. Colors represent classes and are not interpolated; grayscale has 16 bits."""
    drawing = drawing.float().nan_to_num(0)
    if len(drawing) == 3:
        return images.encode_png(images.to_pil(drawing).resize(size[::-1], Image.Resampling.NEAREST))
    gray = images.resize_batch(drawing[None], size)[0, 0].clamp(0, 1) * np.iinfo(np.uint16).max
    return images.encode_png(Image.fromarray(gray.round().numpy().astype(np.uint16)))


def write_images(directory: OutputDirectory, run: Run, batch: Sequence[GeneratedImage]) -> None:
    """Write the images and their maps, and store their annotations in the ledger."""
    files, annotations = {}, {}
    for image in batch:
        for guide_index, evaluation in enumerate(image.evaluations):
            if (name := _get_map_name(image.index, guide_index)) in directory.parts:
                drawing = run.resolved[guide_index].teacher.task.draw(evaluation.output.nan_to_num(0, 0, 0))
                assert isinstance(drawing, Tensor)
                files[name] = _encode_map(drawing, (image.rgb.shape[1], image.rgb.shape[2]))
        files[get_image_name(image.index)] = images.encode_png(images.to_pil(image.rgb))
        annotations[get_image_name(image.index)] = create_annotation(run.resolved, image)
    if files:
        directory.write_files(files, run.sampler.hardware.rank, annotations)


def write_summaries(
    directory: OutputDirectory, result: ImageCollection, render_grid: Callable[[], Image.Image]
) -> None:
    """Write the metadata, the grid and finally the run record."""
    guide_indices = _find_map_guides(result.run) if result.run.can_evaluate else []
    lines = []
    for row in result.iterate_metadata():
        names = {"file_name": get_image_name(row["index"])}
        for guide_index in guide_indices:
            names[f"map{get_column_suffix(guide_index)}_file_name"] = _get_map_name(row["index"], guide_index)
        relative_names = {column: name.removeprefix("images/") for column, name in names.items()}
        lines.append(json.dumps(relative_names | row) + "\n")
    directory.write_files({METADATA_FILE: "".join(lines).encode()})
    directory.write_files({GRID_FILE: images.encode_png(render_grid())})
    directory.write_record({**result.record, "seconds": result.seconds, "summary": asdict(result.summary)})
