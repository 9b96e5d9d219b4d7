import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.sampling import pruning
from ppap_framework.sampling.runner import Runner
from ppap_framework.testing import MixturePrior
from ppap_plugins.tasks.classifier import Classifier


def test_only_unsatisfied_images_are_resampled_in_full_batches(readout, monkeypatch):
    monkeypatch.setattr(
        Classifier, "satisfied", lambda _, output, target: output.argmax(1) == target.argmax(1)
    )
    options, sizes = {"n": 48, "strength": 0.1, "batch_size": 8}, []
    generate_images = Runner.generate_images
    once = ppap.sample(readout, list(range(6)), **options)
    monkeypatch.setattr(
        Runner,
        "generate_images",
        lambda self, batch: sizes.append(len(batch.generators)) or generate_images(self, batch),
    )
    best = ppap.sample(readout, list(range(6)), best_of=4, **options)
    was_satisfied = torch.tensor([row["satisfied"] for row in once.metadata])
    assert torch.equal(best.images[was_satisfied], once.images[was_satisfied])
    assert 2 * best.summary.unsatisfied < once.summary.unsatisfied
    assert sum(sizes) <= 48 + 3 * once.summary.unsatisfied and sum(size < 8 for size in sizes) <= 3


class PromptedPrior(MixturePrior):
    """Counts the rows that it denoises, which must be those of its condition."""

    conditional, rows = True, 0

    def condition(self, prompts, cfg, size):
        return torch.tensor([0.02 * len(prompt) for prompt in prompts]).view(-1, 1, 1, 1)

    def predict(self, x, level, condition):
        self.rows += len(x)
        return ppap.Prediction(super().predict(x, level, None).x0 + condition)


@pytest.fixture
def never_satisfied(monkeypatch):
    monkeypatch.setattr(Classifier, "satisfied", lambda *_: None)
    monkeypatch.setattr(pruning, "MAX_PRUNING_LOSS_RATIO", 100)


def test_pruned_attempts_cost_less_and_no_image_depends_on_its_batch(readout, never_satisfied, tmp_path):
    prior = PromptedPrior(8)
    options = {"target": [1, 2], "prompt": ["a", "bb", "ccc"], "n": 4, "strength": 0.1, "prior": prior}
    once = ppap.sample(readout, **options)
    prior.rows = 0
    together = ppap.sample(readout, best_of=4, **options)
    assert prior.rows < 4 * 4 * readout.recipe.sampling.steps
    alone = ppap.sample(readout, best_of=4, batch_size=1, out=tmp_path, **options)
    torch.testing.assert_close(alone.images, together.images, atol=0.01, rtol=0)
    gains = [a["loss"] - b["loss"] for a, b in zip(once.metadata, together.metadata, strict=True)]
    assert min(gains) >= 0 < max(gains)


def test_a_pipeline_prunes_attempts_too(never_satisfied):
    experts = toys.train_minimal(prior=toys.create_pixel_pipeline(), sampling={"steps": 5, "spacing": "auto"})
    calls = []
    together = ppap.sample(experts, [1, 2], strength=0.1, best_of=4)
    experts.prior.denoiser.register_forward_pre_hook(lambda *_: calls.append(1))
    alone = ppap.sample(experts, [1, 2], strength=0.1, best_of=4, batch_size=1)
    torch.testing.assert_close(alone.images, together.images, atol=0.01, rtol=0)
    assert len(calls) < 2 * 4 * 5
