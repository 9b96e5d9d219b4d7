"""Custom losses, strength schedules, teacher feedback and several guides."""

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.guidance.budget import combine_updates
from ppap_framework.guidance.strength import multiply_strengths

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def compute_update(guides, log_snr=-2.0):
    prior = guides[0].experts.prior
    return ppap.GuidedDenoiser(prior, guides)(X, log_snr) - prior.predict(X, ppap.Level(log_snr), None).x0


def test_a_custom_loss_guides_as_the_same_loss_of_the_task(experts):
    actual = compute_update([ppap.Guide(experts, loss=lambda logits: -logits.log_softmax(1)[:, 2])])
    torch.testing.assert_close(actual, compute_update([ppap.Guide(experts, 2)]), atol=1e-4, rtol=0)


def test_the_units_of_a_custom_loss_do_not_matter():
    experts = toys.train(training={"calibrate": True}, guidance={"cap": 1e6, "scale": None})
    small, large = (
        compute_update([ppap.Guide(experts, loss=lambda logits, factor=factor: factor * (5 - logits[:, 2]))])
        for factor in (1e-3, 1e3)
    )
    torch.testing.assert_close(small, large, atol=1e-3, rtol=1e-3)
    assert 0 < small.abs().max() < 1e5


@pytest.mark.parametrize(
    "loss, message", [(torch.sum, r"shaped \(batch,\)"), (lambda x: x[:, 99], "loss fails")]
)
def test_an_invalid_loss_fails_before_sampling(readout, loss, message):
    with pytest.raises(ppap.InputError, match=message):
        ppap.GuidedDenoiser(readout.prior, ppap.Guide(readout, loss=loss))


def test_strength_is_per_image_or_a_function_of_progress(readout):
    unit_update = compute_update([ppap.Guide(readout, 2)])
    strengths = [0, 0.5, 1, 2]
    expected = torch.tensor(strengths).view(-1, 1, 1, 1) * unit_update
    torch.testing.assert_close(compute_update([ppap.Guide(readout, 2, strengths)]), expected)
    progress = 1 - readout.prior.schedule.timestep(-2.0) / 999
    scheduled = compute_update([ppap.Guide(readout, 2, lambda progress: 2 * (1 - progress))])
    torch.testing.assert_close(scheduled, 2 * (1 - progress) * unit_update)


@pytest.mark.parametrize("strength", [[], [1, -1], "1", lambda progress: 0.5 - progress])
def test_an_invalid_strength_is_rejected(readout, strength):
    with pytest.raises(ppap.InputError, match="strength:"):
        ppap.Guide(readout, 2, strength)


def test_strengths_multiply_elementwise():
    assert multiply_strengths(2, 3) == 6
    assert multiply_strengths([1, 2], lambda progress: progress)(0.5) == [0.5, 1]


def test_full_feedback_evaluates_the_loss_on_the_teachers_output(readout, monkeypatch):
    outputs, guidance_loss = [], type(readout.task).guidance_loss
    denoiser = ppap.GuidedDenoiser(readout.prior, ppap.Guide(readout, 2, guidance={"feedback": 1}))
    monkeypatch.setattr(
        type(readout.task), "guidance_loss", lambda *args: outputs.append(args[1]) or guidance_loss(*args)
    )
    denoiser(X, -2.0)
    x0 = readout.prior.predict(X, ppap.Level(-2.0), None).x0
    torch.testing.assert_close(outputs[-1], readout.teacher.label(x0 / 2 + 0.5), atol=1e-4, rtol=0)


def test_independent_updates_are_added_and_competing_ones_share_a_budget():
    first, second = torch.eye(2).view(2, 1, 2, 1, 1)
    losses = torch.tensor([[3.0], [1.0]])
    torch.testing.assert_close(combine_updates(torch.stack([first, second]), losses), first + second)
    torch.testing.assert_close(combine_updates(torch.stack([first, -first]), losses), 0.5 * first)
    torch.testing.assert_close(combine_updates(torch.stack([first, first]), losses), first)


def test_a_guide_of_negligible_strength_takes_no_budget(readout):
    actual = compute_update([ppap.Guide(readout, 2), ppap.Guide(readout, ppap.Not(2), 1e-6)])
    torch.testing.assert_close(actual, compute_update([ppap.Guide(readout, 2)]), atol=1e-4, rtol=0)
