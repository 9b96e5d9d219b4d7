"""The implementation of each `ppap` command. Imports are lazy, so that the light commands need no torch."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ppap_framework as ppap

from .flag_values import GUIDE_KEYS, convert_flags


def run_command(command: str, flags: dict[str, Any]) -> int:
    """Run `command` with its parsed flags, and return the exit status."""
    handlers: dict[str, Callable[..., int]] = {
        "check": _run_checks,
        "inspect": _inspect_experts,
        "plugins": _list_plugins,
        "cache": _manage_cache,
    }
    return handlers[command](flags) if command in handlers else _run_job(command, flags)


def _run_job(command: str, flags: dict[str, Any]) -> int:
    """Call the API function that has the command's name, and print the output directory."""
    arguments = convert_flags(flags)
    with _select_output_directory(command, flags, arguments.get("device", "auto")) as out:
        if "experts" in arguments:
            arguments = _load_guides(arguments)
        result = getattr(ppap, command)(**arguments | {"out": out})
    if command == "evaluate":
        print(result)
    elif command in ("run", "sample", "repeat"):
        _log_metrics(result, unguided=arguments.get("grid", False))
    print(result.directory if command == "generate" else out)
    return 0


@contextmanager
def _select_output_directory(command: str, flags: Mapping[str, Any], device: str) -> Iterator[Any]:
    """Yield `--out`, or else a numbered directory that all ranks share. `generate` defaults to the cache."""
    from .files.output_directory import create_numbered_directory
    from .hardware import Hardware

    if command == "generate" or "out" in flags:
        yield flags.get("out")
        return
    hardware = Hardware.select_device(device)
    if hardware.rank:
        yield hardware.broadcast_object(None)
        return
    with create_numbered_directory(f"ppap-{command}", repr(sorted(flags.items()))) as directory:
        yield hardware.broadcast_object(directory)


def _load_guides(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace the path in `experts` with the loaded experts, or with a list of several guides."""
    from .api import check_guide_arguments
    from .outputs.request import check_arguments

    shared = dict(arguments)
    sources = [shared.pop("experts"), *shared.pop("guide", [])]
    guides = [convert_flags(flags) for flags in shared.pop("earlier_guides", [])]
    guides.append({key: shared.pop(key) for key in GUIDE_KEYS if key in shared})
    # Loading may run a teacher, so the arguments are checked first.
    counts = shared.get("n"), shared.get("seed", 0), shared.get("best_of", 1)
    check_arguments(*counts, prompt=None, out=None, overwrite=False)
    for guide in guides:
        check_guide_arguments(guide.get("target"), mask=guide.get("mask"), loss=guide.get("loss"))

    load_options = {key: shared.pop(key) for key in ("prior", "device", "precision") if key in shared}
    for source, guide in zip(sources, guides, strict=True):
        guide["experts"] = ppap.load(source, backbone=guide.pop("backbone", None), **load_options)
    if len(guides) == 1:
        return shared | guides[0]
    judges = [guide.pop("judge", None) for guide in guides]
    if any(judges):
        shared["judge"] = judges
    return shared | {"experts": [ppap.Guide(**guide) for guide in guides]}


def _log_metrics(result: "ppap.Result", unguided: bool) -> None:
    from .progress import log_message

    if result.run.sampler.hardware.rank:
        return
    for metric in result.metrics(unguided):
        hint = "; --grid compares it with unguided images" if metric.chance is None else ""
        log_message(f"By the teacher: {metric}{hint}.")


def _run_checks(flags: Mapping[str, Any]) -> int:
    report = ppap.check(**flags)
    print(report)
    return 0 if report.passed else 1


def _inspect_experts(flags: Mapping[str, Any]) -> int:
    from .experts.manifest import WEIGHTS_FILE, read_manifest, resolve_directory
    from .files.storage import load_tensors

    directory = resolve_directory(flags["experts"])
    manifest = read_manifest(directory)
    manifest.verify(directory, load_tensors(directory / WEIGHTS_FILE))
    print(json.dumps(manifest.dump_for_sharing(), indent=1) if "json" in flags else manifest.format_summary())
    return 0


def _describe_plugin(group: str, plugin: Any, check_contract: bool) -> dict[str, str | None]:
    error = plugin.error
    if check_contract and not error:
        from .models.loading import CONTRACTS, find_contract_violation

        try:
            implementation = plugin.load()
            error = find_contract_violation(group, implementation) if group in CONTRACTS else None
        except ppap.PluginError as load_error:
            error = str(load_error)
    return {"name": plugin.name, "distribution": plugin.distribution, "error": error}


def _list_plugins(flags: Mapping[str, Any]) -> int:
    from . import registry

    rows_by_group = {
        group: [_describe_plugin(group, plugin, "check" in flags) for plugin in registry.list_plugins(group)]
        for group in registry.GROUPS
    }
    if "json" in flags:
        print(json.dumps(rows_by_group, indent=1))
        return 0
    for group, rows in rows_by_group.items():
        print(f"{group}:")
        for row in rows:
            problem = f"  BROKEN: {row['error']}" if row["error"] else ""
            print(f"  {row['name']:<16}{row['distribution']}{problem}")
    return 0


def _manage_cache(flags: Mapping[str, Any]) -> int:
    from .files import cache

    # `clear_entries` gets the confirmed names, so that an entry that is created meanwhile is kept.
    if selected := cache.select_entries(flags["clear"]) if "clear" in flags else []:
        if not _confirm_deletion(selected, is_confirmed="yes" in flags):
            print("Nothing was deleted.", file=sys.stderr)
            return 1
        for name in cache.clear_entries([entry.name for entry in selected]):
            print(f"deleted {name}")
    total_megabytes = 0.0
    for entry in cache.list_entries():
        megabytes = entry.size / 1e6
        total_megabytes += megabytes
        print(f"{entry.name:<30}{megabytes:>10.1f} MB  {entry.about}")
    print(f"{total_megabytes:.1f} MB in {cache.get_cache_directory()}")
    return 0


def _confirm_deletion(entries: Sequence[Any], is_confirmed: bool) -> bool:
    """List the trained experts among the cache `entries`, and return whether they may be deleted."""
    expert_entries = [entry for entry in entries if entry.directory.parent.name == "experts"]
    if not expert_entries:
        return True
    print("Clearing deletes these trained experts. Copies saved with --out are not affected.")
    for entry in expert_entries:
        print(f"  {entry.name}  {entry.about}", flush=True)
    if is_confirmed:
        return True
    if not (sys.stdin and sys.stdin.isatty()):
        raise ppap.InputError("Nothing was deleted: standard input is not a terminal. Pass --yes to confirm.")
    print("Delete them? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().casefold() in ("y", "yes")
