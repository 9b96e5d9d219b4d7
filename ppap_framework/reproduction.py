"""`ppap.repeat`: reproducing a run from its run.json."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from . import api, registry
from .errors import InputError
from .experts.expert_collection import Experts
from .experts.manifest import MANIFEST_FILE
from .files import paths
from .guidance.guide import Guide
from .hardware import Hardware, isolate_torch_state
from .models import functions, loading
from .outputs import run_record
from .outputs.dataset_writer import RUN_RECORD_FILE
from .outputs.request import check_arguments
from .outputs.result import Result
from .outputs.run_record import GuideRecord, RunRecord
from .outputs.target_encoding import decode_target
from .progress import emit_warning, log_message
from .records import read_record

Functions = Callable[..., Any] | Sequence[Callable[..., Any]] | None
RECORDED_ARGUMENTS = {
    "n",
    "seed",
    "prompt",
    "best_of",
    "only_satisfied",
    "max_attempts",
    "denoising_strength",
}
"""The fields of a run record that `api.sample` takes unchanged."""


@isolate_torch_state()
def repeat(
    source: str | Path,
    *,
    out: str | Path | None = None,
    backbone: Any = None,
    loss: Functions = None,
    strength: Functions = None,
    grid: bool = False,
    overwrite: bool = False,
) -> Result:
    """Reproduce a run from its run.json. Experts that are missing are trained again.

    A record never names code, so a function or Python object that the run used must be passed again. A
    `PPAPWarning` is issued if any input differs from the recorded one.

    Args:
        source: The run.json, or its directory.
        out: A directory for the images, their metadata, grid.png and run.json.
        backbone: The teacher's model, if it was a Python object or function.
        loss: The run's custom loss, or a list with one for each guide that had one.
        strength: The same for a strength that was a function.
        grid: Whether to add unguided images with the same seeds to grid.png.
        overwrite: Whether to replace the results of another run in `out`.

    Returns:
        The images, with their metadata and metrics.
    """
    record = _read_record(source)
    if record.recipe.prior is None:
        raise InputError("This run's prior was a Python object, so it cannot be repeated from a file.")
    if backbone is not None and all(guide.recipe.backbone != run_record.OPAQUE for guide in record.guides):
        raise InputError("backbone was given, but this run records the reference of its own.")
    check_arguments(record.n, record.seed, record.best_of, record.prompt, out, overwrite)
    arguments = record.recipe.model_dump(include={"prior", "sampling", "precision"})
    arguments |= record.model_dump(include=RECORDED_ARGUMENTS)
    arguments |= {"image": decode_target(record.image), "mask_image": decode_target(record.mask_image)}
    guide_arguments = _decode_guides(record.guides, loss, strength)
    guides = [
        Guide(_load_or_train_experts(guide, backbone), **values)
        for guide, values in zip(record.guides, guide_arguments, strict=True)
    ]
    result = api.sample(guides, out=out, grid=grid, overwrite=overwrite, **arguments)
    if record.format == run_record.FORMAT and result.run.identity != record.id:
        emit_warning(
            "This is not exactly the recorded run: its experts, prior, code or an input file has changed."
        )
    if record.format < 3 and len(guides) > 1:
        emit_warning(
            "The recorded run added its guides' updates, and this one shares a step size between them."
        )
    return result


def _read_record(source: str | Path) -> RunRecord:
    """Read a run.json, expand `~` in its paths, and log the local files that it refers to."""
    path = Path(source).expanduser()
    path = path / RUN_RECORD_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    local_paths: set[Path] = set()

    @cache
    def expand_path(text: str) -> str:
        text = paths.expand_home(text)
        local_paths.update(paths.find_existing_paths(text))
        return text

    record = read_record(path, RunRecord, run_record.FORMAT).with_paths(expand_path)
    if local_paths:
        log_message("This run reads:\n" + "\n".join(f"  {local_path}" for local_path in sorted(local_paths)))
    return record


def _decode_guides(
    records: Sequence[GuideRecord], loss: Functions, strength: Functions
) -> list[dict[str, Any]]:
    """Return the arguments of each `Guide` other than its experts."""
    losses = _assign_functions("loss", loss, [r.target == {"in_memory": "loss function"} for r in records])
    schedules = _assign_functions("strength", strength, [isinstance(r.strength, dict) for r in records])
    return [
        {
            "target": None if guide_loss else decode_target(record.target),
            "loss": guide_loss,
            "strength": schedule or record.strength,
            "interval": record.interval,
            "mask": decode_target(record.mask),
            "guidance": record.recipe.guidance.model_dump(),
        }
        for record, guide_loss, schedule in zip(records, losses, schedules, strict=True)
    ]


def _assign_functions(name: str, value: Functions, is_required: Sequence[bool]) -> list[Any]:
    """Distribute the functions in `value` over the guides that need one, in order. The others get None."""
    pending = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if len(pending) != sum(is_required) or not all(map(callable, pending)):
        raise InputError(
            f"{name} was a function in {sum(is_required)} of this run's guides, and a record never names "
            f"code. Pass exactly those functions: --{name} my_module:function ({name}=)."
        )
    return [pending.pop(0) if required else None for required in is_required]


def _load_or_train_experts(record: GuideRecord, backbone: Any) -> Experts:
    if record.recipe.backbone != run_record.OPAQUE:
        backbone = None
    source = record.experts
    is_hub_id = source is not None and not Path(source).is_absolute()
    if source and (is_hub_id or Path(source, MANIFEST_FILE).exists()):
        experts = api.load(source, backbone=backbone)
        experts.recipe = experts.recipe.with_settings(record.recipe.dump_expert_settings())
        return experts
    if record.recipe.backbone == run_record.OPAQUE and backbone is None:
        raise InputError(
            "This run's backbone was a Python object or function, which a record never names. Pass it again: "
            "--backbone my_module:function (backbone=)."
        )
    if record.recipe.prior is None:
        raise InputError(
            "This run's experts are missing, and their prior was a Python object. Train them again."
        )
    _reject_code_reference(record.recipe.backbone)
    settings = record.recipe.with_settings({"training": {"trackers": ()}, "device": "auto"}).model_dump()
    if backbone is not None:
        settings["backbone"] = backbone
    return api.train(record.task, **settings)


def _reject_code_reference(reference: str | None) -> None:
    """`api.train` imports a `module:function`, which a file must not be able to request."""
    match = reference and functions.NAMED.fullmatch(reference)
    if match and not registry.find_plugin("backbones", match[0].partition(":")[0]):
        loading.load_backbone(reference, None, Hardware.select_device("cpu"), imports=False)
