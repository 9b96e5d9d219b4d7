"""`ppap.guided`: guidance for the caller's own pipeline calls and denoising loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, ModelError
from ..guidance.guide import Guide
from ..guidance.guided_denoiser import GuidedDenoiser
from ..hardware import isolate_autograd_state, isolate_torch_state
from ..models import loading
from ..patching import intercept_method
from ..priors.parameterization import infer_parameterization
from .modular import is_modular
from .pipeline import Pipeline
from .pipeline_hook import PipelineHook
from .trajectory import Trajectory


@contextmanager
def guided(pipe: Any, *guides: Guide | Sequence[Guide], scheduler: Any = None) -> Iterator[Any]:
    """Guide a diffusers pipeline, and any that shares its denoiser, inside a `with` block.

    Only the thread that entered the block is affected. If the denoiser runs in it without being guided,
    `InputError` is raised.

    Args:
        pipe: A loaded pipeline, which may be a `ModularPipeline` with any guider.
        *guides: One or more guides. Each has one target, or one for each image of a call.
        scheduler: The scheduler of your own loop over `pipe.unet` or `pipe.transformer`, if it is not
            `pipe.scheduler`.

    Yields:
        The pipeline.
    """
    import diffusers

    guide_list: list[Any] = [
        g for item in guides for g in (item if isinstance(item, list | tuple) else [item])
    ]
    if not guide_list:
        raise InputError("ppap.guided needs at least one ppap.Guide(experts, target).")
    prior = _load_pipeline(pipe)
    denoiser = GuidedDenoiser(prior, guide_list)
    if prior.vae is not None and denoiser.needs_decoder:
        with isolate_torch_state():
            prior.run_probe(guide_list[0].experts.recipe.data.size)  # fits the VAE's scaling
    image_count = max({len(guide.targets) for guide in guide_list} - {1}, default=None)

    def check_last_step(trajectory: Trajectory) -> None:
        if trajectory.is_at_last_step:
            denoiser.check_finite()

    def add_scheduler(new_scheduler: Any) -> None:
        infer_parameterization(new_scheduler)  # rejects one that cannot be guided
        hook.add_scheduler(new_scheduler)

    def start_pipeline_call(method: Callable[..., Any], caller: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(component is prior.denoiser for component in vars(caller).values()):
            hook.finish_batch()
            add_scheduler(caller.scheduler)
        return method(caller, *args, **kwargs)

    # Each subclass overrides `DiffusionPipeline.__call__`, but all create a progress bar before their loop.
    base_class, method_name = diffusers.DiffusionPipeline, "progress_bar"
    if is_modular(prior.pipeline):
        base_class, method_name = diffusers.ModularPipeline, "__call__"
    with (
        PipelineHook(prior, denoiser.start_batch, image_count, check_last_step) as hook,
        intercept_method(base_class, method_name, start_pipeline_call),
    ):
        add_scheduler(prior.pipeline.scheduler)
        if scheduler is not None:
            add_scheduler(scheduler)
        yield prior.pipeline
        hook.finish_batch()


@isolate_autograd_state()
def _load_pipeline(pipe: Any) -> Pipeline:
    if isinstance(pipe, str | Path):
        raise InputError(f"ppap.guided needs a loaded pipeline, not the reference {str(pipe)!r}.")
    prior = loading.load_prior(pipe)
    if prior.pipeline is None:
        raise ModelError(f"{type(pipe).__name__} is not a diffusers pipeline. Use ppap.GuidedDenoiser.")
    return prior if isinstance(prior, Pipeline) else Pipeline(prior.pipeline)
