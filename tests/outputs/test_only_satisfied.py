"""`only_satisfied`: each image is the first attempt at its index that satisfies every guide."""

import json
from itertools import count

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.guidance.guided_denoiser import GuidedDenoiser
from ppap_framework.hardware import isolate_torch_state
from ppap_framework.outputs.request import Request
from ppap_framework.sampling.sampler import Sampler
from ppap_framework.sampling.scoring import evaluate_images


def sample_satisfied(guides, n, out=None, batch_size=64, max_attempts=None):
    experts = guides[0].experts
    recipe = experts.recipe.with_settings({"sampling": {"batch_size": batch_size, "steps": 4}})
    hardware = experts.teacher.hardware
    with isolate_torch_state():
        request = Request(guides, experts.prior, recipe, hardware, n, 0, None, 1, None, True, max_attempts)
        return request.execute_run(out, overwrite=False)


@pytest.fixture
def attempts(monkeypatch):
    """The index and attempt number of each image that has been sampled."""
    all_keys, generate_images = [], Sampler.generate_images

    def record_keys(self, keys, *arguments):
        all_keys.extend(keys)
        return generate_images(self, keys, *arguments)

    monkeypatch.setattr(Sampler, "generate_images", record_keys)
    return all_keys


@isolate_torch_state()
def find_first_satisfied(run, index):
    for attempt in count():
        denoiser = GuidedDenoiser.from_resolved(run.sampler.prior, run.resolved, [index])
        (image,) = evaluate_images(
            run.resolved, run.sampler.generate_images([(index, attempt)], denoiser, int)
        )
        if all(evaluation.satisfied for evaluation in image.evaluations):
            return image


def test_each_image_is_its_first_satisfied_attempt_at_any_batch_size(readout):
    guides = [ppap.Guide(readout, [1, 2], 0.02), ppap.Guide(readout, ppap.Not(3), 0.02)]
    result = sample_satisfied(guides, 4, batch_size=3)
    expected = [find_first_satisfied(result.run, index) for index in range(4)]
    assert [row["attempt"] for row in result.metadata] == [image.attempt for image in expected]
    torch.testing.assert_close(
        result.images, torch.stack([image.rgb for image in expected]), atol=0.01, rtol=0
    )
    assert readout.teacher.predict_resized(result.images).argmax(1).tolist() == [1, 2, 1, 2]
    assert result.summary.rejected_attempts == sum(image.attempt for image in expected) > 0


def test_limit_keeps_the_satisfied_images_and_a_larger_limit_resumes(readout, tmp_path, attempts):
    guides = [ppap.Guide(readout, [1, 2], 0)]
    for _ in range(2):
        with pytest.warns(ppap.PPAPWarning, match=r"found \d of 8 images.*max_attempts=3"):
            partial = sample_satisfied(guides, 8, tmp_path, max_attempts=3)
    summary = json.loads((tmp_path / "run.json").read_text())["summary"]
    assert 0 < summary["images"] == len(partial) == len(partial.images) < 8
    assert summary["rejected_attempts"] == len(attempts) - len(partial)
    assert sorted(int(path.stem) for path in tmp_path.glob("images/*.png")) == partial.indices
    assert [row["target"] for row in partial.metadata] == [1 + index % 2 for index in partial.indices]
    assert partial.losses[0].tolist() == pytest.approx([row["loss"] for row in partial.metadata], abs=1e-3)
    complete = sample_satisfied(guides, 8, tmp_path)
    assert len(complete) == 8 and len(set(attempts)) == len(attempts)
    torch.testing.assert_close(complete.images, sample_satisfied(guides, 8).images, atol=0.01, rtol=0)


def test_contradictory_guides_give_an_empty_result(readout, tmp_path):
    guides = [ppap.Guide(readout, 1), ppap.Guide(readout, 2)]
    for out, max_attempts in ((None, 1), (tmp_path, 1), (tmp_path, 2)):
        with pytest.warns(ppap.PPAPWarning, match=f"found 0 of 2 images, and discarded {2 * max_attempts}"):
            result = sample_satisfied(guides, 2, out, max_attempts=max_attempts)
        assert result.images.shape == (0, 3, 8, 8) and result.metadata == result.metrics() == []


def test_guide_without_a_threshold_is_rejected_before_sampling(readout, attempts):
    depth = toys.train_minimal("depth", backbone=toys.create_convnet(1), kind="naive")
    attempts.clear()
    with pytest.raises(ppap.InputError, match=r"guide 2 \(depth\).*does not define `satisfied`"):
        sample_satisfied([ppap.Guide(readout, 1), ppap.Guide(depth)], 2)
    with pytest.raises(ppap.InputError, match="custom loss"):
        sample_satisfied([ppap.Guide(readout, loss=lambda logits: logits[:, 0])], 2)
    assert attempts == []
