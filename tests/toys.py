"""Tiny models, and recipes that train on them in a second or two."""

import json
import zlib
from functools import cache, wraps
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
import transformers
from torch import nn

import ppap_framework as ppap
from ppap_framework.config import merge_settings
from ppap_framework.testing import MixturePrior

SETTINGS = {
    "device": "cpu",
    "precision": "fp32",
    "data": {"images": 192, "steps": 12, "spacing": "trailing", "shard": 64, "batch_size": 64},
    "training": {
        "ranges": (0.0, -2.0, -5.0),
        "steps": 50,
        "batch_size": 32,
        "learning_rate": 1e-2,
        "calibrate": False,
    },
    "search": {"trials": 4, "images": 16, "steps": 12, "feedback": False},
    "readout": {"width": 16, "noise": 0.3},
    "sampling": {"steps": 16, "spacing": "trailing", "batch_size": 64},
    "guidance": {"cap": 0.4, "scale": 10},
}
MINIMAL_SETTINGS = {
    "data": {"images": 8, "steps": 3, "shard": 4, "batch_size": 4},
    "training": {"ranges": 2, "steps": 3, "batch_size": 4, "calibrate": False},
    "search": {"trials": 3, "images": 4, "steps": 3, "feedback": False},
    "sampling": {"steps": 3},
}
CLASS_NAMES = ["ant", "Bee, honeybee", "crane", "crane", "dog", "eel"]


def with_fixed_seed(build):
    @wraps(build)
    def build_with_seed(*args, seed=0, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return build(*args, **kwargs)

    return build_with_seed


@with_fixed_seed
def create_classifier(side=8):
    """Classifies an image by its mixture component."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * side**2, 6)
    )
    with torch.no_grad():
        prototypes = model.eval()[:-1](get_component_images(side))
        centered = prototypes - prototypes.mean(0)
        model[-1].weight.copy_(8 * torch.linalg.pinv(centered, rtol=1e-4).T)
        model[-1].bias.copy_(-model[-1].weight @ prototypes.mean(0))
    return model


@with_fixed_seed
def create_convnet(channels, pooled=False):
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, channels, 1)]
    return nn.Sequential(*layers, *([nn.AdaptiveAvgPool2d(1), nn.Flatten()] if pooled else [])).eval()


def get_component_images(side=8):
    return MixturePrior(side).denoiser.means.detach() / 2 + 0.5


def find_nearest_component(rgb):
    """Return the index of the nearest mixture component for each image."""
    return torch.cdist(rgb.flatten(1), get_component_images(rgb.shape[-1]).flatten(1)).argmin(1)


def create_arguments(**settings):
    return merge_settings({"backbone": create_classifier(), "prior": MixturePrior(8), **SETTINGS}, settings)


def train(task="classifier", **settings):
    return ppap.train(task, **create_arguments(**settings))


def train_minimal(task="classifier", **settings):
    return train(task, **merge_settings(MINIMAL_SETTINGS, settings))


@cache
def train_sd1_experts():
    pipe = create_text_pipeline("sd1")
    return train_minimal(backbone=create_convnet(4, pooled=True), prior=pipe, guidance={"scale": None})


def create_teacher(task, backbone, side=16, **options):
    """With no training, for tests of targets and losses."""
    return train(task, backbone=backbone, prior=MixturePrior(side), kind="naive", options=options).teacher


def create_named_weights(shapes):
    """Random weights that depend only on their names, so that two implementations can share them."""
    state = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        scale = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        gain = len(shape) == 1 and name.endswith(("weight", "running_var"))
        state[name] = torch.tensor(values * scale + gain, dtype=torch.float32)
    return state


@with_fixed_seed
def create_pixel_pipeline(side=8, attention=True):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(
        side,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=attention,
        **blocks,
    )
    return prepare_pipeline(diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler()))


def prepare_pipeline(pipe):
    pipe.set_progress_bar_config(disable=True)
    for part in pipe.components.values():
        if isinstance(part, nn.Module):
            part.eval()
    return pipe


@cache
def create_tokenizer():
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


@with_fixed_seed
def create_text_pipeline(family):
    """A real Stable Diffusion pipeline class with tiny random weights, for 16-pixel images."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=54, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes
    )
    unguided, projected = transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection
    vae_blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    shift = 0.1 if family == "sd3" else None
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=2, shift_factor=shift, **vae_blocks
    )
    parts = {"vae": vae, "tokenizer": create_tokenizer(), "text_encoder": unguided(text)}
    second = {"tokenizer_2": create_tokenizer(), "text_encoder_2": projected(text)}
    if family == "sd3":
        shape = {
            "num_attention_heads": 2,
            "attention_head_dim": 4,
            "caption_projection_dim": 8,
            "num_layers": 3,
        }
        network = diffusers.SD3Transformer2DModel(
            8, in_channels=4, out_channels=4, joint_attention_dim=16, pooled_projection_dim=16, **shape
        )
        parts |= {"text_encoder": projected(text), "text_encoder_3": None, "tokenizer_3": None, **second}
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        return prepare_pipeline(
            diffusers.StableDiffusion3Pipeline(transformer=network, scheduler=scheduler, **parts)
        )
    shape = {
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
    }
    shape |= {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "cross_attention_dim": 8}
    shape |= {"up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"]}
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    prediction = "v_prediction" if family == "sd2" else "epsilon"
    parts["scheduler"] = diffusers.DDIMScheduler(clip_sample=False, prediction_type=prediction, **betas)
    if family == "sdxl":
        shape |= {"cross_attention_dim": 16, "addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        unet = diffusers.UNet2DConditionModel(8, projection_class_embeddings_input_dim=32, **shape)
        return prepare_pipeline(diffusers.StableDiffusionXLPipeline(unet=unet, **parts, **second))
    parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return prepare_pipeline(
        diffusers.StableDiffusionPipeline(unet=diffusers.UNet2DConditionModel(8, **shape), **parts)
    )


def save_model(model, directory, **processor):
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return f"hf:{directory}"


@with_fixed_seed
def create_depth_anything(**options):
    stages = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False, "image_size": 28}
    encoder = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=4, num_attention_heads=2, **stages)
    sizes = {
        "reassemble_hidden_size": 8,
        "neck_hidden_sizes": [4] * 4,
        "fusion_hidden_size": 8,
        "head_hidden_size": 4,
    }
    config = transformers.DepthAnythingConfig(
        backbone_config=encoder, initializer_range=0.3, **sizes, **options
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    nn.init.uniform_(model.head.conv3.weight)  # positive, so that its last ReLU passes something
    return model


@with_fixed_seed
def save_tiny_models(directory):
    create_pixel_pipeline().save_pretrained(directory / "prior")
    labels = dict(enumerate(["cat", "horse", "<b>ship</b>/.."]))
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", id2label=labels
    )
    backbone = save_model(transformers.ResNetForImageClassification(config), directory / "backbone", size=16)
    tables = "".join(
        f"[{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items())
        for name, table in MINIMAL_SETTINGS.items()
    )
    recipe = directory / "recipe.toml"
    recipe.write_text(
        f"prior = '{directory / 'prior'}'\n[tasks.classifier]\nbackbone = '{backbone}'\n{tables}"
    )
    return SimpleNamespace(prior=str(directory / "prior"), backbone=backbone, recipe=str(recipe))
