from functools import cache

import diffusers
import pytest
import torch

import families
import ppap_framework as ppap
import toys
from ppap_framework.testing import MixturePrior
from reparameterized_priors import reparameterize_prior

FAMILIES = ["sd1", "sd2", "sdxl", "sd3"]


@cache
def train_experts(family, kind):
    return toys.train_minimal(
        backbone=toys.create_convnet(4, pooled=True),
        prior=toys.create_text_pipeline(family),
        kind=kind,
        guidance={"scale": None},
    )


def call_pipeline(pipe, **options):
    options = {"num_inference_steps": 4, "output_type": "pt", "num_images_per_prompt": 2, **options}
    return pipe("a cat", generator=torch.Generator().manual_seed(0), **options).images


def capture_state(pipe):
    modules = [
        m for part in pipe.components.values() if isinstance(part, torch.nn.Module) for m in part.modules()
    ]
    return (
        [(type(m), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules],
        [
            (p.requires_grad, p.grad, p.dtype, p._version)
            for m in modules
            for p in m.parameters(recurse=False)
        ],
        ("step" in vars(pipe.scheduler), dict(pipe.scheduler.config), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_guided_and_then_restored(family, kind):
    pipe, experts = toys.create_text_pipeline(family), train_experts(family, kind)
    unguided, before = call_pipeline(pipe), capture_state(pipe)
    decodes = []
    with ppap.guided(pipe, ppap.Guide(experts, 1, strength=0)):
        assert torch.equal(call_pipeline(pipe), unguided)
    with ppap.guided(pipe, ppap.Guide(experts, 1, strength=1e-6)):
        torch.testing.assert_close(call_pipeline(pipe), unguided, atol=1e-3, rtol=0)
    with ppap.guided(pipe, ppap.Guide(experts, [1, 2])):
        with pipe.vae.decoder.register_forward_hook(lambda *_: decodes.append(1)):
            guided = call_pipeline(pipe)
        with torch.inference_mode():
            torch.testing.assert_close(call_pipeline(pipe), guided)
        assert call_pipeline(pipe, height=16, width=24, guidance_scale=1.0).shape == (2, 3, 16, 24)
    assert (guided - unguided).abs().max() > 1e-2 and len(decodes) == 1
    assert capture_state(pipe) == before and torch.equal(call_pipeline(pipe), unguided)


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(kind, dtype):
    pipe = toys.create_text_pipeline("sd1").to(dtype=dtype)
    unguided = call_pipeline(pipe)
    with ppap.guided(pipe, ppap.Guide(train_experts("sd1", kind), 1)):
        guided = call_pipeline(pipe)
    assert guided.isfinite().all() and (guided - unguided).abs().max() > 1e-2


@pytest.mark.parametrize("family", ["sd1", "sdxl", "sd3"])
def test_img2img(family):
    source = toys.create_text_pipeline(family)
    pipe = getattr(diffusers, type(source).__name__.replace("Pipeline", "Img2ImgPipeline"))(
        **source.components
    )
    if family == "sdxl":
        pipe.watermark = None
    options = {"image": torch.rand(1, 3, 16, 16), "strength": 0.8}
    with ppap.guided(pipe, ppap.Guide(train_experts(family, "readout"), 1)):
        guided = call_pipeline(pipe, **options)
    assert (guided - call_pipeline(pipe, **options)).abs().max() > 1e-2


@pytest.mark.parametrize("family", FAMILIES)
def test_our_sampler_denoises_as_the_pipeline_does(family):
    """One step of each from the same noise gives the same image, classifier-free guidance included."""
    from ppap_framework.noise import create_generator, sample_noise

    pipe = toys.create_text_pipeline(family)
    if family != "sd3":
        pipe.scheduler = diffusers.DDIMScheduler.from_config(
            pipe.scheduler.config, timestep_spacing="trailing"
        )
    actual = ppap.sample(
        None, prior=pipe, prompt="a cat", n=2, steps=1, precision="fp32", sampling={"cfg": 3}
    )
    noise = sample_noise((4, 8, 8), [create_generator("sample", 0, index) for index in range(2)])
    reference = call_pipeline(pipe, latents=noise, num_inference_steps=1, guidance_scale=3)
    torch.testing.assert_close(actual.images, reference, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["DDIMPipeline", "DDPMPipeline"])
def test_stock_pixel_pipelines_with_clipping_on_follow_the_guide(experts, name):
    prior = MixturePrior(8)
    pipe = getattr(diffusers, name)(reparameterize_prior(prior).unet, diffusers.DDPMScheduler())
    assert pipe.scheduler.config.clip_sample

    def measure_accuracy():
        generator = torch.Generator().manual_seed(0)
        images = pipe(200, num_inference_steps=25, output_type="np", generator=generator).images
        return (toys.find_nearest_component(torch.from_numpy(images).permute(0, 3, 1, 2)) == 3).float().mean()

    with ppap.guided(pipe, ppap.Guide(experts, 3, strength=3)):
        assert measure_accuracy() > 0.8
    assert measure_accuracy() < 0.3
    assert pipe.scheduler.config.clip_sample


def test_an_exception_restores_the_pipeline():
    pipe = toys.create_text_pipeline("sd1")
    before = capture_state(pipe)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    guide, hook = (
        ppap.Guide(train_experts("sd1", "readout"), 1),
        pipe.unet.conv_out.register_forward_hook(raise_interrupt),
    )
    with hook, pytest.raises(KeyboardInterrupt), ppap.guided(pipe, guide):
        call_pipeline(pipe)
    assert capture_state(pipe) == before


def test_a_scheduler_swapped_in_later_is_guided_or_refused():
    pipe, guide = toys.create_text_pipeline("sd1"), ppap.Guide(train_experts("sd1", "lora"), 1)
    heun = diffusers.HeunDiscreteScheduler.from_config(pipe.scheduler.config)
    with ppap.guided(pipe, guide):
        pipe.scheduler = heun
        later = call_pipeline(pipe)
        pipe.scheduler = diffusers.DDIMInverseScheduler()
        with pytest.raises(ppap.ModelError, match="DDIMInverseScheduler cannot be guided"):
            call_pipeline(pipe)
    pipe.scheduler = heun
    with ppap.guided(pipe, guide):
        assert torch.equal(call_pipeline(pipe), later)
    assert not torch.equal(call_pipeline(pipe), later)


def test_nested_guided_blocks_are_rejected():
    pipe, guide = toys.create_text_pipeline("sd1"), ppap.Guide(train_experts("sd1", "lora"), 1)
    with (
        pytest.raises(ppap.InputError, match="already guided"),
        ppap.guided(pipe, guide),
        ppap.guided(pipe, guide),
    ):
        pass


def create_sibling(pipe):
    scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    return diffusers.StableDiffusionPipeline.from_pipe(pipe, scheduler=scheduler)


def compile_unet(pipe):
    pipe.unet = torch.compile(pipe.unet, backend="eager")


def use_tiny_vae(pipe):
    pipe.vae = families.build_pipeline("tiny_autoencoder")[0].vae


LOADING_MODES = {
    "from_pipe": create_sibling,
    "fused": lambda pipe: pipe.fuse_qkv_projections(),
    "compiled": compile_unet,
    "gradient checkpointing": lambda pipe: pipe.unet.enable_gradient_checkpointing(),
    "compiled in place": lambda pipe: pipe.unet.compile(backend="eager"),
    "layerwise casting": lambda pipe: pipe.unet.enable_layerwise_casting(torch.float16, torch.float32),
    "tiny autoencoder": use_tiny_vae,
}


@pytest.mark.parametrize("loading", LOADING_MODES)
def test_guidance_is_the_same_in_every_loading_mode(loading):
    stock, pipe = toys.create_text_pipeline("sd1"), toys.create_text_pipeline("sd1")
    guide, unguided = (
        ppap.Guide(train_experts("sd1", "readout"), 1),
        call_pipeline(stock, output_type="latent"),
    )
    with ppap.guided(stock, guide):
        expected = call_pipeline(stock, output_type="latent")
    called = LOADING_MODES[loading](pipe) or pipe
    with ppap.guided(pipe, guide):
        got = call_pipeline(called, output_type="latent")
    assert (got - expected).norm() < 0.1 * (unguided - expected).norm()


def test_a_negative_prompt_serves_a_whole_batch():
    pipe = toys.create_text_pipeline("sd1")
    with_it, without = (
        ppap.sample(None, prior=each, prompt="a", n=2, steps=2).images
        for each in (ppap.Pipeline(pipe, negative_prompt="b"), pipe)
    )
    assert not torch.equal(with_it, without)
    with pytest.raises(ppap.InputError, match="steps="):
        ppap.Pipeline(pipe, num_inference_steps=2)


def test_fp8_weights_pass_gradients_and_stay_fp8():
    pipe = toys.create_text_pipeline("sd1")
    pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    guided, unguided = (
        ppap.sample(train_experts("sd1", "readout"), 1, n=1, prior=pipe, strength=s).images for s in (1, 0)
    )
    assert not torch.equal(guided, unguided) and pipe.unet.conv_in.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("build", [toys.create_pixel_pipeline, lambda: toys.create_text_pipeline("sd1")])
def test_fp32_is_honoured_and_the_pipeline_keeps_its_own_precision(build):
    half, full = build().to(dtype=torch.float16), build().to(dtype=torch.float16).to(dtype=torch.float32)
    images = [ppap.sample(None, prior=each, n=1, steps=2, precision="fp32").images for each in (half, full)]
    assert torch.equal(*images) and half.unet.dtype == torch.float16


def test_a_guided_step_runs_each_row_once():
    pipe, rows = toys.create_text_pipeline("sd1"), []
    guide = ppap.Guide(train_experts("sd1", "readout"), 1)
    with (
        pipe.unet.register_forward_pre_hook(
            lambda _, inputs: rows.append((len(inputs[0]), inputs[0].requires_grad))
        ),
        ppap.guided(pipe, guide),
    ):
        call_pipeline(pipe, num_inference_steps=8)
    assert rows[-12:] == [(2, True), (2, False)] * 6


def test_a_fine_tune_is_allowed_and_another_model_refused():
    tuned, other_model = toys.create_text_pipeline("sd1"), toys.create_text_pipeline("sd1", seed=1)
    with torch.no_grad():
        for weight in tuned.unet.parameters():
            weight.mul_(1 + 0.1 * torch.randn_like(weight))
    for kind in ("readout", "lora"):
        assert ppap.sample(train_experts("sd1", kind), 1, n=1, prior=tuned).images.shape == (1, 3, 16, 16)
        for other in (other_model, toys.create_pixel_pipeline()):
            with pytest.raises(ppap.ModelError, match="latent space"):
                ppap.sample(train_experts("sd1", kind), 1, n=1, prior=other)
    tuned.unet = other_model.unet
    ppap.sample(train_experts("sd1", "lora"), 1, n=1, prior=tuned)
    with pytest.raises(ppap.ModelError, match="another denoiser"):
        ppap.sample(train_experts("sd1", "readout"), 1, n=1, prior=tuned)


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize(
    "options", [{"fold": 2}, {"prediction": "v_prediction"}, {"prediction": "flow_prediction"}]
)
def test_experts_train_on_latent_v_and_flow_priors(kind, options):
    pipe = reparameterize_prior(MixturePrior(8), **options)
    experts = toys.train(prior=pipe, kind=kind, data={"taps": ["features"]})
    assert (toys.find_nearest_component(ppap.sample(experts, 4, n=30).images) == 4).float().mean() > 0.8


def test_every_call_is_guided_under_cpu_offload():
    pipe = toys.create_text_pipeline("sd1")
    unguided = call_pipeline(pipe)
    pipe.enable_model_cpu_offload(device="cpu")
    with ppap.guided(pipe, ppap.Guide(train_experts("sd1", "readout"), 1)):
        first, second = call_pipeline(pipe), call_pipeline(pipe)
    assert (
        torch.equal(first, second)
        and not torch.equal(first, unguided)
        and torch.equal(call_pipeline(pipe), unguided)
    )


def test_a_guide_that_is_never_active_is_an_error():
    pipe, guide = (
        toys.create_text_pipeline("sd1"),
        ppap.Guide(train_experts("sd1", "lora"), 1, interval=(0.9, 1)),
    )
    with pytest.raises(ppap.InputError, match="No step falls"), ppap.guided(pipe, guide):
        call_pipeline(pipe)
