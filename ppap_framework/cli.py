"""The `ppap` command: its flags and its entry point. torch is not imported until a command needs it."""

import argparse
import atexit
import gc
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NoReturn

from . import commands
from .errors import PPAPError, PPAPWarning
from .flag_values import GUIDE_KEYS


class _StartGuide(argparse.Action):
    """Moves the per-guide flags parsed so far to `earlier_guides`, so that the next ones start empty."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        flags = vars(namespace)
        previous_guide = {key: flags.pop(key) for key in GUIDE_KEYS if key in flags}
        flags.setdefault("earlier_guides", []).append(previous_guide)
        flags.setdefault("guide", []).append(value)


def _define_repeatable(metavar: str, description: str) -> dict[str, Any]:
    return {"action": "append", "metavar": metavar, "help": description}


def _define_switch(description: str) -> dict[str, Any]:
    return {"action": "store_true", "help": description}


FLAGS: dict[str, dict[str, Any]] = {
    "--target": _define_repeatable(
        "TARGET", "a class, prompt, number, file, directory or {dict}; several are assigned round-robin"
    ),
    "--targets": _define_repeatable("FILE", "a file of targets: text with one per line, or a .json list"),
    "--not": {"action": "extend", "nargs": "+", "metavar": "NAME", "help": "a target that excludes these"},
    "--mix": _define_repeatable("NAME=WEIGHT,...", "a target that is a mixture of classes"),
    "--photo": _define_repeatable("FILE", "a target that is the teacher's prediction on this image"),
    "--map": _define_repeatable("FILE", "a target that is a depth map or a segmentation mask"),
    "--how": _define_repeatable("KEY=VALUE", "the convention of --map, such as near=dark"),
    "--loss": {"metavar": "MODULE:FUNCTION", "help": "a loss on the expert's output, in place of a target"},
    "--mask": {"metavar": "FILE", "help": "an image that is white where a map target applies"},
    "--strength": _define_repeatable(
        "STRENGTH",
        "multiplies the guidance update (default 1; 0 is unguided): a number, a list such as '[0.5,1,2]' "
        "that is assigned round-robin, or a schedule as MODULE:FUNCTION",
    ),
    "--guide": {
        "action": _StartGuide,
        "metavar": "EXPERTS",
        "help": "adds a guide, to which the target flags, --loss, --mask, --strength, --backbone and --judge "
        "after it apply",
    },
    "--best-of": {"type": int, "metavar": "K", "help": "up to K attempts per image, until one is satisfied"},
    "--only-satisfied": _define_switch("sample each image again until it satisfies every guide"),
    "--max-attempts": {
        "type": int,
        "metavar": "K",
        "help": "the limit per image of --only-satisfied (default 100)",
    },
    "--image": _define_repeatable("PATH", "an image to edit, or a directory of them"),
    "--denoising-strength": {
        "type": float,
        "metavar": "FRACTION",
        "help": "the noise added to --image, in (0, 1] (default 0.5, or 1 with --mask-image)",
    },
    "--mask-image": _define_repeatable("PATH", "an image that is white where --image is repainted"),
    "--grid": _define_switch("add unguided images with the same seeds to grid.png"),
    "--prompt": {"help": "the prompt of a conditional prior"},
    "--n": {"type": int, "help": "the number of images; under torchrun, which claims --n, write --images"},
    "--seed": {"type": int, "help": "the random seed (default 0)"},
    "--steps": {"type": int, "help": "the number of denoising steps"},
    "--batch-size": {"type": int, "help": "the number of images per sampling batch"},
    "--out": {"metavar": "PATH", "help": "the output directory, or the report file of check"},
    "--overwrite": _define_switch("replace other results in --out"),
    "--preset": {"help": "a built-in preset or a recipe file"},
    "--prior": {"help": "a diffusers hub id, directory or file, adm:FILE or glide:FILE"},
    "--backbone": {
        "help": "timm:NAME, torchvision:NAME, hf:ID, hf:DIRECTORY, onnx:PATH, midas:small or MODULE:FUNCTION"
    },
    "--kind": {"help": "readout, lora or a plugin's kind of expert"},
    "--max-minutes": {"type": float, "metavar": "MINUTES", "help": "the time budget of the preparation"},
    "--init-from": {"metavar": "EXPERTS", "help": "fine-tune these experts for an updated --backbone"},
    "--judge": {"metavar": "BACKBONE", "help": "the model that scores the images (default: the teacher)"},
    "--real": {"metavar": "DIR", "help": "real images, for FID, precision, recall and kernel distance"},
    "--extractor": {"help": "a backbone whose features replace Inception's"},
    "--inception": {"metavar": "FILE", "help": "Inception weights, if they cannot be downloaded"},
    "--sweep": {"type": float, "nargs": "*", "metavar": "STRENGTH", "help": "other strengths to evaluate"},
    "--device": {"help": "cpu, cuda, cuda:1 or mps (default: an accelerator if there is one)"},
    "--precision": {"help": "fp32, bf16 or fp16 (default: the fastest)"},
    "--set": _define_repeatable("KEY=VALUE", "any recipe setting, such as data.images=2000"),
    "--json": _define_switch("print JSON"),
    "--check": _define_switch("also import each plugin and check its contract"),
    "--clear": {"nargs": "*", "metavar": "ENTRY", "help": "delete these entries, or all"},
    "--yes": _define_switch("delete trained experts without asking"),
}
FLAG_ALIASES = {"--n": ["--images"]}
SAMPLING_FLAGS = (
    "--target --targets --not --mix --photo --map --how --loss --mask --strength --best-of --prompt --image "
    "--denoising-strength --mask-image --n --seed --steps --batch-size"
)
DATASET_FLAGS = "--only-satisfied --max-attempts --grid"
TRAINING_FLAGS = "--preset --kind --max-minutes --init-from"
JOB_FLAGS = "--prior --backbone --device --precision --set --out --overwrite"
COMMANDS = {
    "run": (
        "train experts unless they are cached, then sample",
        "task",
        f"{SAMPLING_FLAGS} {DATASET_FLAGS} {TRAINING_FLAGS} {JOB_FLAGS}",
    ),
    "generate": (
        "generate the training dataset",
        None,
        "--n --seed --preset --prior --device --precision --set --out",
    ),
    "train": ("train experts", "task", f"--seed {TRAINING_FLAGS} {JOB_FLAGS}"),
    "sample": (
        "generate or edit images with saved experts",
        "experts",
        f"{SAMPLING_FLAGS} --guide {DATASET_FLAGS} {JOB_FLAGS}",
    ),
    "evaluate": (
        "score saved experts",
        "experts",
        f"{SAMPLING_FLAGS} --guide --judge --real --extractor --inception --sweep {JOB_FLAGS}",
    ),
    "repeat": (
        "reproduce a run from its run.json",
        "source",
        "--backbone --loss --strength --grid --out --overwrite",
    ),
    "check": ("test correctness and speed on this device", None, "--out --device"),
    "inspect": ("describe saved experts", "experts", "--json"),
    "plugins": ("list the installed plugins", None, "--json --check"),
    "cache": ("list or clear the cache", None, "--clear --yes"),
}
"""The summary, the positional argument and the flags of each command."""
POSITIONAL_HELP = {
    "task": "classifier, depth, segmentation, boxes, reward, likeness, text or a plugin's task",
    "experts": "a directory or a hub id",
    "source": "a run.json or its directory",
}


class ArgumentParser(argparse.ArgumentParser):
    """Reports an error in two lines, and accepts a value such as -1e3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # the pattern of Python 3.14

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def create_parser() -> ArgumentParser:
    """Return the argument parser. Its result has attributes only for the flags that were given."""
    root_parser = ArgumentParser(
        prog="ppap", description="Steer a frozen diffusion model with any off-the-shelf vision model."
    )
    root_parser.add_argument("--version", action="version", version=version("ppap-framework"))
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, positional, flags) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        if positional:
            subparser.add_argument(positional, help=POSITIONAL_HELP[positional])
        for flag in flags.split():
            subparser.add_argument(flag, *FLAG_ALIASES.get(flag, ()), **FLAGS[flag])
    return root_parser


@contextmanager
def _use_one_line_warnings() -> Iterator[None]:
    """Format each `PPAPWarning` as one line, without its file name and source line."""
    default_formatter = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, PPAPWarning):
            return f"ppap: warning: {' '.join(str(message).splitlines())}\n"
        return default_formatter(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
    try:
        yield
    finally:
        warnings.formatwarning = default_formatter


@_use_one_line_warnings()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The arguments after the program name. Defaults to those of this process.

    Returns:
        The exit status: 0, 1 for a failed check or a declined confirmation, 2 for a `PPAPError`, or 130 for
        a keyboard interrupt.
    """
    if argv is None:
        argv = sys.argv[1:]
        atexit.register(gc.freeze)  # The final collection of the libraries' objects would take seconds.
    if argv and argv[0] == "--":  # torchrun passes the separator on
        argv = argv[1:]
    flags = vars(create_parser().parse_args(argv))
    status = 0
    try:
        status = commands.run_command(flags.pop("command"), flags)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` closed the pipe. Avoid a second error at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except PPAPError as error:
        print(f"ppap: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nppap: stopped. The same command resumes.", file=sys.stderr)
        return 130
    return status
