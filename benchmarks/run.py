"""Measure the quality of guidance, with default settings and 95% intervals.

    python benchmarks/run.py readme
    python benchmarks/run.py maps resnet20 --local DIR --seed 1

Each case appends its rows to OUT/results.jsonl and saves a grid of its images there. Several processes may
share OUT and the cache, but the `speed` cases need exclusive use of the device.
"""

import sys
import time
import traceback
from pathlib import Path

from benchmark_data import DataUnavailableError
from cases import classes, findings, goals, maps, peers, portraits, workflows
from harness import REPORTING_SEED, TUNING_SEED, BenchmarkRunner, create_argument_parser

CASES = classes.CASES | maps.CASES | goals.CASES | peers.CASES | findings.CASES | workflows.CASES
CASES |= portraits.CASES | portraits.ABLATIONS
GROUPS = {
    "readme": ["hub", *portraits.CASES],
    "classes": list(classes.CASES),
    "maps": list(maps.CASES),
    "portraits": list(portraits.CASES),
    "ablations": list(portraits.ABLATIONS),
    "goals": list(goals.CASES),
    "workflows": list(workflows.CASES),
    "tfg": [name for name in CASES if name.startswith("tfg-")],
    "speed": [name for name in CASES if name.startswith("speed-")],
    "findings": list(findings.CASES),
    "all": list(CASES),
}


def main(arguments: list[str] | None = None) -> int:
    listing = "\n".join(f"{name}: {' '.join(cases)}" for name, cases in GROUPS.items() if name != "all")
    parser = create_argument_parser(f"{__doc__}\n{listing}")
    parser.add_argument("cases", nargs="+", choices=[*GROUPS, *CASES], metavar="CASE", help="or a group")
    parser.add_argument("--local", type=Path, metavar="DIR", help="the directory with local data and models")
    parser.add_argument("--n", type=int, default=200, help="images; maps have at most 98")
    parser.add_argument("--seed", type=int, default=REPORTING_SEED, help=f"tune with {TUNING_SEED}")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch-size", type=int, help="of the peers; default: 200 on an accelerator")
    parser.add_argument("--trial-images", type=int, default=30, help="images per trial of the TFG search")
    parser.add_argument("--rounds", type=int, default=3, help="repetitions of each timing")
    flags = parser.parse_args(arguments)
    runner, failures = BenchmarkRunner(flags), 0
    for case in dict.fromkeys(case for name in flags.cases for case in GROUPS.get(name, [name])):
        runner.case, runner.started = case, time.perf_counter()
        try:
            CASES[case](runner)
        except DataUnavailableError as reason:
            runner.record_result(skipped=str(reason))
        except Exception as error:
            traceback.print_exc()
            runner.record_result(failed=f"{type(error).__name__}: {error}"[:300])
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
