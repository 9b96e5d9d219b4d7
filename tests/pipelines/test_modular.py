"""Modular pipelines and their guiders, compared with the standard pipeline on the same networks."""

import logging
from functools import cache

import diffusers
import pytest
import torch

import families
import ppap_framework as ppap
import toys
from ppap_framework.noise import create_generator

BLOCKS = {"sdxl": "StableDiffusionXLAutoBlocks", "sd3": "StableDiffusion3AutoBlocks"}
SETTINGS = {
    "prompt": "a",
    "n": 2,
    "device": "cpu",
    "precision": "fp32",
    "sampling": {"steps": 3, "size": (16, 16), "cfg": 3.0, "spacing": "auto"},
}


def create_pipelines(family="sdxl"):
    standard = toys.create_text_pipeline(family)
    modular = getattr(diffusers, BLOCKS[family])().init_pipeline()
    components = {name: part for name, part in standard.components.items() if part is not None}
    modular.update_components(**components)
    if family == "sdxl":
        modular.update_components(force_zeros_for_empty_prompt=True)
    return standard, modular


@cache
def train_experts():
    backbone = toys.create_convnet(4, pooled=True)
    return toys.train_minimal(backbone=backbone, prior=create_pipelines()[1], guidance={"scale": None})


def call_modular(pipe):
    generators = [create_generator("sample", 0, index) for index in range(2)]
    options = {"num_inference_steps": 3, "output_type": "pt", **families.SIZE}
    return pipe(prompt=["a"] * 2, generator=generators, output="images", **options)


@pytest.mark.parametrize("family", BLOCKS)
def test_unguided_images_equal_the_pipelines_own(family, caplog):
    _, modular = create_pipelines(family)
    scale = modular.guider.guidance_scale
    actual = ppap.sample(None, prior=modular, **SETTINGS).images
    assert modular.guider.guidance_scale == scale != 3.0
    modular.update_components(guider=modular.guider.new(guidance_scale=3.0))
    torch.testing.assert_close(actual, call_modular(modular), atol=1e-3, rtol=0)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_guided_images_equal_those_of_the_standard_pipeline():
    standard, modular = create_pipelines()
    expected = ppap.sample(train_experts(), 1, prior=standard, **SETTINGS).images
    actual = ppap.sample(train_experts(), 1, prior=modular, **SETTINGS).images
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    assert (actual - ppap.sample(None, prior=modular, **SETTINGS).images).abs().max() > 2e-2


GUIDERS = {
    "ClassifierFreeGuidance": {"stop": 0.5},
    "AdaptiveProjectedGuidance": {"adaptive_projected_guidance_rescale": 0.01},
    "ClassifierFreeZeroStarGuidance": {},
    "PerturbedAttentionGuidance": {
        "perturbed_guidance_config": {"indices": [0], "fqn": "mid_block.attentions.0.transformer_blocks"},
        "perturbed_guidance_stop": 1.0,
    },
}


@pytest.mark.parametrize("name", GUIDERS)
def test_a_guided_call_equals_sampling_with_each_guider(name):
    _, pipe = create_pipelines()
    pipe.update_components(guider=getattr(diffusers, name)(guidance_scale=3.0, **GUIDERS[name]))
    with ppap.guided(pipe, ppap.Guide(train_experts(), 1)):
        actual = call_modular(pipe)
    expected = ppap.sample(train_experts(), 1, prior=pipe, **SETTINGS).images
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    pipe.update_components(guider=pipe.guider.new())  # a stopped guider would fail in diffusers' next call
    assert (actual - call_modular(pipe)).abs().max() > 1e-2


def test_another_guider_makes_another_run(tmp_path):
    _, pipe = create_pipelines()
    ppap.sample(None, prior=pipe, out=tmp_path, **SETTINGS)
    pipe.update_components(guider=pipe.guider.new(stop=0.9))
    with pytest.raises(ppap.InputError, match="already holds"):
        ppap.sample(None, prior=pipe, out=tmp_path, **SETTINGS)


def test_a_saved_modular_pipeline_loads_from_its_directory(tmp_path):
    _, pipe = create_pipelines()
    pipe.save_pretrained(str(tmp_path), overwrite_modular_index=True)
    actual = ppap.sample(None, prior=tmp_path, **SETTINGS).images
    torch.testing.assert_close(actual, ppap.sample(None, prior=pipe, **SETTINGS).images, atol=1e-3, rtol=0)


def test_unloaded_components_are_reported():
    with pytest.raises(ppap.ModelError, match="load_components"):
        ppap.Pipeline(diffusers.StableDiffusionXLAutoBlocks().init_pipeline())
