"""Loading the judge, and identifying the models that a report depends on."""

from typing import Any

from torch import Tensor, nn

from ..contracts.backbone import Backbone
from ..contracts.relative import RelativeTask
from ..contracts.teacher import Teacher
from ..errors import InputError
from ..experts.expert_collection import Experts
from ..files import cache, fingerprint
from ..models import loading

OUTPUT_RTOL = 1e-3


def load_judge(experts: Experts, source: Any) -> Teacher:
    """Load the model that scores the images. Without class names of its own, it takes the teacher's.

    Args:
        experts: The experts under evaluation.
        source: A backbone or its reference, or None for the teacher.

    Returns:
        The backbone, paired with a new instance of the experts' task.
    """
    teacher = experts.teacher
    if source is None:
        teacher.load_backbone()
        return teacher
    backbone = loading.load_backbone(source, None, teacher.hardware, imports=True)

    def create_judge(**option_updates: Any) -> Teacher:
        task = loading.load_task(experts.task, {})
        if option_updates:
            task.options = task.options.model_copy(update=option_updates)
        return Teacher(task, backbone, teacher.image_size, teacher.map_size, teacher.hardware)

    # If the teacher pools its outputs into groups, the judge may predict those groups directly.
    classes = getattr(teacher.task, "classes", None)
    if classes and any(getattr(teacher.task.options, name, None) for name in ("groups", "vocabulary")):
        ungrouped = {"groups": None, "vocabulary": None, "labels": None}
        if create_judge(**ungrouped).shape == teacher.shape:
            backbone.labels = backbone.labels or list(classes.names)
            return create_judge(**ungrouped)
    is_relative = isinstance(teacher.task, RelativeTask)
    if not is_relative and not backbone.labels:
        backbone.labels = (
            teacher.backbone.labels if teacher.is_available else list(experts.manifest.classes) or None
        )
    try:
        judge = create_judge()
    except InputError as error:
        raise InputError(f"judge: it must have the teacher's outputs, in the same order. {error}") from error
    if judge.shape != teacher.shape and not is_relative:
        raise InputError(f"judge: its output shape is {judge.shape}, but the teacher's is {teacher.shape}.")
    return judge


def identify_model(model: nn.Module, probe_output: Tensor) -> str:
    """Return a digest of a model's weights and code, and of its output on fixed images up to rounding."""
    parts: list[Any] = [fingerprint.hash_weights(model), fingerprint.hash_code(*model.modules())]
    if isinstance(model, Backbone):
        parts += [model.identity(), model.labels, model.size]
    return cache.resolve_cache_key(cache.compute_digest(parts), [probe_output], OUTPUT_RTOL)
