"""`ppap.GuidedDenoiser` in a caller's own sampler."""

import pytest
import torch

import ppap_framework as ppap
from ppap_framework.config import Solver
from ppap_framework.guidance import targets
from ppap_framework.noise import create_generator, sample_noise
from ppap_framework.sampling.solver import compute_levels
from ppap_framework.testing import MixturePrior

SAMPLING = {"solver": "ddim", "steps": 12, "spacing": "trailing"}


def sample_with_euler(denoiser, image_count=6):
    """Euler steps in sigma / alpha are DDIM steps."""
    levels = compute_levels(Solver(**SAMPLING), denoiser.prior.schedule)
    x = sample_noise(denoiser.prior.shape, [create_generator("sample", 0, i) for i in range(image_count)])
    for level, next_level in zip(levels, [*levels[1:], ppap.Level(39)], strict=True):
        x0 = denoiser(x, level.log_snr)
        x = next_level.alpha * x0 + next_level.sigma * (x - level.alpha * x0) / level.sigma
    return (x / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_euler_loop_gives_the_images_of_sample(experts, grad_mode):
    classes = list(range(6))
    expected = ppap.sample(experts, classes, sampling=SAMPLING).images
    with grad_mode():
        actual = sample_with_euler(ppap.GuidedDenoiser(experts.prior, [ppap.Guide(experts, classes)]))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    assert not actual.requires_grad


def test_each_image_may_have_its_own_log_snr(readout):
    x, log_snr, classes = torch.randn(3, 3, 8, 8), torch.tensor([-3.0, 1.0, -3.0]), [0, 1, 2]
    actual = ppap.GuidedDenoiser(readout.prior, ppap.Guide(readout, classes))(x, log_snr)
    for row, target in enumerate(classes):
        expected = ppap.GuidedDenoiser(readout.prior, ppap.Guide(readout, target))(
            x[[row]], float(log_snr[row])
        )
        torch.testing.assert_close(actual[[row]], expected, atol=1e-4, rtol=0)


def test_a_rules_state_is_reset_for_each_trajectory(readout):
    class GrowingRule(ppap.Rule):
        name, step_count = "growing", 0

        def shift(self, push):
            self.step_count += 1
            return 0.01 * self.step_count * push.grad.sign()

    class Plugin:
        @ppap.hookimpl
        def ppap_rules(self):
            return [GrowingRule]

    ppap.register(plugin := Plugin())
    try:
        denoiser = ppap.GuidedDenoiser(readout.prior, ppap.Guide(readout, 1, guidance={"rule": "growing"}))
        assert torch.equal(sample_with_euler(denoiser), sample_with_euler(denoiser))
    finally:
        ppap.unregister(plugin)


@pytest.mark.parametrize(
    "x, log_snr, message",
    [
        (torch.zeros(3, 8, 8), 0.0, "x: expected"),
        (torch.zeros(2, 3, 8, 8), torch.zeros(3), "log_snr: expected"),
        (torch.zeros(3, 3, 8, 8), 0.0, "2 targets for 3 images"),
    ],
)
def test_invalid_inputs_are_named(readout, x, log_snr, message):
    with pytest.raises(ppap.InputError, match=message):
        ppap.GuidedDenoiser(MixturePrior(8), ppap.Guide(readout, [1, 2]))(x, log_snr)


def test_targets_beyond_the_cache_are_rebuilt_with_the_same_values(readout, monkeypatch):
    expected = ppap.sample(readout, list(range(6)), batch_size=2)
    monkeypatch.setattr(targets, "CACHE_BYTES", 2 * expected.run.resolved[0].targets[0].nbytes)
    actual = ppap.sample(readout, list(range(6)), batch_size=2)
    assert torch.equal(actual.images, expected.images)
    assert len(actual.run.resolved[0].targets._cache) == 2
