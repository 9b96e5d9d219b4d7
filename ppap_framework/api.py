"""The public functions that generate a dataset, train experts, load them and sample with them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import argument_checks, config
from .config import Recipe
from .errors import InputError
from .experts import expert_collection
from .experts.expert_collection import Experts
from .experts.manifest import MANIFEST_FILE
from .files import cache
from .files.output_directory import OutputDirectory
from .guidance.custom_loss import Loss
from .guidance.guide import Guide
from .guidance.strength import Strength, multiply_strengths, tabulate_strength
from .guidance.targets import LazyTargets
from .hardware import Hardware, isolate_torch_state
from .job_setup import JobSetup
from .models import loading
from .outputs.request import Request, check_arguments
from .outputs.result import Result
from .records import read_record
from .sampling.editing import Edit
from .training import image_dataset
from .training.dataset_builder import DatasetBuilder
from .training.image_dataset import DATASET_RECORD_FILE, DatasetRecord, ImageDataset
from .training.job import TrainingJob
from .training.time_estimate import log_plan, plan_generation

Prompt = str | Sequence[str] | None
GuideSource = Experts | Guide | Sequence[Guide] | str | Path
SAMPLING_SECTIONS = {"sampling", "guidance", "device", "precision"}
"""The recipe keys that can change after training."""


@isolate_torch_state()
def run(
    task: Any = "classifier",
    target: Any = None,
    *,
    n: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    backbone: Any = None,
    prior: Any = None,
    preset: str | Path | None = None,
    init_from: Experts | str | Path | None = None,
    strength: Strength = 1.0,
    loss: Loss | None = None,
    best_of: int = 1,
    only_satisfied: bool = False,
    max_attempts: int | None = None,
    mask: Any = None,
    prompt: Prompt = None,
    image: Any = None,
    denoising_strength: float | None = None,
    mask_image: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    grid: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Result:
    """Train experts unless they are cached, and sample with them: `train` followed by `sample`.

    Args:
        task, backbone, prior, preset, init_from: As for `train`.
        target, strength, loss, mask: The guide, as for `sample`.
        n, prompt, steps, batch_size: As for `sample`.
        seed: The seed of the sampled images. `training.seed` seeds the dataset and the training.
        best_of, only_satisfied, max_attempts: The selection of images, as for `sample`.
        image, denoising_strength, mask_image: The images to edit, as for `sample`.
        out, grid, overwrite: The output directory of the images, as for `sample`.
        **settings: Recipe keys, such as `kind="lora"`, `max_minutes=10` or `data={"images": 2000}`.

    Returns:
        The images, with their metadata and metrics.
    """
    check_arguments(n, seed, best_of, prompt, out, overwrite, only_satisfied, max_attempts)
    check_guide_arguments(target, strength, mask, loss)
    edit = _create_edit(image, denoising_strength, mask_image)
    settings = _merge_section(settings, "sampling", steps=steps, batch_size=batch_size)
    setup = JobSetup(task, prior, preset, settings, init_from)
    setup.check_teacher(backbone, target, n)
    recipe, hardware = setup.prepare_prior()
    job = TrainingJob(task, backbone, setup.prior, recipe, hardware, setup.init_from)
    guides = create_guides(job.experts, target, strength, mask, loss)
    request = Request(
        guides,
        setup.prior,
        job.recipe,
        hardware,
        n,
        seed,
        prompt,
        best_of,
        edit,
        only_satisfied,
        max_attempts,
    )
    request.validate_run(out, overwrite)
    job.run()
    return request.execute_run(out, overwrite, grid)


@isolate_torch_state()
def generate(
    n: int | None = None,
    *,
    seed: int | None = None,
    out: str | Path | None = None,
    prior: Any = None,
    preset: str | Path | None = None,
    **settings: Any,
) -> ImageDataset:
    """Generate the unlabeled training dataset. The same call resumes it, and a larger `n` extends it.

    Args:
        n: The number of images. Defaults to `data.images`, or else `data.budget`.
        seed: Sets `training.seed`.
        out: The directory to write to instead of the cache. `data={"folder": out}` trains on it. It must not
            already hold more than `n` images.
        prior, preset: As for `train`.
        **settings: Recipe keys, such as `data={"steps": 20}`.

    Returns:
        The dataset. Iterating over it yields (C, H, W) samples in the prior's space.
    """
    argument_checks.check_output_directory(out, DATASET_RECORD_FILE, overwrite=None)
    settings = _merge_section(_merge_section(settings, "data", images=n), "training", seed=seed)
    setup = JobSetup(None, prior, preset, settings)
    recipe, hardware = setup.prepare_prior()
    directory = None if out is None else Path(out).expanduser()
    builder = DatasetBuilder(setup.prior, recipe.data, recipe.training.seed, hardware, directory)
    if directory:
        _check_dataset_directory(builder.dataset)
        hardware.wait_for_everyone()
    with cache.protect_entry(builder.dataset.directory):
        log_plan(*plan_generation(builder), hardware)
        return builder.build_dataset()


@isolate_torch_state()
def train(
    task: Any = "classifier",
    *,
    seed: int | None = None,
    out: str | Path | None = None,
    backbone: Any = None,
    prior: Any = None,
    preset: str | Path | None = None,
    init_from: Experts | str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Experts:
    """Generate a dataset, label it with the teacher, and train and calibrate experts. Each stage is cached.

    Args:
        task: A task's name, such as "classifier" or "depth", or a `GuidanceTask` class or instance.
        seed: Sets `training.seed`.
        out: A directory to save the experts to.
        backbone: The teacher's model: a reference such as "timm:NAME", a module, or a function of a PIL
            image. Defaults to the recipe's, or else the task's.
        prior: The diffusion model: a hub id, a path, a diffusers pipeline or a `Prior`. Defaults to the
            recipe's.
        preset: A built-in preset or a recipe file. Defaults to `general`.
        init_from: Experts for an earlier version of the teacher, or their directory or hub id. They are
            fine-tuned instead of training from scratch, and provide the default prior and recipe.
        overwrite: Whether to replace other experts in `out`.
        **settings: Recipe keys, such as `kind="lora"`, `max_minutes=10` or `data={"images": 2000}`.

    Returns:
        The trained experts.
    """
    argument_checks.check_output_directory(out, MANIFEST_FILE, overwrite)
    settings = _merge_section(settings, "training", seed=seed)
    setup = JobSetup(task, prior, preset, settings, init_from)
    setup.check_teacher(backbone)
    recipe, hardware = setup.prepare_prior()
    job = TrainingJob(task, backbone, setup.prior, recipe, hardware, setup.init_from)
    if out is not None:
        job.experts.create_output_directory(out, overwrite).check_writable(expert_collection.FILES)
    experts = job.run()
    if out is not None and not hardware.rank:
        experts.source = str(experts.save(out, overwrite).resolve())
    hardware.wait_for_everyone()
    return experts


@isolate_torch_state()
def load(
    source: str | Path,
    *,
    backbone: Any = None,
    prior: Any = None,
    task: Any = None,
    device: str = "auto",
    precision: str = "auto",
) -> Experts:
    """Load saved experts.

    Args:
        source: A directory, or a hub id with an optional `@revision`.
        backbone: The teacher's model, if it was a Python object or is at another path. Readout experts need
            it only for what runs the teacher, such as a `Photo` target, metrics or `best_of`.
        prior: The diffusion model, if it was a Python object, or a compatible one to use instead.
        task: The task's class or instance, if it is not an installed plugin.
        device: "auto", or a torch device such as "cuda:1".
        precision: "auto", "fp32", "bf16" or "fp16".

    Returns:
        The experts. Their prior is loaded on first use.
    """
    hardware_settings = {"device": device, "precision": precision}
    validated = config.validate_settings(Recipe, hardware_settings)
    hardware = Hardware.select_device(validated.device, validated.precision)
    experts = expert_collection.load_experts(source, task, backbone, prior, hardware)
    experts.recipe = experts.recipe.with_settings(hardware_settings)
    return experts


@isolate_torch_state()
def sample(
    experts: GuideSource | None,
    target: Any = None,
    *,
    n: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    prior: Any = None,
    preset: str | Path | None = None,
    strength: Strength = 1.0,
    loss: Loss | None = None,
    best_of: int = 1,
    only_satisfied: bool = False,
    max_attempts: int | None = None,
    mask: Any = None,
    prompt: Prompt = None,
    image: Any = None,
    denoising_strength: float | None = None,
    mask_image: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    grid: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Result:
    """Generate or edit images with trained experts. It never trains.

    Args:
        experts: Experts or their directory or hub id, a `Guide`, a list of guides, or None for no guidance.
            The first guide provides the default prior and solver.
        target: One target, or a list that is assigned to the images round-robin. Without a target or a
            `loss`, the target is the teacher's prediction on one unguided sample.
        n: The number of images. Defaults to the length of the longest list among the arguments, or else 8.
        seed: Each image's noise depends only on this seed and the image's index.
        out: A directory for the images, their metadata, grid.png and run.json. The same call resumes there.
        prior: A compatible diffusion model to use instead of the one that the experts were trained for.
        preset: A built-in preset or a recipe file. Only for `experts=None`.
        strength: Multiplies every guide's update, and 0 disables guidance. A number, a list that is assigned
            round-robin, or a function of the sampling progress from 0 to 1.
        loss: Replaces `target`. It maps the expert's output, (batch, C) or (batch, C, h, w), to a
            differentiable loss shaped (batch,).
        best_of: The maximum number of attempts at an image that misses its target. The best one is kept.
        only_satisfied: Whether to sample each image again until it satisfies every guide. One that reaches
            `max_attempts` is omitted with a warning.
        max_attempts: With `only_satisfied`, the maximum number of attempts at each image. Defaults to 100.
        mask: For a map task, an image that is white where the target applies.
        prompt: For a conditional prior: one prompt, or a list that is assigned round-robin.
        image: An image to edit (a path, a PIL image, an array or a tensor), a list of them, or a directory.
        denoising_strength: The fraction of the prior's timesteps at which editing starts, in (0, 1].
            Defaults to 0.5, or to 1 with `mask_image`.
        mask_image: White pixels of it are repainted, and the others are kept from `image`.
        steps: Sets `sampling.steps`.
        batch_size: Sets `sampling.batch_size`.
        grid: Whether to add unguided images with the same seeds to grid.png.
        overwrite: Whether to replace the results of another run in `out`.
        **settings: The recipe keys `sampling`, `guidance`, `device` and `precision`.

    Returns:
        The images, with their metadata and metrics.
    """
    check_arguments(n, seed, best_of, prompt, out, overwrite, only_satisfied, max_attempts)
    check_guide_arguments(target, strength, mask, loss)
    request = create_request(
        create_guides(experts, target, strength, mask, loss),
        n,
        seed,
        prior=prior,
        preset=preset,
        best_of=best_of,
        only_satisfied=only_satisfied,
        max_attempts=max_attempts,
        prompt=prompt,
        image=image,
        denoising_strength=denoising_strength,
        mask_image=mask_image,
        steps=steps,
        batch_size=batch_size,
        **settings,
    )
    return request.execute_run(out, overwrite, grid)


def check_guide_arguments(
    target: Any = None, strength: Strength = 1.0, mask: Any = None, loss: Loss | None = None
) -> None:
    """Raise `InputError` if an argument of `sample` with these names is invalid whatever the models are."""
    tabulate_strength(strength)
    if loss is not None and (target is not None or not callable(loss)):
        raise InputError("loss must be a function of the expert's output, and replaces the target.")
    argument_checks.check_target_files(target)
    argument_checks.require_path(mask)


def create_guides(
    source: GuideSource | None,
    target: Any = None,
    strength: Strength = 1.0,
    mask: Any = None,
    loss: Loss | None = None,
) -> list[Guide]:
    """Convert the arguments of `sample` with these names to guides. `source` is its `experts`."""
    if isinstance(source, str | Path):
        source = load(source)
    if isinstance(source, Experts):
        return [Guide(source, target, strength, mask=mask, loss=loss)]
    guides: list[Any] = list(source) if isinstance(source, list | tuple) else [source] * (source is not None)
    if not all(isinstance(guide, Guide) for guide in guides):
        raise InputError(f"Expected experts, a Guide, a list of guides or None, not {source!r:.60}.")
    if any(value is not None for value in (target, mask, loss)):
        raise InputError("target, mask and loss need experts as the first argument. Set them in each Guide.")
    return [replace(guide, strength=multiply_strengths(guide.strength, strength)) for guide in guides]


def create_request(
    guides: Sequence[Guide],
    n: int | None,
    seed: int,
    *,
    prior: Any = None,
    preset: str | Path | None = None,
    best_of: int = 1,
    only_satisfied: bool = False,
    max_attempts: int | None = None,
    prompt: Prompt = None,
    image: Any = None,
    denoising_strength: float | None = None,
    mask_image: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> Request:
    """Validate the arguments of `sample` with these names, load the prior, and return the request."""
    if unknown_keys := settings.keys() - SAMPLING_SECTIONS:
        raise InputError(
            f"{min(unknown_keys)}: sampling takes only sampling, guidance, device and precision as settings. "
            'See also steps=, seed=, strength=, prompt= and sampling={"cfg": ...}.'
        )
    if guides and preset is not None:
        raise InputError(
            "Experts carry their own recipe. Change it with sampling= and guidance=, not a preset."
        )
    edit = _create_edit(image, denoising_strength, mask_image)
    settings = _merge_section(settings, "sampling", steps=steps, batch_size=batch_size)
    if guides:
        recipe = guides[0].experts.recipe.with_settings(settings)
        guides = [_apply_guidance_settings(guide, settings.get("guidance", {})) for guide in guides]
        for guide in guides:
            _check_guide(guide, n)
        hardware = Hardware.select_device(recipe.device, recipe.precision)
        prior = (
            guides[0].experts.load_prior(hardware) if prior is None else loading.load_prior(prior, hardware)
        )
        hardware = loading.prepare_prior(prior, recipe.device, recipe.precision, recipe.sampling.size)
    else:
        setup = JobSetup(None, prior, preset, settings)
        prior = setup.prior
        recipe, hardware = setup.prepare_prior("sampling")
    return Request(
        guides, prior, recipe, hardware, n, seed, prompt, best_of, edit, only_satisfied, max_attempts
    )


def _apply_guidance_settings(guide: Guide, settings: Mapping[str, Any]) -> Guide:
    """The guide's own settings take precedence."""
    return replace(guide, guidance={**settings, **(guide.guidance or {})})


def _check_guide(guide: Guide, image_count: int | None) -> None:
    """Validate the settings, files and class names of a guide, none of which depend on the prior."""
    guide.resolve_settings()
    argument_checks.check_target_files(guide.target)
    argument_checks.require_path(guide.mask)
    class_targets = argument_checks.select_class_targets(guide.experts.task, guide.target, image_count)
    LazyTargets(class_targets, guide.experts.teacher, None)


def _create_edit(image: Any, denoising_strength: float | None, mask_image: Any) -> Edit | None:
    if image is not None:
        return Edit(image, denoising_strength, mask_image)
    if denoising_strength is not None or mask_image is not None:
        raise InputError("denoising_strength and mask_image need an image to edit. Pass image= (--image).")
    return None


def _merge_section(settings: dict[str, Any], section: str, **values: Any) -> dict[str, Any]:
    """Add the `values` that are not None to one section of `settings`."""
    values = {key: value for key, value in values.items() if value is not None}
    if values and not isinstance(settings.get(section, {}), Mapping):
        raise InputError(f"{section}: expected a dict of settings.")
    return config.merge_settings(settings, {section: values}) if values else settings


def _check_dataset_directory(dataset: ImageDataset) -> None:
    """Raise `InputError` if writing `dataset` would replace another one, or drop images of a larger one."""
    directory, record_path = dataset.directory, dataset.directory / DATASET_RECORD_FILE
    OutputDirectory(directory, DATASET_RECORD_FILE, dataset.record.id, overwrite=None).check_writable()
    if not record_path.exists():
        return
    saved = ImageDataset(directory, read_record(record_path, DatasetRecord, image_dataset.FORMAT))
    written_shards = set(saved.shards) - set(saved.find_missing_shards("images"))
    saved_count = max((shard.stop for shard in written_shards), default=0)
    if saved_count > len(dataset):
        raise InputError(
            f"{directory} already holds {saved_count} images of this dataset, more than the {len(dataset)} "
            f"requested. Pass an n (--n) of at least {saved_count}, or choose another directory."
        )
