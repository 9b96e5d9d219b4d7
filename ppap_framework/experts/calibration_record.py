"""The result of calibration, as experts.json stores it."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import Field

from ..config import Guidance, Section, Solver
from ..progress import format_table

GUIDANCE_KEYS = ("cap", "scale", "max_polyak_ratio", "smoothing", "min_log_snr", "max_log_snr", "feedback")
SOLVER_KEY = "deterministic_from_log_snr"
S = TypeVar("S", bound=Solver)


class Trial(Section):
    """Calibration samples with one group of settings, compared with unguided samples from the same seeds."""

    settings: dict[str, float]
    loss: float
    """The mean guidance loss of the teacher's output."""
    realism: dict[str, float]
    """Measures of the distance to unguided samples, by name."""
    helps: bool
    """Whether the loss is significantly below that of the unguided samples."""


class Calibration(Section):
    """Guidance and solver settings that were searched after training. A recipe's own take precedence."""

    cap: float | None = Field(default=None, gt=0)
    scale: float | None = Field(default=None, gt=0)
    max_polyak_ratio: float | None = Field(default=None, gt=0)
    smoothing: float | None = None
    min_log_snr: float | None = None
    max_log_snr: float | None = None
    feedback: float | None = Field(default=None, ge=0, le=1)
    deterministic_from_log_snr: float | None = None
    rule_settings: dict[str, float] = Field(default_factory=dict)
    """The other settings in the search space of a plugin's rule."""
    images: int
    """The number of calibration samples in each trial."""
    helps: bool = False
    """Whether guided samples had a lower loss than unguided ones. False means that calibration failed."""
    is_realistic: bool = True
    """Whether the selected trial met `search.max_drift`."""
    unguided_loss: float | None = None
    output_mean: float = 0.0
    output_std: float = 1.0
    """Of all values of an expert's validation outputs. They set the scale of a custom loss."""
    trials: tuple[Trial, ...] = ()

    @property
    def guidance_settings(self) -> dict[str, float]:
        return self.model_dump(include=set(GUIDANCE_KEYS), exclude_none=True) | self.rule_settings

    def with_settings(self, settings: Mapping[str, float]) -> "Calibration":
        """Return a copy with the `settings` of a trial."""
        own = {name: value for name, value in settings.items() if name in (*GUIDANCE_KEYS, SOLVER_KEY)}
        rule_settings = {name: value for name, value in settings.items() if name not in own}
        return self.model_copy(update=own | {"rule_settings": rule_settings})

    def apply_to(self, settings: Guidance) -> Guidance:
        """Return `settings` with the calibrated value for each setting that is None."""
        values = self.guidance_settings
        unset = {name: values[name] for name in values if getattr(settings, name, 0) is None}
        return settings.model_copy(update=unset)

    def apply_to_solver(self, settings: S) -> S:
        """Return `settings` with the calibrated `deterministic_from_log_snr`, unless it has its own."""
        if settings.deterministic_from_log_snr is not None:
            return settings
        return settings.model_copy(update=self.model_dump(include={SOLVER_KEY}))

    def format_summary(self) -> str:
        """Return the calibrated settings, and a table of the trials with the settings that they vary."""
        settings = self.guidance_settings | self.model_dump(include={SOLVER_KEY}, exclude_none=True)
        settings_text = ", ".join(f"{name} {value:.3g}" for name, value in settings.items())
        heading = f"calibrated on {self.images} samples: {settings_text}"
        if not self.trials:
            return heading
        first = self.trials[0]
        varied = [name for name in first.settings if len({t.settings.get(name) for t in self.trials}) > 1]
        rows = [
            ["trial", "guidance loss", *first.realism, *varied],
            ["unguided", f"{self.unguided_loss or 0:.3g}", *[""] * (len(first.realism) + len(varied))],
        ]
        for number, trial in enumerate(self.trials, 1):
            values = [trial.loss, *trial.realism.values(), *(trial.settings.get(name, 0) for name in varied)]
            rows.append([str(number), *(f"{value:.3g}" for value in values)])
        return f"{heading}\n{format_table(rows)}"
