"""Compare speed with a release: the README's first run, a run with a warm cache, and time per image.

    python benchmarks/release.py

The release is installed in a temporary directory. Both versions use the same libraries and start with an
empty cache. The models must already be downloaded. The first run is timed once; other timings alternate.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from commands import BENCHMARK_DIRECTORY, format_set_flags, prepend_python_path, run_python
from harness import create_argument_parser, write_row
from intervals import estimate_mean, estimate_time_ratio

RELEASE = "822c8dc"
PER_IMAGE_SCRIPT = """
import json, sys, time, ppap_framework as ppap
experts, n, seconds = ppap.load("experts", device=sys.argv[1]), int(sys.argv[2]), {}
for name, strength in (("warm-up", 1), ("guided", 1), ("unguided", 0)):
    start = time.perf_counter()
    ppap.sample(experts, "horse", n=n, batch_size=n, strength=strength).images
    seconds[name] = (time.perf_counter() - start) / n
print(json.dumps(seconds))
"""


def install_release(source: Path, site: Path) -> None:
    """Install `source` in `site`, where its entry points shadow those of the current version."""
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--archive", type=Path, help=f"`git archive {RELEASE}`, for use outside a git checkout"
    )
    parser.add_argument("--n", type=int, default=20, help="images in the timed batch")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    options = ["--preset", flags.preset, "--device", flags.device, *format_set_flags(flags.set)]
    with TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        archive = flags.archive or work_directory / "release.tar"
        if not flags.archive:
            subprocess.run(
                ["git", "archive", "--output", archive, RELEASE], cwd=BENCHMARK_DIRECTORY.parent, check=True
            )
        install_release(archive.absolute(), work_directory / "site")
        paths = {"release": {"PYTHONPATH": prepend_python_path(work_directory / "site")}, "current": {}}

        def time_command(version: str, *cli_arguments: object) -> float:
            arguments = ["-m", "ppap_framework", *cli_arguments, *options]
            return run_python(*arguments, directory=work_directory / version, **paths[version]).seconds

        first = {
            version: time_command(version, "run", "classifier", "--target", "horse") for version in paths
        }
        write_row(
            flags.out, "first-run", **first, ratio=first["current"] / first["release"], device=flags.device
        )
        for version in paths:
            time_command(version, "train", "classifier", "--out", "experts")

        rounds: dict[str, list[dict[str, float]]] = {version: [] for version in paths}
        for round_index in range(flags.rounds):
            for version, environment in paths.items():
                second = time_command(
                    version, "run", "classifier", "--target", ("ship", "cat", "frog")[round_index % 3]
                )
                images = run_python(
                    "-c",
                    PER_IMAGE_SCRIPT,
                    flags.device,
                    flags.n,
                    directory=work_directory / version,
                    **environment,
                )
                rounds[version].append({"cached-run": second, **json.loads(images.last_line)})

    def collect_seconds(version: str, measure: str) -> torch.Tensor:
        return torch.tensor([each[measure] for each in rounds[version]])

    for measure in ("cached-run", "guided", "unguided"):
        times = {version: estimate_mean(collect_seconds(version, measure)) for version in paths}
        ratio = estimate_time_ratio(collect_seconds("current", measure), collect_seconds("release", measure))
        write_row(flags.out, measure, **times, ratio=ratio, device=flags.device)
    ratios = {
        version: estimate_time_ratio(collect_seconds(version, "guided"), collect_seconds(version, "unguided"))
        for version in paths
    }
    write_row(flags.out, "guided-over-unguided", **ratios, device=flags.device)


if __name__ == "__main__":
    main()
