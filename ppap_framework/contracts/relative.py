"""The contract for a task whose outputs are relative to a dataset."""

from abc import abstractmethod

from torch import Tensor

from .task import GuidanceTask


class RelativeTask(GuidanceTask):
    """Standardizes each output with statistics of the teacher's outputs on the training dataset.

    Experts, losses and targets all use standardized outputs.
    """

    statistics: Tensor | None = None
    """What `calibrate` returned, on the CPU; it is saved with the experts. Before training it is None, and
    `make_target` is called only to check a target."""

    @abstractmethod
    def calibrate(self, outputs: Tensor) -> Tensor:
        """Compute the statistics that are saved with the experts.

        Args:
            outputs: (N, ...) results of `read`. A backbone's float64 is preserved.

        Returns:
            A tensor of any shape.
        """

    @abstractmethod
    def standardise(self, output: Tensor, statistics: Tensor) -> Tensor:
        """Standardize outputs.

        Args:
            output: (batch, ...) results of `read`.
            statistics: The result of `calibrate`.

        Returns:
            A tensor shaped like `output`.
        """
