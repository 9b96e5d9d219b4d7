"""An expert plugin: `kind="linear"` regresses the teacher's output on the pooled noisy sample."""

import math

from pydantic import BaseModel, Field
from torch import Tensor, nn

from ppap_framework import Expert, ExpertSpec, NoisySample


class Linear(Expert):
    name = "linear"

    class Options(BaseModel, extra="forbid"):
        side: int = Field(4, ge=1, le=32)
        """The height and width of the pooled sample."""

    def __init__(self, spec: ExpertSpec) -> None:
        super().__init__(spec)
        self.pool = nn.AdaptiveAvgPool2d(self.options.side)
        self.output_shape = spec.teacher.shape
        input_size = spec.space.shape[0] * self.options.side**2
        self.layer = nn.Linear(input_size, math.prod(self.output_shape))
        nn.init.zeros_(self.layer.weight)

    def forward(self, sample: NoisySample) -> Tensor:
        pooled = self.pool(sample.x).flatten(1)
        return self.layer(pooled).unflatten(1, self.output_shape)
