"""The paper's baselines, which train nothing."""

from typing import Self

from torch import Tensor

from ppap_framework import Expert, ExpertSpec, NoisySample


class NaiveBaseline(Expert):
    """Runs the teacher on the noisy image."""

    name = "naive"
    trains = False
    decodes = True

    def __init__(self, spec: ExpertSpec) -> None:
        super().__init__(spec)
        self.teacher = spec.teacher

    def forward(self, sample: NoisySample) -> Tensor:
        return self.teacher(sample.decode(sample.x))

    def finished(self) -> Self:
        return self


class DenoisedBaseline(NaiveBaseline):
    """Runs the teacher on the prior's predicted `x0`, as in DPS (Chung et al., 2023)."""

    name = "denoised"
    through_prior = True

    def forward(self, sample: NoisySample) -> Tensor:
        assert sample.x0 is not None
        return self.teacher(sample.decode(sample.x0))
