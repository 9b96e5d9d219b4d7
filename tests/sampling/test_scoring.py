import math

import torch

from ppap_framework.guidance.guide import Guide, ResolvedGuide
from ppap_framework.sampling.scoring import GeneratedImage, evaluate_images, evaluate_outputs
from toys import get_component_images


def test_a_nan_prediction_is_unsatisfied(readout):
    guide = ResolvedGuide.from_guide(Guide(readout, 0), 0, (8, 8), readout.prior.schedule)
    outputs = torch.tensor([[9.0, 0, 0, 0, 0, 0], [torch.nan] * 6])
    finite, not_finite = evaluate_outputs(readout.task, outputs, guide.get_targets(range(2)))
    assert (finite.is_finite, finite.satisfied, finite.agreement) == (True, True, 1.0)
    assert (not_finite.is_finite, not_finite.satisfied, not_finite.agreement) == (False, False, 0.0)


def test_a_blanked_image_is_unsatisfied_whatever_the_teacher_predicts(readout):
    guide = ResolvedGuide.from_guide(Guide(readout, 0), 0, (8, 8), readout.prior.schedule)
    batch = [GeneratedImage(0, 0, get_component_images()[0], is_blanked=flag) for flag in (False, True)]
    kept, blanked = (image.evaluations[0] for image in evaluate_images([guide], batch))
    assert kept.satisfied
    assert blanked.satisfied is False and blanked.agreement == 0 and math.isnan(blanked.loss)
