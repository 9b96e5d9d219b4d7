"""What `ppap.run` and `ppap.sample` return."""

from functools import cached_property
from pathlib import Path

from PIL import Image

from ..files import images
from ..hardware import isolate_torch_state
from ..sampling.scoring import Metric
from . import dataset_writer
from .image_collection import ImageCollection
from .metrics import compute_metrics
from .result_grid import render_result_grid


class Result(ImageCollection):
    """The images of a run, with their metadata, metrics and image grid."""

    def __repr__(self) -> str:
        return f"Result({len(self)} images, {self.seconds:.1f} s)"

    def _repr_png_(self) -> bytes:
        return images.encode_png(self.grid())

    @cached_property
    def _metrics(self) -> dict[bool, list[Metric]]:
        return {}

    @isolate_torch_state()
    def metrics(self, unguided: bool = True) -> list[Metric]:
        """Compute each guide's metric over all images, with its baseline and the satisfied rates.

        Args:
            unguided: Whether to sample up to 20 unguided images as the baseline of a single target.

        Returns:
            One metric for each guide. The list is empty if a teacher is not available or there is no image.
        """
        self.complete_annotations()
        if unguided not in self._metrics:
            self._metrics[unguided] = compute_metrics(self, unguided)
        return list(self._metrics[unguided])

    @isolate_torch_state()
    def grid(self, unguided: bool = True) -> Image.Image:
        """Render the first 20 images with their targets and the teachers' predictions.

        Args:
            unguided: Whether to add the unguided images with the same seeds.

        Returns:
            An RGB image.
        """
        return render_result_grid(self, self.metrics(unguided), unguided)

    @isolate_torch_state()
    def save(self, out: str | Path, overwrite: bool = False, grid: bool = False) -> Path:
        """Write the files that sampling with `out=` writes.

        Args:
            out: The output directory.
            overwrite: Whether to replace other results in it.
            grid: Whether grid.png includes unguided images.

        Returns:
            The path of the directory.
        """
        directory = dataset_writer.create_output_directory(out, self.run, overwrite)
        with directory.acquire_lock(directory.parts):
            for batch in self._evaluate_images(range(len(self))):
                dataset_writer.write_images(directory, self.run, batch)
            dataset_writer.write_summaries(directory, self, lambda: self.grid(grid))
        return directory.path
