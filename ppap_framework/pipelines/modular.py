"""diffusers' modular pipelines, behind the calling convention of a `DiffusionPipeline`."""

import inspect
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from typing import Any

from ..errors import InputError, ModelError
from ..guidance.step import StopSampling
from ..patching import intercept_method


def is_modular(pipeline: Any) -> bool:
    return hasattr(type(pipeline), "default_call_parameters")


def get_guider(pipeline: Any) -> Any:
    """Return the component that combines the denoiser's branches, or None if the pipeline has none."""
    return pipeline.components.get("guider") if is_modular(pipeline) else None


def check_components(pipeline: Any) -> None:
    """Raise `ModelError` if a modular pipeline's components have not been loaded."""
    if is_modular(pipeline) and "scheduler" in pipeline.null_component_names:
        raise ModelError(
            f"This {type(pipeline).__name__} has no scheduler. Call its load_components() first."
        )


def get_modular_parameters(pipeline: Any) -> dict[str, inspect.Parameter]:
    """Return the inputs of the pipeline's blocks, and `guidance_scale` if it has a guider."""
    defaults = {name: default for name, default in pipeline.default_call_parameters.items() if name}
    if (guider := get_guider(pipeline)) is not None:
        defaults.setdefault("guidance_scale", vars(guider).get("guidance_scale", 1.0))
    return {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
    }


def describe_modular_settings(pipeline: Any) -> list[Any]:
    """Return the blocks and the guider's settings, for cache keys."""
    block_names = [type(block).__name__ for block in _list_blocks(pipeline._blocks)]
    guider = get_guider(pipeline)
    if guider is None:
        return [block_names]
    # An attribute that is assigned after construction takes effect, but is not in the config.
    settings = {
        name: vars(guider).get(name, value) for name, value in guider.config.items() if name[0] != "_"
    }
    return [block_names, type(guider).__name__, repr(sorted(settings.items()))]


def _list_blocks(block: Any) -> Iterator[Any]:
    yield block
    for child in block.sub_blocks.values():
        yield from _list_blocks(child)


class ModularPipelineCopy:
    """A modular pipeline on the same networks, with its own scheduler and guider and no progress bar.

    Args:
        pipeline: The caller's pipeline, which is not changed.
        scheduler: Replaces its scheduler.
        vae: Its autoencoder, if it has one.
    """

    def __init__(self, pipeline: Any, scheduler: Any, vae: Any) -> None:
        self.scheduler = scheduler
        self._vae = vae
        self._pipeline = copy(pipeline)
        vars(self._pipeline).update(scheduler=scheduler, _blocks=pipeline.blocks)
        if (guider := get_guider(pipeline)) is not None:
            guider = vars(self._pipeline)["guider"] = deepcopy(guider)
            guider.set_state(None, None, None)  # the last step of a call may have disabled negative prompts
        for block in _list_blocks(self._pipeline._blocks):
            if hasattr(block, "set_progress_bar_config"):
                block.set_progress_bar_config(disable=True)

    def __call__(self, **arguments: Any) -> tuple[Any]:
        """Return `(images,)`. With `output_type="latent"`, stop before decoding and return `(None,)`."""
        if "guidance_scale" in arguments and "guidance_scale" not in self._pipeline.default_call_parameters:
            self._set_guidance_scale(arguments.pop("guidance_scale"))
        with _silence_block_errors(), ExitStack() as stack:
            if arguments.get("output_type") == "latent":  # not every decoding block accepts it
                arguments["output_type"] = "np"
                stack.enter_context(intercept_method(self._vae, "decode", _stop_sampling))
                stack.enter_context(suppress(_DecodingSkipped))
            images = self._pipeline(**arguments, output="images")
            if images is None:
                raise ModelError(f"This {type(self._pipeline).__name__} has no block that outputs `images`.")
            return (images,)
        return (None,)

    def _set_guidance_scale(self, scale: float) -> None:
        guider = get_guider(self._pipeline)
        if "guidance_scale" not in vars(guider):
            raise InputError(f"{type(guider).__name__} has no guidance_scale. Leave cfg unset.")
        guider.guidance_scale = scale


class _DecodingSkipped(StopSampling):
    pass


def _stop_sampling(*_: Any, **__: Any) -> None:
    raise _DecodingSkipped


@contextmanager
def _silence_block_errors() -> Iterator[None]:
    """Each block logs the traceback of an exception that it re-raises, and we end calls with exceptions."""
    logger, thread = logging.getLogger("diffusers.modular_pipelines.modular_pipeline"), threading.get_ident()

    def is_logged(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or record.thread != thread

    logger.addFilter(is_logged)
    try:
        yield
    finally:
        logger.removeFilter(is_logged)
