"""Shared by all cases: arguments, the prior, default settings, timing and result files."""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import save_image

import benchmark_data
import ppap_framework as ppap
from intervals import Estimate
from ppap_framework.config import merge_settings
from ppap_framework.files.images import quantize_to_uint8
from ppap_framework.flag_values import parse_assignments
from ppap_framework.hardware import Hardware
from ppap_framework.models import loading
from scoring import Scorer

TUNING_SEED, REPORTING_SEED = 1, 44
GRID_IMAGE_COUNT, GRID_COLUMNS = 100, 10


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--preset", default="general", help="or a recipe file")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, as in `ppap --set`"
    )
    return parser


def _round_floats(row: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 4))


def find_rows(out: Path, case: str, **values: Any) -> list[dict[str, Any]]:
    """Return the rows of `case` in results.jsonl that contain `values`."""
    path, expected = out / "results.jsonl", _round_floats({"case": case, **values})
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [row for row in rows if expected.items() <= row.items()]


def write_row(out: Path, case: str, **estimates: Any) -> None:
    """Print a row and append it to results.jsonl, where an estimate is [value, low, high]."""
    row = json.dumps(_round_floats({"case": case, **estimates}))
    out.mkdir(parents=True, exist_ok=True)
    with (out / "results.jsonl").open("a") as log:
        log.write(row + "\n")
    fields = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in estimates.items()
    )
    print(f"{case}: {', '.join(fields)}", flush=True)


def quantize_images(rgb: Tensor) -> Tensor:
    return quantize_to_uint8(rgb.cpu()) / 255


class BenchmarkRunner:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.n, self.seed, self.rounds, self.out = flags.n, flags.seed, flags.rounds, flags.out
        self.preset, self.trial_images = flags.preset, flags.trial_images
        self.hardware = Hardware.select_device(flags.device, flags.precision)
        self.device, self.on_cpu = self.hardware.device, self.hardware.device.type == "cpu"
        self.batch_size = flags.batch_size or (20 if self.on_cpu else 200)
        self.overrides = parse_assignments(flags.set)
        self.data_source = benchmark_data.create_data_source(self.device, flags.local)
        self.scorer = Scorer(self.data_source)
        self.expected = torch.arange(self.n) % len(benchmark_data.CLASSES)
        self.case, self.started = "", time.perf_counter()
        self.preparation_seconds = 0.0
        """Of the latest `train`, which skips the stages that are cached."""
        self._unguided: dict[tuple[int, int], Tensor] = {}
        self.out.mkdir(parents=True, exist_ok=True)

    @cached_property
    def prior(self) -> ppap.Prior:
        prior = loading.load_prior(benchmark_data.PRIOR)
        loading.prepare_prior(prior, str(self.device), self.hardware.precision)
        return prior

    def _merge_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the device and the `--set` overrides."""
        defaults: dict[str, Any] = {"device": str(self.device), "precision": self.hardware.precision}
        return merge_settings(merge_settings(defaults, settings), self.overrides)

    def train(self, task: Any = "classifier", prior: Any = None, **settings: Any) -> ppap.Experts:
        start = time.perf_counter()
        experts = ppap.train(
            task, prior=prior or self.prior, preset=self.preset, **self._merge_settings(settings)
        )
        self.preparation_seconds = time.perf_counter() - start
        return experts

    def sample(self, experts: ppap.Experts, target: Any, **options: Any) -> ppap.Result:
        return ppap.sample(experts, target, seed=self.seed, **options)

    def sample_unguided(self, n: int, prior: Any = None) -> ppap.Result:
        """Sample `n` images without guidance."""
        settings = self._merge_settings({})
        settings = {key: settings[key] for key in ("device", "precision", "sampling") if key in settings}
        return ppap.sample(
            None, prior=prior or self.prior, preset=self.preset, n=n, seed=self.seed, **settings
        )

    def get_unguided_images(self, n: int, prior: Any = None) -> Tensor:
        if (key := (id(prior), n)) not in self._unguided:
            self._unguided[key] = quantize_images(self.sample_unguided(n, prior).images)
        return self._unguided[key]

    def get_map_teacher(self, maps: str, differentiable: bool = False) -> Any:
        """Prefer ONNX Runtime on a CPU. It provides no gradients, and may not support other devices."""
        by_name = self.on_cpu and not differentiable
        return (
            self.data_source.get_teacher_reference(maps)
            if by_name
            else self.data_source.load_map_teacher(maps)
        )

    def time_jobs(self, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Tensor]:
        """Return each job's (rounds,) seconds, after one warm-up round. Jobs must synchronize the device."""
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(1 + self.rounds):
            for name, job in jobs.items():
                start = time.perf_counter()
                job()
                seconds[name].append(time.perf_counter() - start)
        return {name: torch.tensor(values[1:]) for name, values in seconds.items()}

    def record_result(self, suffix: str = "", **estimates: Any) -> None:
        setting = {"seed": self.seed, "source": self.data_source.name, "device": self.device.type}
        setting |= {"precision": self.hardware.precision, "preset": self.preset}
        setting |= {"elapsed": time.perf_counter() - self.started}
        overrides = {"set": self.overrides} if self.overrides else {}
        write_row(
            self.out,
            self.case + suffix,
            **estimates,
            **{k: v for k, v in setting.items() if k not in estimates},
            **overrides,
        )

    def report_images(
        self,
        generated: ppap.Result | Tensor,
        score: Callable[[Tensor], Mapping[str, Estimate]],
        suffix: str = "",
        **extra_fields: Any,
    ) -> None:
        """Score and save the 8-bit images. For a `Result`, also save its grid and calibration."""
        rgb = quantize_images(generated if isinstance(generated, Tensor) else generated.images)
        resized = F.interpolate(rgb[:GRID_IMAGE_COUNT], 64)
        save_image(resized, self.out / f"{self.case}{suffix}.png", nrow=GRID_COLUMNS, pad_value=1)
        if not isinstance(generated, Tensor):
            extra_fields |= {
                "ms_per_image": 1000 * generated.seconds / len(rgb),
                "steps": generated.recipe.sampling.steps,
                "preparation_minutes": self.preparation_seconds / 60,
            }
        self.record_result(suffix, n=len(rgb), **score(rgb), **extra_fields)
        if not isinstance(generated, Tensor):
            generated.grid().save(self.out / f"{self.case}{suffix}-grid.png")
            summaries = (f"{guide.experts!r}\n{guide.experts.recipe!r}" for guide in generated.run.guides)
            (self.out / f"{self.case}{suffix}.txt").write_text("\n".join(summaries) + "\n")

    def report_classes(self, generated: ppap.Result | Tensor, suffix: str = "", **extra_fields: Any) -> None:
        self.report_images(
            generated, lambda rgb: self.scorer.score_classes(rgb, self.expected), suffix, **extra_fields
        )
