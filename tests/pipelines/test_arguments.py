"""The arguments that `ppap.Pipeline` passes to a pipeline, against the pipeline's own result."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import families
import ppap_framework as ppap
import toys
from ppap_framework.noise import create_generator

COLORS = [Image.new("RGB", (16, 16), color) for color in ("red", "green", "blue")]


def sample_images(prior, n=2, **options):
    return ppap.sample(
        None, prior=prior, n=n, steps=2, **{"prompt": "a", "precision": "fp32", **options}
    ).images


def call_pipeline(pipe, index, **arguments):
    image = pipe(
        "a", num_inference_steps=2, generator=create_generator("sample", 0, index), **arguments
    ).images[0]
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def create_controlnet_pipeline(count):
    pipe, _ = families.build_pipeline("controlnet")
    for parameter in pipe.controlnet.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.3)
    for parameter in pipe.controlnet.controlnet_cond_embedding.parameters():
        torch.nn.init.normal_(parameter)
    pipe.vae = toys.create_text_pipeline("sd1").vae
    if count > 1:
        pipe.controlnet = diffusers.models.MultiControlNetModel([pipe.controlnet] * count)
    return pipe


def test_control_images_are_assigned_to_images_round_robin():
    pipe = create_controlnet_pipeline(1)
    actual = sample_images(ppap.Pipeline(pipe, image=COLORS), n=4, batch_size=2)
    expected = torch.stack([call_pipeline(pipe, index, image=COLORS[index % 3]) for index in range(4)])
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)
    assert (expected[1] - call_pipeline(pipe, 1, image=COLORS[0])).abs().max() > 0.01


def test_each_controlnet_gets_its_own_image_or_a_blank_one():
    pipe = create_controlnet_pipeline(2)
    actual = sample_images(ppap.Pipeline(pipe, image=COLORS[:2]))
    torch.testing.assert_close(actual[1], call_pipeline(pipe, 1, image=COLORS[:2]), atol=3e-3, rtol=0)
    uncontrolled = call_pipeline(pipe, 1, image=COLORS[:2], controlnet_conditioning_scale=0.0)
    torch.testing.assert_close(sample_images(pipe)[1], uncontrolled, atol=3e-3, rtol=0)


def test_a_cropped_inpainting_keeps_the_original_size():
    pipe, _ = families.build_pipeline("inpainting")
    mask = Image.new("L", (24, 24))
    mask.paste(255, (4, 4, 12, 12))
    arguments = {"image": COLORS[0].resize((24, 24)), "mask_image": mask, "padding_mask_crop": 2}
    actual = sample_images(ppap.Pipeline(pipe, **arguments), n=1)
    torch.testing.assert_close(actual[0], call_pipeline(pipe, 0, **arguments), atol=3e-3, rtol=0)


@pytest.mark.parametrize("cfg", [1.0, 3.0])
def test_an_ip_adapter_needs_no_image_encoder(cfg):
    pipe, _ = families.build_pipeline("ip_adapter")
    pipe.image_encoder = None
    embeddings = [torch.zeros(1 + (cfg > 1), 1, 8)]
    expected = call_pipeline(pipe, 1, ip_adapter_image_embeds=embeddings, guidance_scale=cfg)
    torch.testing.assert_close(sample_images(pipe, sampling={"cfg": cfg})[1], expected, atol=3e-3, rtol=0)


def test_cfg_takes_effect_on_qwen_image():
    pipe, _ = families.build_pipeline("qwen")
    pipe.encode_prompt = lambda prompt, **_: (
        torch.stack([(torch.arange(24.0).view(3, 8) + sum(text.encode())).sin() for text in prompt]),
        None,
    )
    actual = sample_images(pipe, n=1, sampling={"cfg": 8, "size": (16, 16)})
    arguments = {"true_cfg_scale": 8, "negative_prompt": " ", **families.SIZE}
    torch.testing.assert_close(actual[0], call_pipeline(pipe, 0, **arguments), atol=3e-3, rtol=0)
    assert not torch.equal(actual, sample_images(pipe, n=1, sampling={"cfg": 1, "size": (16, 16)}))


@pytest.mark.parametrize("name", ["sdxl", "sd3", "flux"])
def test_a_float32_pipeline_samples_under_autocast(name):
    pipe, arguments = families.build_pipeline(name)
    prior = ppap.Pipeline(pipe, **arguments)
    actual, expected = (sample_images(prior, precision=precision) for precision in ("bf16", "fp32"))
    assert 0 < (actual - expected).abs().mean() < 0.02


def test_best_of_never_keeps_an_image_that_the_safety_checker_blanked():
    pipe = toys.create_text_pipeline("sd1")
    experts = toys.train_minimal(prior=pipe, backbone=toys.create_convnet(4, pooled=True), kind="naive")

    def blank_bright_corners(images, device, dtype):
        flags = images[:, 0, 0, 0] > images[:, 0, 0, 1]
        return images.masked_fill(flags.view(-1, 1, 1, 1), -1), flags.tolist()

    pipe.run_safety_checker = blank_bright_corners
    first_attempts, best_attempts = (ppap.sample(experts, 1, n=6, best_of=count).images for count in (1, 12))
    assert (first_attempts.flatten(1).std(1) == 0).any()
    assert (best_attempts.flatten(1).std(1) > 0).all()
