"""Editing: the starting level, the masked region, and validation."""

import diffusers
import pytest
import torch

import families
import ppap_framework as ppap
import toys
from ppap_framework.config import Sampling
from ppap_framework.hardware import Hardware, isolate_torch_state
from ppap_framework.sampling.editing import Edit, EncodedEdit
from ppap_framework.sampling.sampler import Sampler
from ppap_framework.testing import MixturePrior

CPU = Hardware(torch.device("cpu"), "fp32")
PHOTOS = toys.get_component_images(16)
LEFT_HALF = (torch.arange(16) < 8).expand(16, 16)


def create_sampler(prior, edit, image_count=2, **settings):
    prompts = [prior.classes[0] if prior.classes else ""] * image_count
    return Sampler(prior, Sampling(**{"steps": 6, **settings}), CPU, 0, prompts, edit)


@isolate_torch_state()
def generate_images(sampler, callback=None):
    keys = [(index, 0) for index in range(len(sampler.prompts))]
    return torch.stack([image.rgb for image in sampler.generate_images(keys, callback, lambda: None)])


class StepRecorder:
    def __init__(self):
        self.outputs = []

    def get_requirements(self, step, level):
        return ppap.priors.activations.ForwardRequirements()

    def compute_update(self, output):
        self.outputs.append(output)

    def finish_batch(self):
        pass


def compute_noise(output, samples):
    return (output.x - output.level.alpha * samples) / output.level.sigma


@pytest.mark.parametrize("spacing", ["focused", "quadratic", "trailing", "leading", "linspace"])
def test_all_steps_lie_below_the_same_timestep_under_every_spacing(spacing):
    prior = MixturePrior()
    levels = create_sampler(prior, Edit(PHOTOS, 0.3), spacing=spacing).runner.levels
    assert len(levels) == 6
    assert prior.schedule.timestep(levels[0].log_snr) == pytest.approx(299)


def test_originals_are_assigned_round_robin_and_survive_a_weak_edit():
    images = generate_images(create_sampler(MixturePrior(), Edit(PHOTOS[:3], 0.2), 7))
    assert toys.find_nearest_component(images).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert not torch.equal(images[0], images[3])


def test_a_strength_of_one_without_a_mask_ignores_the_original():
    expected = generate_images(create_sampler(MixturePrior(), None))
    assert torch.equal(generate_images(create_sampler(MixturePrior(), Edit(PHOTOS, 1.0))), expected)


def test_the_repainted_region_continues_the_kept_pixels():
    edit = Edit(PHOTOS, masks=(torch.arange(16) < 2).expand(16, 16))
    images = generate_images(create_sampler(MixturePrior(), edit, 6, steps=30))
    assert torch.equal(images[..., 2:], PHOTOS[..., 2:])
    assert (images != PHOTOS)[..., :2].all()
    distances = torch.cdist(images[..., :2].flatten(1), PHOTOS[..., :2].flatten(1))
    assert distances.argmin(1).tolist() == list(range(6))


def test_unguided_images_are_cached_by_the_content_of_the_edit(tmp_path):
    path = tmp_path / "photo.png"
    for index in range(2):
        ppap.files.images.to_pil(PHOTOS[index]).save(path)
        with isolate_torch_state():
            images = create_sampler(MixturePrior(), Edit(path, 0.2)).generate_unguided(2)
        assert toys.find_nearest_component(images).tolist() == [index, index]


@pytest.mark.parametrize(
    "name", ["inpainting", "flux", "qwen", "sana_sprint", "dit", "z_image", "deep_floyd"]
)
def test_a_pipeline_starts_from_the_noised_original_and_holds_the_unmasked_region(name):
    pipe, arguments = families.build_pipeline(name)
    prior, recorder = ppap.Pipeline(pipe, **arguments), StepRecorder()
    with isolate_torch_state():
        edit = Edit(PHOTOS, 0.7, LEFT_HALF)
        sampler = create_sampler(prior, edit, steps=5)
        originals = edit.read_images([0, 1], prior.get_image_size())
        samples = prior.encode(originals)
    images = generate_images(sampler, recorder)
    levels = [output.level for output in recorder.outputs]
    assert levels == sampler.runner.levels
    assert 0 < prior.schedule.timestep(levels[0].log_snr) < 700
    noise = compute_noise(recorder.outputs[0], samples)
    generators = [ppap.noise.create_generator("sample", 0, index) for index in range(2)]
    assert torch.allclose(noise, ppap.noise.sample_noise(noise.shape[1:], generators), atol=1e-2)
    assert torch.allclose(compute_noise(recorder.outputs[1], samples)[..., -2:], noise[..., -2:], atol=1e-2)
    kept = ~edit.read_masks([0], prior.get_image_size())[0, 0]
    assert torch.equal(images[..., kept], originals[..., kept])


@pytest.mark.parametrize("scheduler", ["DDIMScheduler", "EulerDiscreteScheduler", "HeunDiscreteScheduler"])
def test_a_text_to_image_pipeline_matches_the_image_to_image_pipeline(scheduler):
    pipe = toys.create_text_pipeline("sd1")
    pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config)
    prior, calls = ppap.Pipeline(pipe), []
    with isolate_torch_state():
        sampler = create_sampler(prior, Edit(PHOTOS, 0.5), 1, steps=4)
        step_count, latents = len(sampler.runner.levels), prior.encode(PHOTOS[:1])
    with pipe.unet.register_forward_hook(lambda *_: calls.append(1)):
        actual = generate_images(sampler)
    img2img = toys.prepare_pipeline(diffusers.StableDiffusionImg2ImgPipeline(**pipe.components))
    generator = ppap.noise.create_generator("sample", 0, 0)
    expected = img2img("", latents, 0.5, 4, generator=generator, output_type="pt").images
    assert torch.allclose(actual, expected, atol=1e-3)
    assert len(calls) == step_count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.png",), "no file"),
        (([],), "empty list"),
        ((3,), "image: expected a path"),
        ((PHOTOS, 0), r"in \(0, 1\]"),
        ((PHOTOS, float("nan")), r"in \(0, 1\]"),
        ((PHOTOS, 0.5, torch.zeros(5)), "as an image"),
    ],
)
def test_invalid_inputs_fail_at_construction(arguments, message):
    with pytest.raises(ppap.InputError, match=message):
        Edit(*arguments)


def test_a_prior_that_cannot_encode_is_rejected_before_sampling():
    class InvertedPrior(MixturePrior):
        def decode(self, samples):
            return 1 - super().decode(samples)

    four_channel_prior = MixturePrior()
    four_channel_prior.shape = (4, 16, 16)
    for prior in (InvertedPrior(), four_channel_prior):
        with pytest.raises(ppap.InputError, match="cannot encode"):
            create_sampler(prior, Edit(PHOTOS))


def test_a_pipeline_with_no_step_below_the_strength_is_rejected():
    prior = ppap.Pipeline(toys.create_text_pipeline("sd3"))
    with isolate_torch_state(), pytest.raises(ppap.InputError, match="Raise denoising_strength or steps"):
        generate_images(create_sampler(prior, Edit(PHOTOS, 0.5), steps=1))


def test_a_guided_edit_scales_the_update_and_keeps_coarse_colors():
    original, fine_pattern = torch.ones(1, 3, 8, 8), torch.tensor([1.0, -1.0]).repeat(1, 3, 8, 4)
    edit = EncodedEdit(original, None, torch.zeros_like(original))
    torch.testing.assert_close(edit.adapt_update(fine_pattern, original, 0.8), fine_pattern / 0.8)
    zeros = torch.zeros_like(original)
    for denoising_strength, expected in ((0.5, 0.3), (0.8, 0.12), (1.0, 0.0)):
        torch.testing.assert_close(edit.adapt_update(zeros, zeros, denoising_strength), expected * original)
