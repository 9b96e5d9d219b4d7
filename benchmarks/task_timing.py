"""Time every task end to end, and measure how jobs scale to ten times their base size.

    python benchmarks/task_timing.py classifier reward sizes

Each task runs in new processes, through Python and through the command line: once with an empty cache, then
for 1 and 256 images with a warm cache. `overhead` is the time outside imports and forward or backward passes.
"""

import argparse
import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmark_data import MIDAS_SIZE, get_local_teacher
from commands import BENCHMARK_DIRECTORY, ProcessResult, format_set_flags, prepend_python_path, run_python
from harness import create_argument_parser, write_row
from ppap_framework.flag_values import parse_assignments

BOXES = {"horse": [0.0, 0.2, 0.5, 0.9]}
TASKS: dict[str, tuple[str, str, list[str]]] = {
    "classifier": ("classifier", "'horse'", ["--target", "horse"]),
    "not": ("classifier", "ppap.Not('cat', 'dog')", ["--not", "cat", "--not", "dog"]),
    "best-of": ("classifier", "'horse', best_of=4", ["--target", "horse", "--best-of", "4"]),
    "segmentation": ("segmentation", "ppap.Map('../mask.png')", ["--map", "../mask.png"]),
    "depth": ("depth", "ppap.Photo('../photos/0.jpg')", ["--photo", "../photos/0.jpg"]),
    "boxes": ("boxes", repr(BOXES), ["--target", "../boxes.json"]),
    "reward": ("reward", "'max'", ["--target", "max"]),
    "likeness": ("likeness", "'../photos'", ["--target", "../photos"]),
    "text": ("text", "'a red car'", ["--target", "a red car"]),
}
"""The task, and its target as Python and as flags."""
TOY_SETUP = """
import diffusers.schedulers.scheduling_dpmsolver_multistep, peft, torch, ppap_framework as ppap
from torch import nn
from ppap_framework.testing import MixturePrior
torch.manual_seed(0)
maps = nn.Conv2d(3, 21, 4, 4)
vectors = nn.Sequential(maps, nn.Flatten(), nn.Linear(21 * 64, 6))
def train(task="classifier", backbone=vectors, images=128, **settings):
    data = {"images": images, "steps": 2, "shard": 128, "batch_size": 128, "feature_size": 8}
    return ppap.train(
        task, backbone=backbone, prior=MixturePrior(32), device="cpu", data=data,
        guidance={"cap": 0.2}, training={"steps": 50, "ranges": 2, "calibrate": False},
        sampling={"steps": 4, "batch_size": 128}, **settings
    )
"""
SIZES = {
    "readout dataset": (5000, "train(images=SIZE)"),
    "lora dataset": (5000, "train(images=SIZE, kind='lora')"),
    "images out": (1000, "ppap.sample(train(), 1, n=SIZE, out='out')"),
    "targets": (
        200,
        "ppap.sample(train(), [ppap.Photo(torch.rand(3, 32, 32)) for _ in range(SIZE)], out='out')",
    ),
    "mask pixels": (10**6, "ppap.sample(train('segmentation', maps), ppap.Map('../mask-SIZE.png'), n=1)"),
    "likeness photos": (20, "ppap.sample(train('likeness'), '../photos-SIZE', n=1)"),
}
"""The base size and the code of each job. The models are tiny, so that framework overhead dominates."""


def write_mask(path: Path, pixels: int) -> None:
    """A disc of VOC's horse."""
    y, x = np.ogrid[-1 : 1 : pixels**0.5 * 1j, -1 : 1 : pixels**0.5 * 1j]
    Image.fromarray(np.uint8(13) * (x**2 + y**2 < 0.4)).save(path)


def write_photos(directory: Path, count: int) -> None:
    directory.mkdir()
    for index in range(count):
        coarse = np.random.default_rng(index).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((1024, 768)).save(directory / f"{index}.jpg")


def _get_backbone(task: str, local: Path | None) -> str | None:
    if local and task in ("segmentation", "depth"):
        return get_local_teacher(local, task)
    return "jpeg:get_file_size" if task == "reward" else None


def time_task(name: str, flags: argparse.Namespace, work_directory: Path) -> Iterator[dict[str, Any]]:
    task, target, cli_arguments = TASKS[name]
    write_mask(work_directory / "mask.png", 512**2)
    write_photos(work_directory / "photos", 20)
    (work_directory / "boxes.json").write_text(json.dumps(BOXES))
    shared = {
        "preset": flags.preset,
        "device": flags.device,
        "prior": flags.prior,
        "backbone": _get_backbone(task, flags.local),
    }
    overrides = [f"backbone_size={MIDAS_SIZE}"] * (task == "depth" and bool(flags.local)) + flags.set
    shared = {key: value for key, value in shared.items() if value}

    def run_job(interface: str, n: int, seed: int) -> ProcessResult:
        options = shared | {"n": n, "seed": seed, "out": f"out-{seed}"}
        if interface == "python":
            script, options = work_directory / "job.py", options | parse_assignments(overrides)
            script.write_text(f"import ppap_framework as ppap\nppap.run({task!r}, {target}, **{options!r})\n")
            job = [script]
        else:
            named = [f"--{key}={value}" for key, value in options.items()]
            job = ["-m", "ppap_framework", "run", task, *cli_arguments, *named, *format_set_flags(overrides)]
        return run_python(
            BENCHMARK_DIRECTORY / "timing.py",
            *job,
            directory=work_directory / interface,
            PYTHONPATH=prepend_python_path(BENCHMARK_DIRECTORY),
        )

    for interface, first in (("python", 1), ("command", flags.n)):
        for seed, (cache, n) in enumerate((("cold", first), ("warm", 1), ("warm", flags.n))):
            process = run_job(interface, n, seed)
            category_seconds = json.loads(process.last_line)
            overhead = process.seconds - sum(category_seconds.values())
            times = {
                "seconds": process.seconds,
                **category_seconds,
                "overhead": overhead,
                "overhead_fraction": overhead / process.seconds,
            }
            yield {"interface": interface, "cache": cache, "n": n, **times}


def measure_scaling(flags: argparse.Namespace, work_directory: Path) -> Iterator[dict[str, Any]]:
    """Linear scaling gives a time ratio of at most 10. `seconds` excludes imports."""
    for job, (base_size, code) in SIZES.items():
        runs = []
        for size in (max(4, round(base_size * flags.scale)) * times for times in (1, 10)):
            if "mask" in job:
                write_mask(work_directory / f"mask-{size}.png", size)
            if "photos" in job:
                write_photos(work_directory / f"photos-{size}", size)
            sized = code.replace("SIZE", str(size))
            timed = f"import time\nstart = time.time()\n{sized}\nprint(time.time() - start)"
            process = run_python("-c", TOY_SETUP + timed, directory=work_directory / f"{job}-{size}")
            runs.append((size, float(process.last_line), process.peak))
        (size, short, small), (_, long, large) = runs
        yield {
            "job": job,
            "size": size,
            "seconds": short,
            "time_ratio": long / short,
            "memory_ratio": large / small,
        }


def main() -> int:
    parser = create_argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"sizes, {', '.join(TASKS)}; default: all")
    parser.add_argument("--local", type=Path, metavar="DIR", help="the directory with the map teachers")
    parser.add_argument("--prior", help="default: the preset's prior")
    parser.add_argument("--n", type=int, default=256)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the base sizes")
    flags, failures = parser.parse_args(), 0
    if unknown := set(flags.cases) - {"sizes", *TASKS}:
        parser.error(f"unknown case: {min(unknown)}")
    for name in flags.cases or [*TASKS, "sizes"]:
        with TemporaryDirectory() as work_directory:
            try:
                for row in (
                    measure_scaling(flags, Path(work_directory))
                    if name == "sizes"
                    else time_task(name, flags, Path(work_directory))
                ):
                    write_row(flags.out, f"timing-{name}", **row)
            except Exception as error:
                traceback.print_exc()
                write_row(flags.out, f"timing-{name}", failed=type(error).__name__)
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
