"""One short pipeline call, which reveals the layout, the VAE scaling and the modules to read."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import Solver
from ..errors import InputError, ModelError, PPAPError, format_exception
from ..files.images import Size
from ..noise import create_generator
from ..patching import freeze_parameters, intercept_calls, intercept_method, use_eval_mode
from ..priors.parameterization import copy_scheduler
from ..priors.tap_selection import find_taps
from ..progress import log_message
from ..sampling.runner import PROBE_STEPS, Batch
from .adapter import PipelineAdapter
from .call_arguments import CallArguments
from .denoiser_call import DenoiserCall
from .image_tokens import list_sequences
from .modular import ModularPipelineCopy, is_modular
from .token_layout import Layout, read_aspect_ratio
from .vae_adapter import VAEAdapter


@dataclass(frozen=True)
class ProbeResult:
    arguments: CallArguments
    """The interpretation of the user's arguments that the pipeline accepted."""
    layout: Layout
    sample: Tensor
    """(1, C, H, W): the finished sample."""
    image: Tensor
    """(1, 3, height, width): the pipeline's output."""
    downscale: int
    vae: VAEAdapter | None
    taps: tuple[str, ...]
    denoiser_result: Any
    """What one denoiser call returned."""
    timesteps: dict[str, list[float]] = field(default_factory=dict)
    """Those of the calls that were inspected so far, by their solver settings."""


@contextmanager
def copy_pipeline(prior: PipelineAdapter, scheduler: Any = None) -> Iterator[Any]:
    """Yield a pipeline on the same modules, with its own scheduler and no progress bar."""
    scheduler = scheduler or copy_scheduler(prior.pipeline.scheduler)
    if is_modular(prior.pipeline):
        with use_eval_mode(prior.networks()):
            yield ModularPipelineCopy(prior.pipeline, scheduler, prior.vae)
        return
    pipe = copy(prior.pipeline)
    vars(pipe)["scheduler"] = scheduler
    pipe.set_progress_bar_config(disable=True)
    try:
        with use_eval_mode(prior.networks()):
            yield pipe
    finally:
        prior.pipeline.maybe_free_model_hooks()


def to_rgb(images: Any) -> Tensor:
    """Convert a pipeline's `np` or `pil` output to (batch, 3, H, W) in [0, 1]."""
    array = np.asarray(images)
    pixels = torch.from_numpy(array).float() / (255 if array.dtype == np.uint8 else 1)
    pixels = (pixels[:, 0] if pixels.ndim == 5 else pixels).permute(0, 3, 1, 2)
    return pixels[:, :3] if pixels.shape[1] >= 3 else pixels[:, :1].expand(-1, 3, -1, -1)


def create_probe_batch(prior: PipelineAdapter) -> Batch:
    return Batch([create_generator("probe")], prior.classes[:1] or [""])


def probe_pipeline(prior: PipelineAdapter, arguments: CallArguments, size: Size | None) -> ProbeResult:
    """Generate one image with the first interpretation of `arguments` that the pipeline accepts."""
    errors = []
    for variant in arguments.list_variants():
        placeholders = variant.get_placeholder_inputs(Solver(size=size)) if variant.use_placeholders else {}
        if variant.use_placeholders and not placeholders:
            break
        try:
            result = _run_probe(prior, variant, size)
        except PPAPError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        if names := sorted(name for name in placeholders if "image" in name):
            log_message(f"Passing a blank {', '.join(names)}. Use ppap.Pipeline(pipe, ...) to pass your own.")
        return result
    raise ModelError(
        f"{type(prior.pipeline).__name__} fails on one image ({format_exception(errors[-1])}). If it needs "
        "more arguments, pass prior=ppap.Pipeline(pipe, NAME=VALUE)."
    ) from errors[-1]


def _run_probe(prior: PipelineAdapter, arguments: CallArguments, size: Size | None) -> ProbeResult:
    observed: dict[str, Any] = {}

    def record_call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        observed["call"] = prior.create_call(forward, args, kwargs)
        observed["result"] = forward(*args, **kwargs)
        return observed["result"]

    def record_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        observed["sample"] = result[0]
        if "layout" not in observed and "call" in observed:
            observed["layout"] = prior.layout(result[0], read_aspect_ratio(result[0], observed["call"]))
            observed["taps"] = _find_pipeline_taps(prior, observed["call"], observed["layout"])
        return result

    def record_decode(decode: Callable[..., Any], latents: Tensor, **options: Any) -> Any:
        result = decode(latents, **options)
        pixels = result.sample if hasattr(result, "sample") else result[0]
        observed.update(latents=latents, decode_options=options, decoded_size=tuple(pixels.shape[-2:]))
        return result

    steps = math.ceil(PROBE_STEPS / (arguments.user_arguments.get("strength") or 1))
    call_arguments = arguments.build_arguments(
        Solver(steps=steps, size=size), create_probe_batch(prior), "np"
    )
    with (
        copy_pipeline(prior) as pipe,
        intercept_calls(prior.denoiser, record_call),
        intercept_method(pipe.scheduler, "step", record_step),
        nullcontext() if prior.vae is None else intercept_method(prior.vae, "decode", record_decode),
    ):
        image = to_rgb(pipe(**call_arguments)[0])
    if "layout" not in observed:
        raise ModelError(f"{type(prior.pipeline).__name__} does not step its scheduler after its denoiser.")
    if len(image) != 1:
        raise ValueError(f"it returns {len(image)} images for one prompt")
    layout = observed["layout"]
    image_size = observed.get("decoded_size", tuple(image.shape[2:]))
    if size and image_size != size:
        raise InputError(f"Asked for a height and width of {size}, this pipeline generates {image_size}.")
    sample = layout.to_grid(observed["sample"])[:1].float()
    if not sample.isfinite().all():
        raise ModelError("The pipeline's own samples are not finite. Load it in bfloat16 or float32.")
    vae = None
    if "latents" in observed:
        vae = VAEAdapter(
            prior.vae, sample, observed["latents"][:1], observed["decode_options"], layout.patch or 1
        )
    downscale = max(1, image_size[1] // layout.shape[2])
    return ProbeResult(arguments, layout, sample, image, downscale, vae, observed["taps"], observed["result"])


def _find_pipeline_taps(prior: PipelineAdapter, call: DenoiserCall, layout: Layout) -> tuple[str, ...]:
    selector = prior.create_token_selector(layout)
    if selector is None:
        x = torch.empty(0, *layout.shape)
        return find_taps(prior.denoiser, call, lambda output: prior.feature_map(output, x), layout.shape[1:])

    def to_map(output: Any) -> Tensor | None:
        sequences = [
            s for s in list_sequences(output) if s.requires_grad and s.shape[1] >= selector.token_count
        ]
        return selector.to_map(sequences[-1]) if sequences else None

    # Autograd marks the tensors that depend on the sample, which excludes text-only blocks. It saves nothing.
    with (
        freeze_parameters(prior.denoiser),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved),
    ):
        sample = call.sample.detach().requires_grad_()
        return find_taps(prior.denoiser, lambda: call(sample), to_map, selector.grid_size)
