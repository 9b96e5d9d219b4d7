import warnings

import pytest
import torch
from pydantic import BaseModel

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.config import Guidance, merge_settings
from ppap_framework.contracts.rule import rms
from ppap_framework.experts.manifest import Score
from ppap_framework.testing import MixturePrior
from ppap_framework.training import calibration, drift
from ppap_framework.training.trials import TrialResult
from ppap_plugins.rules import Capped
from ppap_plugins.rules.spectrum import apply_wiener_filter
from ppap_plugins.tasks.classifier import Classifier
from ppap_plugins.tasks.segmentation import regions

CALIBRATED = {"guidance": {"cap": None, "scale": None}, "training": {"ranges": None, "calibrate": True}}


def measure_accuracy(experts, **options):
    targets = torch.arange(120) % 6
    images = ppap.sample(experts, targets.tolist(), **options).images
    return float((toys.find_nearest_component(images) == targets).float().mean())


def test_calibration_is_saved_and_overridden_by_explicit_settings(tmp_path):
    settings = {"precision": "fp32", "training": {"steps": 100}, "data": {"budget": 672}}
    trained = ppap.train(backbone=toys.create_classifier(), prior=MixturePrior(8), out=tmp_path, **settings)
    experts = ppap.load(tmp_path, backbone=toys.create_classifier(), prior=trained.prior, precision="fp32")
    assert experts.manifest.calibration == trained.manifest.calibration and "calibrated on" in repr(experts)
    assert experts.manifest.calibration.helps and measure_accuracy(experts) > 0.9
    assert measure_accuracy(experts, guidance={"cap": 1e-4}) < 0.4
    assert experts.manifest.calibration.is_realistic and len(experts.manifest.calibration.trials) > 1


@pytest.mark.parametrize("guidance", [{"cap": 0.05}, {"scale": 0.5, "max_log_snr": 9.0}, {"smoothing": 2.0}])
def test_explicit_guidance_setting_has_the_same_effect_in_train_and_sample(guidance, tmp_path, monkeypatch):
    # Both caches start empty: a key is that of the first probe outputs that its cache saw.
    monkeypatch.setenv("PPAP_CACHE", str(tmp_path / "default"))
    default = toys.train_minimal(**CALIBRATED)
    expected = ppap.sample(default, 1, n=2, guidance=guidance).images
    assert not torch.equal(expected, ppap.sample(default, 1, n=2).images)
    monkeypatch.setenv("PPAP_CACHE", str(tmp_path / "explicit"))
    experts = toys.train_minimal(**merge_settings(CALIBRATED, {"guidance": guidance}))
    assert experts.manifest.id == default.manifest.id
    assert experts.manifest.calibration == default.manifest.calibration
    assert torch.equal(ppap.sample(experts, 1, n=2).images, expected)


def test_images_are_invariant_to_the_scale_of_the_guidance_loss():
    class ScaledLoss(Classifier):
        def guidance_loss(self, output, target):
            return super().guidance_loss(output, target) / 4096

    unscaled, scaled = (toys.train(task, **CALIBRATED) for task in (Classifier, ScaledLoss))
    torch.testing.assert_close(
        *(ppap.sample(experts, 2, n=4).images for experts in (unscaled, scaled)), atol=1e-3, rtol=0
    )


def test_failed_calibration_causes_a_warning(cache):
    class InvertedLabels(Classifier):
        def transfer_loss(self, expert, teacher):
            return super().transfer_loss(expert, -teacher)

    settings = merge_settings(CALIBRATED, {"data": {"images": 640}})
    with pytest.warns(ppap.PPAPWarning, match="did NOT beat unguided"):
        toys.train(InvertedLabels, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not toys.train(InvertedLabels, **settings).manifest.calibration.helps
    assert not any("did NOT beat" in str(warning.message) for warning in caught)


def test_guidance_starts_early_even_if_most_gain_is_at_low_noise():
    def compute_min_log_snr(gains):
        scores = [Score(loss=1.0, chance_loss=1.0 + gain, learned=gain > 0) for gain in gains]
        return calibration.compute_initial_interval(scores, (2.0, 0.0, -2.0, -4.0, -6.0))[0]

    assert compute_min_log_snr([4.0, 2.0, 1.0, 0.5, 0.0]) == -3
    assert compute_min_log_snr([4.0, 4.0, 4.0, 4.0, 4.0]) == -5


def test_default_settings_reach_well_separated_modes():
    """`max_polyak_ratio` and `min_log_snr` bind here: a larger cap alone misses a third of the targets."""
    prior, teacher = MixturePrior(16), toys.create_classifier(16)
    experts = ppap.train(
        backbone=teacher, prior=prior, preset="quick", training={"steps": 100}, data={"budget": 672}
    )
    assert measure_accuracy(experts) > 0.8


def create_result(loss, drift, noise=0.0):
    return TrialResult(loss + noise * torch.tensor([1.0, -1.0]).repeat(8), drift, 0.01)


@pytest.mark.parametrize(
    "results, expected",
    [
        ([create_result(0.6, 0.0), create_result(0.4, 0.055), create_result(0.2, 0.07)], 1),
        ([create_result(0.6, 0.0), create_result(0.55, 0.0, noise=0.3)], 0),  # within a standard error
        ([create_result(0.002, 0.0), create_result(0.001, 0.0)], 0),  # significant, but negligible
        ([create_result(0.2, 0.3), create_result(0.5, 0.1), create_result(1.0, 0.0)], 1),
    ],
)
def test_selected_trial_has_the_lowest_loss_within_the_drift_limit(results, expected):
    assert calibration.select_trial(results, torch.ones(16), max_drift=0.05) == expected


@pytest.mark.parametrize("shift, expected_shift, expected", [(0, 0, 0), (0.5, 0, 0.25), (0.5, 0.5, 0)])
def test_drift_is_the_unexplained_squared_shift_in_variances(shift, expected_shift, expected):
    guided, unguided = 3 * torch.randn(2, 64, 200)
    value, error = drift.compute_drift(guided + 3 * shift, unguided, torch.tensor(3.0 * expected_shift))
    assert value == pytest.approx(expected, abs=0.03) and 0 < error < 0.03


FIRST_MEAN = MixturePrior(8).denoiser.means[0].detach()


class Collapsing(ppap.Rule):
    """Follows the gradient, and also pulls every image toward the first component by `collapse`."""

    name = "collapsing"
    search_space = (ppap.SearchAxis({"collapse": 0.8}, -0.8, (0, 1)),)

    class Settings(BaseModel):
        collapse: float | None = None

    @property
    def calibrates(self):
        return True

    def shift(self, push):
        return push.level.sigma * 0.25 * push.grad / rms(push.grad) + self.settings.collapse * (
            FIRST_MEAN - push.x0
        )


@pytest.fixture
def collapsing_settings():
    with testing._register_plugin("rules", Collapsing):
        yield {"guidance": {"rule": "collapsing"}, "training": {"calibrate": True}, "search": {"images": 48}}


@pytest.mark.parametrize("arguments", [{}, {"kind": "lora", "data": {"taps": []}}], ids=["readout", "lora"])
def test_search_moves_a_rules_own_axis_until_the_images_are_realistic(
    collapsing_settings, arguments, tmp_path
):
    toys.train(out=tmp_path, **collapsing_settings, **arguments)
    experts = ppap.load(tmp_path, backbone=toys.create_classifier(), prior=MixturePrior(8), precision="fp32")
    result = experts.manifest.calibration
    assert result.trials[0].realism["drift"] > 0.1 and result.is_realistic
    assert result.rule_settings["collapse"] < 0.2 and result.helps


def test_no_realistic_trial_causes_a_warning(collapsing_settings):
    with pytest.warns(ppap.PPAPWarning, match="no setting within search.max_drift"):
        experts = toys.train(**merge_settings(collapsing_settings, {"search": {"trials": 1}}))
    assert "may look unrealistic" in repr(experts)


def test_another_search_reuses_the_trained_experts(cache, read_log):
    first = toys.train_minimal(**CALIBRATED)
    read_log()
    second = toys.train_minimal(search={"images": 6}, **CALIBRATED)
    assert "To do once: calibrate guidance." in read_log()
    assert second.manifest.calibration.images == 6 and second.manifest.id != first.manifest.id


def test_searched_solver_setting_applies_unless_the_recipe_has_its_own():
    experts = toys.train_minimal(sampling={"spacing": "auto", "steps": 8}, **CALIBRATED)
    searched = experts.manifest.calibration.deterministic_from_log_snr

    def sample_images(**sampling):
        return ppap.sample(experts, 1, n=2, sampling=sampling).images

    assert torch.equal(sample_images(), sample_images(deterministic_from_log_snr=searched))
    assert not torch.equal(sample_images(), sample_images(deterministic_from_log_snr=-20))


def test_calibrated_feedback_needs_the_teacher(tmp_path):
    experts = toys.train_minimal(search={"trials": 8, "feedback": True}, **CALIBRATED)
    assert any(trial.settings["feedback"] for trial in experts.manifest.calibration.trials)
    experts.update_manifest(calibration=experts.manifest.calibration.model_copy(update={"feedback": 1.0}))
    without_feedback = ppap.sample(experts, 1, n=2, guidance={"feedback": 0}).images
    assert not torch.equal(ppap.sample(experts, 1, n=2).images, without_feedback)
    loaded = ppap.load(experts.save(tmp_path), prior=experts.prior, device="cpu", precision="fp32")
    with pytest.warns(ppap.PPAPWarning, match="calibrated with teacher feedback"):
        assert torch.equal(ppap.sample(loaded, 1, n=2).images, without_feedback)


def test_time_estimate_includes_calibration(cache, read_log):
    toys.train_minimal(**CALIBRATED)
    assert "calibrate guidance" in read_log()
    toys.train_minimal(training={"calibrate": False})
    assert "calibrate guidance" not in read_log()


def test_polyak_ratio_of_1_reduces_a_linear_loss_to_zero():
    grad, level = torch.randn(2, 3, 4, 4), ppap.Level(-1.0)
    losses = torch.tensor([0.5, 0.0]).view(2, 1, 1, 1)
    shift = Capped(Guidance(cap=9, max_polyak_ratio=1)).shift(ppap.Push(grad, level, grad, grad, losses))
    torch.testing.assert_close((level.alpha * shift * grad).sum((1, 2, 3)), losses.flatten())


def test_spacing_focus_moves_to_higher_noise_for_larger_images():
    """The same images at four times the side have 16 times the variance."""
    small, large = (ppap.sample(None, prior=MixturePrior(side), n=1).recipe.sampling for side in (8, 32))
    assert small.focus - large.focus == pytest.approx(2.77, abs=0.6)


def test_smoothing_attenuates_frequencies_that_are_absent_from_x0():
    low_frequency = torch.linspace(-1, 1, 16).expand(1, 3, 16, 16)
    high_frequency = torch.tensor([1.0, -1.0]).repeat(8).expand(1, 3, 16, 16)
    kept, damped = (
        apply_wiener_filter(each, low_frequency, ppap.Level(0.0), 1.0).norm() / each.norm()
        for each in (low_frequency, high_frequency)
    )
    assert kept > 0.8 and damped < 0.1


def test_small_object_and_background_have_equal_loss_weight():
    target = torch.zeros(1, 3, 10, 10)
    target[:, 2, :3, :3] = 1
    target[:, 0] = 1 - target[:, 2]
    all_background, all_foreground = (
        torch.tensor(each).view(1, 3, 1, 1).expand(1, 3, 10, 10) for each in ([9.0, -9, 0], [0.0, -9, 9])
    )
    false_negative_loss, false_positive_loss, correct_loss = (
        regions.compute_guidance_loss(regions.factorize_logits(each), target)
        for each in (all_background, all_foreground, 9 * target)
    )
    assert (
        float(false_negative_loss) == pytest.approx(float(false_positive_loss), rel=0.01)
        and correct_loss < 0.01
    )
