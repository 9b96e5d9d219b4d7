"""`ppap.guided` around a caller's own loop, and with several threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import diffusers
import pytest
import torch

import ppap_framework as ppap
import toys

STEPS = 4
NOISE = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
TEXT = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def run_loop(pipe, scheduler):
    latents = NOISE * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        output = pipe.unet(scheduler.scale_model_input(latents, timestep), timestep, TEXT).sample
        latents = scheduler.step(output, timestep, latents).prev_sample
    return latents


def create_scheduler(pipe, name="DDIMScheduler"):
    scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config)
    scheduler.set_timesteps(STEPS)
    return scheduler


def call_pipeline(pipe, **options):
    options = {"num_inference_steps": STEPS, "guidance_scale": 1.0, **options}
    return pipe(prompt_embeds=TEXT, latents=NOISE, output_type="latent", **options).images


@pytest.mark.parametrize("name", ["DDIMScheduler", "EulerDiscreteScheduler"])
def test_a_custom_loop_is_guided_as_the_pipeline_is(name):
    pipe, guide = toys.create_text_pipeline("sd1"), ppap.Guide(toys.train_sd1_experts(), 1)
    scheduler = create_scheduler(pipe, name)
    with ppap.guided(pipe, guide, scheduler=scheduler):
        actual = run_loop(pipe, scheduler)
    pipe.scheduler = create_scheduler(pipe, name)
    with ppap.guided(pipe, guide):
        torch.testing.assert_close(actual, call_pipeline(pipe))
    assert (actual - call_pipeline(pipe)).abs().max() > 1e-2


def test_a_loop_may_repeat_without_setting_timesteps():
    pipe = toys.create_text_pipeline("sd1")
    scheduler = create_scheduler(pipe)
    with ppap.guided(pipe, ppap.Guide(toys.train_sd1_experts(), 1), scheduler=scheduler):
        assert torch.equal(run_loop(pipe, scheduler), run_loop(pipe, scheduler))


@pytest.mark.parametrize("after_guided_call", [False, True])
def test_an_unguided_loop_is_an_error(after_guided_call):
    pipe = toys.create_text_pipeline("sd1")
    with (
        pytest.raises(ppap.InputError, match="scheduler="),
        ppap.guided(pipe, ppap.Guide(toys.train_sd1_experts(), 1)),
    ):
        if after_guided_call:
            call_pipeline(pipe)
        run_loop(pipe, create_scheduler(pipe))


def test_each_thread_gets_only_its_own_guide():
    pipe, experts, barrier = (
        toys.create_text_pipeline("sd1"),
        toys.train_sd1_experts(),
        Barrier(3, timeout=120),
    )

    def generate_latents(target, wait=lambda: None):
        def run_call():
            wait()
            latents = call_pipeline(pipe)
            wait()
            return latents

        if target is None:
            return run_call()
        with ppap.guided(pipe, ppap.Guide(experts, target)):
            return run_call()

    targets = [1, 2, None]
    expected = [generate_latents(target) for target in targets]
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(generate_latents, targets, [barrier.wait] * 3))
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(expected[0], expected[1]) and not torch.allclose(expected[0], expected[2])
    assert type(pipe.unet) is diffusers.UNet2DConditionModel and "step" not in vars(pipe.scheduler)


def test_teacher_feedback_decodes_with_the_pipelines_vae():
    pipe, results = toys.create_text_pipeline("sd1"), []
    for feedback in (1.0, None):
        with ppap.guided(pipe, ppap.Guide(toys.train_sd1_experts(), 1, guidance={"feedback": feedback})):
            results.append(call_pipeline(pipe))
    assert not torch.equal(*results)


def test_a_guided_call_does_not_reseed_the_global_generator():
    pipe, guide, seeds = toys.create_text_pipeline("sd1"), ppap.Guide(toys.train_sd1_experts(), 1), []
    torch.manual_seed(123)
    with pytest.MonkeyPatch.context() as patch:
        task_class = type(guide.experts.task)
        make_target = task_class.make_target
        patch.setattr(
            task_class, "make_target", lambda *args: seeds.append(torch.initial_seed()) or make_target(*args)
        )
        with ppap.guided(pipe, guide):
            call_pipeline(pipe)
    assert seeds == [123]
