"""Contract checks for plugin authors. They take seconds, download nothing and raise `PluginError`."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from . import api, registry
from .config import Section, merge_settings
from .contracts.backbone import find_tensors
from .contracts.prior import Prior
from .contracts.relative import RelativeTask
from .contracts.rule import Push
from .contracts.targets import Photo
from .contracts.task import GuidanceTask, compute_loss
from .contracts.teacher import Teacher
from .errors import ModelError, PluginError, PPAPWarning
from .experts.expert_collection import Experts
from .hardware import Hardware, isolate_torch_state
from .hookspecs import hookimpl
from .models import loading
from .noise import Level
from .patching import use_eval_mode
from .priors.activations import ForwardRequirements, capture_activations, to_feature_maps
from .priors.mixture import MixturePrior

__all__ = ["MixturePrior", "check_backbone", "check_expert", "check_prior", "check_rule", "check_task"]

CPU = Hardware(torch.device("cpu"), "fp32")
RECIPE: dict[str, Any] = {
    "device": "cpu",
    "precision": "fp32",
    "data": {"images": 96, "steps": 12, "shard": 96, "batch_size": 96},
    "search": {"trials": 4, "images": 24, "steps": 12, "feedback": False},
    "training": {
        "ranges": (0.0, -2.5, -6.0),
        "steps": 60,
        "batch_size": 16,
        "learning_rate": 1e-2,
        "calibrate": False,
    },
    "readout": {"width": 16, "noise": 0.3},
    "guidance": {"cap": 0.3},
}
IMAGE_SIDE = 8
"""The image height and width in `check_expert` and `check_rule`."""


def _check_condition(condition: Any, message: str) -> None:
    if not condition:
        raise PluginError(message)


def _check_close(actual: Tensor, expected: Tensor, message: str) -> None:
    tolerance = 1e-3 * expected.abs().max() + 1e-6
    _check_condition(actual.shape == expected.shape and (actual - expected).abs().max() <= tolerance, message)


def _create_images(side: int) -> Tensor:
    """Return four component means of the mixture prior, as (4, 3, side, side) RGB in [0, 1]."""
    return MixturePrior(side).denoiser.means[:4] / 2 + 0.5


@contextmanager
def _use_temporary_cache() -> Iterator[Path]:
    with (
        TemporaryDirectory() as directory,
        patch.dict(os.environ, PPAP_CACHE=directory, PPAP_QUIET="1"),
        isolate_torch_state(),
    ):
        yield Path(directory)


@contextmanager
def _register_plugin(group: str, plugin: type) -> Iterator[None]:
    """Register `plugin` temporarily, so that a recipe can name it."""
    hooks = SimpleNamespace(**{f"ppap_{group}": hookimpl(lambda: [plugin])})
    registry.register(hooks)
    try:
        yield
    finally:
        registry.unregister(hooks)


def _train_experts(task: Any, side: int, **settings: Any) -> Experts:
    with warnings.catch_warnings():
        # The toy recipe's noisiest range carries little signal, even for a correct plugin.
        warnings.filterwarnings("ignore", ".*learned nothing", PPAPWarning)
        return api.train(task, prior=MixturePrior(side), **merge_settings(RECIPE, settings))


def _check_guidance(experts: Experts, targets: Sequence[Any]) -> None:
    repeated_targets = list(targets) * math.ceil(24 / len(targets))
    guided = api.sample(experts, repeated_targets).losses[0].mean()
    unguided = api.sample(experts, repeated_targets, strength=0).losses[0].mean()
    _check_condition(
        guided < unguided, f"Guidance did not lower the loss: {unguided:.3g} unguided, {guided:.3g} guided."
    )


def _check_loss(task: GuidanceTask, loss_name: str, output: Tensor, references: Tensor, leaf: Tensor) -> None:
    """Check a loss on mismatched pairs, where its gradient with respect to `leaf` must be nonzero."""
    losses = compute_loss(task, loss_name, output, references.roll(1, 0))
    _check_condition(losses.isfinite().all(), f"The {loss_name} loss is not finite.")
    _check_condition(losses.requires_grad, f"The {loss_name} loss is detached from the image.")
    (gradient,) = torch.autograd.grad(losses.sum(), leaf, materialize_grads=True, retain_graph=True)
    _check_condition(gradient.any(), f"The {loss_name} loss has no gradient with respect to the image.")
    _check_condition(gradient.isfinite().all(), f"The gradient of the {loss_name} loss is not finite.")
    single_loss = compute_loss(task, loss_name, output[:1], references[-1:])
    _check_close(single_loss, losses[:1], f"An image's {loss_name} loss depends on the rest of its batch.")


def _check_loss_ordering(task: GuidanceTask, loss_name: str, outputs: Tensor, references: Tensor) -> None:
    """Check that output k has a lower loss against reference k than against another reference."""
    matched = compute_loss(task, loss_name, outputs, references).mean()
    mismatched = compute_loss(task, loss_name, outputs, references.roll(1, 0)).mean()
    _check_condition(matched < mismatched, f"The {loss_name} loss is no lower for a match than a mismatch.")


def _ignores_target(task: GuidanceTask, outputs: Tensor, targets: Tensor) -> bool:
    """Return whether the guidance loss is the same for every assignment of `targets` to `outputs`."""
    losses = [
        compute_loss(task, "guidance", outputs, targets.roll(shift, 0)) for shift in range(len(targets))
    ]
    return all(torch.equal(loss, losses[0]) for loss in losses)


def _check_optional_methods(task: GuidanceTask, labels: Tensor, targets: Tensor) -> None:
    """Check the methods that a job calls only after training."""

    def is_per_image(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == labels.shape[:1]

    for reference in (labels, targets):
        scores = task.agreement(labels, reference)
        _check_condition(
            scores is None or is_per_image(scores), "`agreement` must return None or a (batch,) tensor."
        )
    satisfied = task.satisfied(labels, targets)
    _check_condition(
        satisfied is None or (is_per_image(satisfied) and satisfied.dtype == torch.bool),
        "`satisfied` must return None or a (batch,) bool tensor.",
    )
    try:
        json.dumps({**task.verdict(labels[0])}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise PluginError(f"`verdict` must return a dict of JSON values ({error}).") from error
    for preview in (task.draw(labels[0]), task.draw(targets[0])):
        is_image = isinstance(preview, Tensor) and preview.ndim == 3 and len(preview) in (1, 3)
        _check_condition(
            is_image or isinstance(preview, str | None),
            "`draw` must return None, a caption or an image shaped (1 or 3, h, w).",
        )


def check_task(
    task: Any,
    backbone: Any = None,
    *,
    targets: Sequence[Any] = (),
    side: int = 16,
    differentiable: bool = True,
    **options: Any,
) -> None:
    """Check a task's contract, then train experts for it on a toy prior and guide with them.

    Args:
        task: A name, a class or an instance. Its guidance loss may ignore the target.
        backbone: Replaces the default backbone. Pass a small one if the default needs a download.
        targets: Targets as a user passes them. By default, the targets are photos.
        side: The image height and width in pixels.
        differentiable: False accepts a backbone without gradients, which supports only readout experts.
        **options: The task's options.
    """
    with _use_temporary_cache():
        instance = loading.load_task(task, options)
        model = loading.load_backbone(
            instance.default_backbone() if backbone is None else backbone, None, CPU
        )
        teacher = Teacher(instance, model, (side, side), 64, CPU)
        if isinstance(instance, RelativeTask):  # Its outputs and targets need dataset statistics.
            samples = api.sample(None, prior=MixturePrior(side), n=32, device="cpu", precision="fp32")
            teacher.offset = instance.calibrate(teacher.raw(samples.images))

        rgb = _create_images(side).requires_grad_()
        labels = teacher.label(rgb)
        _check_condition(labels.isfinite().all(), "The backbone's output is not finite.")
        single_label = teacher.label(rgb[:1])
        _check_close(single_label, labels[:1], "An image's output depends on the rest of its batch.")

        target_values = targets or [Photo(image) for image in rgb.detach()]
        batch_values = [target_values[index % len(target_values)] for index in range(len(rgb))]
        target_tensors = torch.stack([instance.make_target(value, teacher) for value in batch_values])
        with torch.enable_grad():
            leaf = rgb if differentiable and model.differentiable else labels.clone().requires_grad_()
            output = teacher(rgb) if leaf is rgb else leaf
            _check_loss(instance, "transfer", output, labels, leaf)
            _check_loss(instance, "guidance", output, target_tensors, leaf)
        _check_loss_ordering(instance, "transfer", labels, labels)
        # Only the default targets are known to match the images.
        if not targets and not _ignores_target(instance, labels, target_tensors):
            _check_loss_ordering(instance, "guidance", labels, target_tensors)
        _check_optional_methods(instance, labels, target_tensors)
        _check_guidance(_train_experts(task, side, backbone=backbone, options=options), target_values)


def check_backbone(backbone: Any, side: int = 32) -> None:
    """Check a backbone's outputs, gradient and adapter placement.

    Args:
        backbone: A reference, a module or a function.
        side: The image height and width in pixels.
    """
    with _use_temporary_cache():
        model = loading.load_backbone(backbone, None, CPU)
        model.probe_size = (side, side)
        rgb = _create_images(side).requires_grad_()
        with torch.enable_grad():
            outputs = list(find_tensors([model(rgb)]).values())
        is_batched = outputs and all(output.shape[:1] == rgb.shape[:1] for output in outputs)
        _check_condition(is_batched, "Every output must have a batch dimension.")
        _check_condition(
            outputs[0].requires_grad or not model.differentiable,
            "The output is detached from the image. Set `differentiable = False` to support only readouts.",
        )
        single_output, *_ = find_tensors([model(rgb[:1].detach().requires_grad_())]).values()
        _check_close(single_output, outputs[0][:1], "An image's output depends on the rest of its batch.")
        unsupported_layers = sorted(set(model.placement().layers) - set(model.adaptable()))
        _check_condition(
            not unsupported_layers,
            f"These layers do not support an adapter: {', '.join(unsupported_layers)}.",
        )


def check_prior(prior: Any) -> None:
    """Check a prior's predictions, hooked layers, `decode` and, if it defines one, `encode`.

    Args:
        prior: A reference or an object, as for `prior=`.
    """
    with _use_temporary_cache():
        model = loading.load_prior(prior)
        loading.prepare_prior(model, "auto", "auto")
        if isinstance(model, Prior):  # A pipeline has no `predict`, and `prepare_prior` has called it.
            with use_eval_mode(model.networks()):
                _check_codec(model, _check_prediction(model))


def _check_prediction(prior: Prior) -> Tensor:
    """Check `predict` and the hooked layers on two samples, and return the predicted x0."""
    size, level, prompts = prior.get_image_size(), Level(0.0), list(prior.classes[:1] or [""])
    x = torch.randn(2, *prior.shape).to(prior.device).requires_grad_()
    condition = prior.condition(prompts * 2, 1.0, size)
    try:
        with capture_activations(prior.denoiser, ForwardRequirements(prior.taps, gradient=True)) as outputs:
            x0 = prior.predict(x, level, condition).x0
        features = to_feature_maps(outputs, prior.taps, lambda _, output: prior.feature_map(output, x))
    except ModelError as error:
        raise PluginError(str(error)) from error
    is_valid = x0.shape == x.shape and x0.isfinite().all()
    _check_condition(is_valid, f"`predict` must return a finite x0 shaped like x, {tuple(x.shape)}.")
    for tap, feature_map in features.items():
        _check_condition(feature_map.requires_grad, f"The output of the tap {tap!r} is detached from x.")
    single_x0 = prior.predict(x[:1], level, prior.condition(prompts, 1.0, size)).x0
    _check_close(single_x0, x0[:1], "An image's prediction depends on the rest of its batch.")
    return x0.detach()


def _check_codec(prior: Prior, samples: Tensor) -> None:
    rgb = prior.decode(samples)
    rgb_shape = (len(samples), 3, *prior.get_image_size())
    _check_condition(rgb.shape == rgb_shape, f"`decode` must return {rgb_shape}, not {tuple(rgb.shape)}.")
    if getattr(prior.encode, "__func__", None) is not Prior.encode:  # Sampling needs no encoder.
        shape, expected_shape = tuple(prior.encode(rgb).shape), tuple(samples.shape)
        _check_condition(shape == expected_shape, f"`encode` must return {expected_shape}, not {shape}.")


class _ColorTask(GuidanceTask):
    """Predicts the mean colors of a 2 x 2 grid. Used to check kinds of expert and rules."""

    name = "colors"

    class Options(Section):
        as_map: bool = False

    def default_backbone(self) -> nn.Module:
        identity = nn.Conv2d(3, 3, 1, bias=False)  # LoRA needs a layer to adapt.
        nn.init.dirac_(identity.weight)
        flatten = [] if self.options.as_map else [nn.Flatten()]
        return nn.Sequential(identity, nn.AdaptiveAvgPool2d(2), *flatten)

    def transfer_loss(self, expert: Tensor, teacher: Tensor) -> Tensor:
        return (expert - teacher).square().flatten(1).mean(1)

    def guidance_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self.transfer_loss(output, target)


def _check_sampling(experts: Experts) -> None:
    photos = [Photo(image) for image in _create_images(IMAGE_SIDE)]
    _check_guidance(experts, photos)
    batched = api.sample(experts, photos, steps=6).images[:1]
    single = api.sample(experts, photos[:1], steps=6).images
    _check_close(single, batched, "A guided image depends on the rest of its batch, or is nondeterministic.")


def check_expert(kind: Any, *, maps: bool = True, **options: Any) -> None:
    """Train a kind of expert on a toy prior, guide with it, save it and load it.

    Args:
        kind: A name or a class.
        maps: Whether to check a task with map outputs, in addition to one with vector outputs.
        **options: The values of `expert=`.
    """
    kind = loading.resolve_plugin_class("experts", kind)
    with _use_temporary_cache() as directory, _register_plugin("experts", kind):
        for as_map in (False, True) if maps else (False,):
            experts = _train_experts(
                _ColorTask, IMAGE_SIDE, kind=kind.name, expert=options, options={"as_map": as_map}
            )
            _check_sampling(experts)
            saved = experts.save(directory / f"saved-{as_map}")
            loaded = api.load(saved, task=_ColorTask, prior=experts.prior, device="cpu", precision="fp32")
            photo = Photo(_create_images(IMAGE_SIDE)[0])
            _check_close(
                api.sample(loaded, photo, n=4, steps=6).images,
                api.sample(experts, photo, n=4, steps=6).images,
                "Loaded experts guide differently. Store all trained state in parameters or buffers.",
            )


def check_rule(rule: Any, **guidance: Any) -> None:
    """Guide a toy prior with a rule, and check each of its updates.

    Args:
        rule: A name or a class. If it requests calibration, that runs unless `cap` is given.
        **guidance: Keys of the recipe's `guidance` table, such as `scale`.
    """
    rule = loading.resolve_plugin_class("rules", rule)

    class CheckedRule(rule):
        def shift(self, push: Push) -> Tensor:
            original_tensors = {name: value.clone() for name, value in find_tensors(push).items()}
            update = super().shift(push)
            for name, original in original_tensors.items():
                is_unchanged = torch.equal(getattr(push, name), original)
                _check_condition(is_unchanged, f"`shift` modifies push.{name} in place.")
            zero_gradient_push = replace(push, grad=torch.zeros_like(push.grad))
            is_finite = rule(self.settings).shift(zero_gradient_push).isfinite().all()
            _check_condition(is_finite, "The result of `shift` is not finite when the gradient is zero.")
            return update

    guidance = {"rule": rule.name, "cap": None, **guidance}
    training = {"calibrate": guidance["cap"] is None}
    with _use_temporary_cache(), _register_plugin("rules", CheckedRule):
        _check_sampling(_train_experts(_ColorTask, IMAGE_SIDE, guidance=guidance, training=training))
