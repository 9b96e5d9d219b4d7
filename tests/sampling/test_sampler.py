import logging
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework.config import Solver
from ppap_framework.noise import MAX_LOG_SNR, NoiseRanges
from ppap_framework.sampling.solver import Stepper
from ppap_framework.testing import MixturePrior
from ppap_plugins.tasks.classifier import Classifier

levels = st.floats(-MAX_LOG_SNR, MAX_LOG_SNR, exclude_max=True)
solvers = st.sampled_from(["ddpm", "ddim", "dpm++", "sde-dpm++", "sa"])


@given(st.sets(levels, min_size=1, max_size=8), levels, st.booleans())
def test_each_level_has_one_expert_or_none(floors, level, on_an_edge):
    ranges, level = NoiseRanges(tuple(sorted(floors, reverse=True))), min(floors) if on_an_edge else level
    matching = [k for k in range(len(ranges)) if ranges.get_bounds(k)[0] <= level < ranges.get_bounds(k)[1]]
    assert matching == ([] if level < min(floors) else [ranges.find_expert_index(level)])
    assert (ranges.find_expert_index(level) is None) == (level < min(floors))


@pytest.mark.parametrize("count", [1, 2, 5, 8, 10])
def test_equal_ranges_split_the_timesteps_evenly(count):
    schedule = MixturePrior(8).schedule
    expert_indices = [
        NoiseRanges.from_setting(count, schedule).find_expert_index(level) for level in schedule.table
    ]
    assert expert_indices == [t * count // 1000 for t in range(1000)]


def test_both_kinds_generate_the_target_class(experts):
    expected = torch.arange(60) % 6
    images = ppap.sample(experts, expected.tolist()).images
    assert images.shape == (60, 3, 8, 8) and images.dtype == torch.float32
    assert (toys.find_nearest_component(images) == expected).float().mean() > 0.85


@given(seed=st.integers(0, 2**63 - 1), solver=solvers)
def test_strength_zero_is_unguided(experts, seed, solver):
    options = {"n": 2, "seed": seed, "sampling": {**toys.SETTINGS["sampling"], "solver": solver}}
    unguided = ppap.sample(None, prior=experts.prior, precision="fp32", **options)
    assert torch.equal(ppap.sample(experts, 1, strength=0, **options).images, unguided.images)


@given(batch=st.integers(1, 5), n=st.integers(1, 5), solver=solvers)
def test_an_image_depends_on_neither_batch_size_nor_n(experts, batch, n, solver):
    whole = ppap.sample(experts, 3, n=5, sampling={"solver": solver}).images
    part = ppap.sample(experts, 3, n=n, batch_size=batch, sampling={"solver": solver}).images
    torch.testing.assert_close(part, whole[:n], atol=2e-3, rtol=0)


def test_second_order_term_can_exclude_the_guidance_update():
    def run_solver(**settings):
        stepper = Stepper(
            Solver(solver="dpm++", steps=4, **settings), MixturePrior(8).schedule, "fixed_small"
        )
        x = x0 = torch.zeros(1, 1, 1, 1)
        for step, update in enumerate([0.0, 1.0]):
            x = stepper.step(step, x, x0 + update, None, None, x0)
        return float(x)

    first_order = run_solver(extrapolation=0)
    assert run_solver(extrapolate_guidance=False) == pytest.approx(first_order)
    assert run_solver() > 1.1 * first_order > 0


def test_steps_are_deterministic_from_the_given_log_snr():
    def sample_images(**sampling):
        return ppap.sample(
            None, prior=MixturePrior(8), n=2, sampling={"spacing": "trailing", **sampling}
        ).images

    assert torch.equal(
        sample_images(solver="sde-dpm++", deterministic_from_log_snr=-MAX_LOG_SNR),
        sample_images(solver="dpm++"),
    )
    assert torch.equal(
        sample_images(solver="sde-dpm++", deterministic_from_log_snr=MAX_LOG_SNR),
        sample_images(solver="sde-dpm++"),
    )
    assert not torch.equal(sample_images(solver="sde-dpm++"), sample_images(solver="dpm++"))


def test_guides_are_active_only_in_their_intervals(readout):
    early, late = ppap.Guide(readout, 1, interval=(0.3, 1)), ppap.Guide(readout, 4, interval=(0, 0.08))
    assert (toys.find_nearest_component(ppap.sample([early, late], n=20).images) == 1).float().mean() > 0.8
    with pytest.raises(ppap.InputError, match="No step falls"):
        ppap.sample(ppap.Guide(readout, 4, interval=(0.9, 1)))


def test_a_recipe_bounds_the_levels_that_are_guided(readout):
    def sample_images(**guidance):
        return ppap.sample(readout, 1, n=2, guidance=guidance).images

    assert torch.equal(
        sample_images(min_log_snr=-MAX_LOG_SNR, max_log_snr=MAX_LOG_SNR),
        sample_images(min_log_snr=None, max_log_snr=None),
    )
    assert not torch.equal(sample_images(min_log_snr=-1), sample_images(min_log_snr=None))
    with pytest.raises(ppap.InputError, match="No step falls"):
        sample_images(min_log_snr=2, max_log_snr=1)


def test_a_class_and_a_map_guide_together(readout):
    depth = toys.train("depth", backbone=toys.create_convnet(1))
    guides = [ppap.Guide(readout, 2, 0.5), ppap.Guide(depth, ppap.Photo(toys.get_component_images()[2]), 0.5)]
    both, unguided = (ppap.sample(guides, n=24, strength=strength) for strength in (1, 0))
    assert all(
        actual.mean() < 0.5 * reference.mean()
        for actual, reference in zip(both.losses, unguided.losses, strict=True)
    )
    assert not torch.equal(both.images, ppap.sample(guides[0], n=24).images)


def test_masked_pixels_of_a_target_have_no_effect():
    depth = toys.train("depth", backbone=toys.create_convnet(1))
    first, mask = torch.rand(8, 8), np.zeros((8, 8), np.uint8)
    second, mask[:, :4] = torch.cat([first[:, :4], torch.rand(8, 4)], 1), 255
    masked = [ppap.sample(depth, ppap.Map(each), n=2, mask=mask).images for each in (first, second)]
    assert torch.equal(*masked)
    assert not torch.equal(masked[0], ppap.sample(depth, ppap.Map(first), n=2).images)


@pytest.mark.parametrize(
    "corrupt_loss, message",
    [
        (lambda loss: loss * torch.nan, r"guide 1 \(classifier\) is not finite at step \d"),
        (lambda loss: loss + torch.inf, "not finite at step"),
        (lambda loss: (loss * 0).sqrt(), "not finite at step"),
        (lambda loss: loss.detach(), "detached"),
        (lambda loss: loss * 0 + 1, "zero at every step"),
    ],
)
def test_an_invalid_gradient_stops_the_run(experts, monkeypatch, tmp_path, corrupt_loss, message):
    original = Classifier.guidance_loss
    monkeypatch.setattr(Classifier, "guidance_loss", lambda *args: corrupt_loss(original(*args)))
    with pytest.raises(ppap.NumericalError, match=message):
        ppap.sample(experts, 1, n=2, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_guided_asks_for_a_guide_in_place_of_experts_and_a_target(readout):
    with (
        pytest.raises(ppap.InputError, match=r"ppap\.Guide"),
        ppap.guided(toys.create_pixel_pipeline(), readout, "a"),
    ):
        pass


def test_running_out_of_memory_names_the_setting(readout, monkeypatch):
    predict = MixturePrior.predict
    monkeypatch.setattr(
        MixturePrior,
        "predict",
        lambda self, x, *rest: torch.empty(2**60) if rest[0].log_snr != 0 else predict(self, x, *rest),
    )
    with pytest.raises(ppap.ResourceError, match="batch_size"):
        ppap.sample(readout, 1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n": 0}, "n:"),
        ({"n": 10**9}, "n:"),
        ({"seed": -1}, "seed:"),
        ({"strength": float("nan")}, "strength:"),
        ({"steps": 0}, "sampling.steps"),
        ({"target": [], "n": 3}, "targets is empty"),
        ({"best_of": 0}, "best_of:"),
        ({"target": []}, "n:"),
        ({"prompt": "a cat"}, "takes no prompts"),
        ({"mask": np.ones((4, 4))}, "is a map"),
        ({"sampling": "ddim"}, "sampling"),
        ({"guidance": {"rule": "norm"}}, "needs a scale"),
        ({"kind": "lora"}, "sampling takes only"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_invalid_arguments_name_their_cause(readout, options, message):
    with pytest.raises(ppap.PPAPError, match=message):
        ppap.sample(readout, **{"target": 1, **options})


@pytest.mark.parametrize("kind", ["readout", "lora", "denoised"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_callers_models_and_global_state_are_unchanged(cache, kind, mode):
    pipe, model = toys.create_pixel_pipeline(), toys.create_classifier().train()

    def list_tensors():
        return [t for m in (pipe.unet, model) for t in m.state_dict(keep_vars=True).values()]

    def get_state():
        flags = [(t.requires_grad, t.grad is None, t.dtype, t.stride()) for t in list_tensors()]
        modes = [torch.is_grad_enabled(), torch.get_num_threads(), model.training, logging.root.level]
        return [
            flags,
            modes,
            list(logging.root.handlers),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        ]

    with mode():
        before, weights, generator = get_state(), [t.clone() for t in list_tensors()], torch.get_rng_state()
        ppap.run(target=1, n=2, kind=kind, backbone=model, prior=pipe, **toys.MINIMAL_SETTINGS).grid()
        assert get_state() == before and torch.equal(torch.get_rng_state(), generator)
        torch.testing.assert_close(list_tensors(), weights, atol=0, rtol=0)


def test_other_results_are_not_overwritten_by_default(readout, tmp_path):
    for _ in range(2):  # repeating the same run is allowed
        ppap.sample(readout, 1, n=3, out=tmp_path)
    with pytest.raises(ppap.InputError, match="already holds"):
        ppap.sample(readout, 2, n=3, out=tmp_path)
    (tmp_path / "images" / "mine.png").write_text("keep")
    result = ppap.sample(readout, 2, n=2, out=tmp_path, overwrite=True)
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == [
        "00000.png",
        "00001.png",
        "metadata.jsonl",
        "mine.png",
    ]
    assert np.array_equal(Image.open(tmp_path / "images" / "00001.png"), result.pil()[1])


@pytest.mark.parametrize(
    "change", [lambda pipe: pipe.unet.conv_out.bias.data.add_(1), lambda pipe: pipe.enable_freeu(1, 1, 2, 2)]
)
def test_a_fine_tune_or_a_switch_on_the_prior_makes_another_run(tmp_path, change):
    pipe = toys.create_text_pipeline("sd1")
    ppap.sample(None, prior=pipe, n=1, steps=2, out=tmp_path)
    change(pipe)
    with pytest.raises(ppap.InputError, match="already holds"):
        ppap.sample(None, prior=pipe, n=1, steps=2, out=tmp_path)


def test_a_masks_classes_survive_run_json(tmp_path):
    from ppap_framework.outputs.target_encoding import decode_target

    Image.new("RGB", (8, 8), "red").save(tmp_path / "mask.png")
    experts = toys.train_minimal("segmentation", backbone=toys.create_convnet(3))
    first = ppap.sample(experts, ppap.Map(tmp_path / "mask.png", classes={(255, 0, 0): 1, "red": 1}), n=1)
    assert torch.equal(
        ppap.sample(experts, decode_target(first.record["guides"][0]["target"]), n=1).images, first.images
    )
