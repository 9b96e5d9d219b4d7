"""Loading diffusers pipelines as priors, from a hub id, a directory, a single file or a loaded pipeline."""

import importlib
import json
from pathlib import Path
from typing import Any

import diffusers
import torch
from huggingface_hub.errors import EntryNotFoundError

from ppap_framework import Denoiser, ModelError, Pipeline
from ppap_framework.errors import format_exception

from ..references import ModelLocation, explain_access_errors, locate_model

INDEX_FILE, MODULAR_INDEX_FILE = "model_index.json", "modular_model_index.json"
UNCONDITIONAL_PIPELINES = ("DDPMPipeline", "DDIMPipeline")
"""These only loop over a UNet and take no class or size, so our solver loop replaces theirs."""
VARIANTS = {torch.float16: ("fp16", None, "bf16"), torch.bfloat16: ("bf16", "fp16", None)}
"""The weight variants to try for a half-precision load, in order. They halve the download."""


def wrap_pipeline(pipe: Any) -> Pipeline | Denoiser:
    if not any(type(pipe).__call__ is getattr(diffusers, name).__call__ for name in UNCONDITIONAL_PIPELINES):
        return Pipeline(pipe)
    config = pipe.unet.config
    size = (config.sample_size,) * 2 if isinstance(config.sample_size, int) else config.sample_size
    prior = Denoiser(
        pipe.unet, pipe.scheduler, (config.in_channels, *size), classes=config.get("num_class_embeds") or 0
    )
    prior.pipeline = pipe
    prior.name = pipe.name_or_path
    prior.multiple = 2 ** (len(config.get("block_out_channels") or [1]) - 1)
    return prior


def _get_pipeline_class(index_file: Path) -> Any:
    index = json.loads(index_file.read_bytes())
    # diffusers imports any library that the index names for a component.
    pipeline_modules = importlib.import_module("diffusers.pipelines")
    entries = [entry for entry in index.values() if isinstance(entry, list) and entry]
    type_hints = [entry[-1].get("type_hint") for entry in entries if isinstance(entry[-1], dict)]
    for library in (entry[0] for entry in entries + type_hints if entry):
        if library not in (None, "diffusers", "transformers") and not hasattr(pipeline_modules, str(library)):
            raise ModelError(f"This pipeline needs code from {library!r}. Load it yourself, and pass it.")
    name = str(index["_class_name"])
    if not hasattr(diffusers, name):
        raise ModelError(f"This version of diffusers has no {name}. Load the pipeline yourself, and pass it.")
    return getattr(diffusers, name)


def _load_single_file(file: Path, dtype: torch.dtype) -> Any:
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, load_single_file_checkpoint

    try:
        config = fetch_diffusers_config(load_single_file_checkpoint(str(file)))
        location = locate_model(config["pretrained_model_name_or_path"], INDEX_FILE)
        return _get_pipeline_class(location.file(INDEX_FILE)).from_single_file(str(file), dtype=dtype)
    except Exception as error:
        raise ModelError(
            f"{file} does not hold a pipeline that diffusers can load ({format_exception(error)}). Load it "
            "with from_single_file and pass the pipeline, or pass ppap.Denoiser(net, scheduler, shape=...)."
        ) from error


def _load_modular(location: ModelLocation, dtype: torch.dtype) -> Any:
    pipeline_class = _get_pipeline_class(location.file(MODULAR_INDEX_FILE))
    with explain_access_errors(location.name):
        pipe = pipeline_class.from_pretrained(
            location.name, revision=location.revision, trust_remote_code=False
        )
        pipe.load_components(dtype=dtype)
    return pipe


def _locate_pipeline(reference: str) -> tuple[ModelLocation, str]:
    """Return the location and the name of its index file. A repository with both loads the standard way."""
    directory = Path(reference).expanduser()
    if not directory.is_dir():
        try:
            return locate_model(reference, INDEX_FILE), INDEX_FILE
        except EntryNotFoundError as error:
            try:
                return locate_model(reference, MODULAR_INDEX_FILE), MODULAR_INDEX_FILE
            except EntryNotFoundError:
                raise error from None
    index_file = next(
        (name for name in (INDEX_FILE, MODULAR_INDEX_FILE) if (directory / name).exists()), None
    )
    if index_file is None:
        raise ModelError(
            f"{directory} has no {INDEX_FILE}, so it is not a pipeline. For a single denoiser, pass "
            "ppap.Denoiser(net, scheduler, shape=...), or put it in its pipeline."
        )
    return locate_model(reference, index_file), index_file


def _load_pretrained(reference: str, dtype: torch.dtype) -> tuple[Any, str]:
    location, index_file = _locate_pipeline(reference)
    if index_file == MODULAR_INDEX_FILE:
        return _load_modular(location, dtype), str(location)
    pipeline_class = _get_pipeline_class(location.file(INDEX_FILE))
    if pipeline_class.__name__ in UNCONDITIONAL_PIPELINES:
        dtype = torch.float32
    errors = {}
    for variant in VARIANTS.get(dtype, (None, "fp16", "bf16")):
        try:
            with explain_access_errors(location.name):
                pipe = pipeline_class.from_pretrained(
                    location.name, variant=variant, revision=location.revision, dtype=dtype
                )
            return pipe, str(location)
        except (OSError, ValueError) as error:
            errors[variant] = error
    raise errors[None]


def load(reference: Any, dtype: torch.dtype = torch.float32) -> Pipeline | Denoiser:
    """Return the prior for a hub id, a directory, a single file or a loaded pipeline."""
    if not isinstance(reference, str):
        return wrap_pipeline(reference)
    file = Path(reference).expanduser()
    if file.is_file():
        pipe, name = _load_single_file(file, dtype), str(file.resolve())
    else:
        pipe, name = _load_pretrained(reference, dtype)
    prior = wrap_pipeline(pipe)
    prior.reference = f"diffusers:{name}"
    return prior
