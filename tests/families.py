"""Real diffusers pipeline classes with tiny random weights, for 16-pixel images."""

from copy import deepcopy

import diffusers
import torch
import transformers
from PIL import Image

import toys

SIZE = {"height": 16, "width": 16}
IMAGE = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).convert("RGB")
VAE_BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}


def create_vae(**options):
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **VAE_BLOCKS, **options)


def create_t5():
    config = transformers.T5Config(vocab_size=54, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def create_flow(**options):
    return diffusers.FlowMatchEulerDiscreteScheduler(**options)


def create_sibling(family, name, **changes):
    parts = toys.create_text_pipeline(family).components | changes
    return getattr(diffusers, name)(
        **parts, **({"requires_safety_checker": False} if family == "sd1" else {})
    )


def create_unet(**changes):
    config = dict(toys.create_text_pipeline("sd1").unet.config) | changes
    return diffusers.UNet2DConditionModel(**{key: value for key, value in config.items() if key[0] != "_"})


def create_img2img():
    return create_sibling("sd1", "StableDiffusionImg2ImgPipeline"), {"image": IMAGE, "strength": 0.9}


def create_inpainting():
    pipe = create_sibling("sd1", "StableDiffusionInpaintPipeline", unet=create_unet(in_channels=9))
    return pipe, {"image": IMAGE, "mask_image": Image.new("L", (16, 16), 255)}


def create_controlnet():
    control = diffusers.ControlNetModel.from_unet(create_unet(), conditioning_embedding_out_channels=(4, 4))
    return create_sibling("sd1", "StableDiffusionControlNetPipeline", controlnet=control), {"image": IMAGE}


def create_pag():
    pipe = create_sibling("sd1", "StableDiffusionPAGPipeline")
    pipe.set_pag_applied_layers(["down"])
    return pipe, {"pag_scale": 3.0}


def create_lcm():
    scheduler = diffusers.LCMScheduler()
    return create_sibling(
        "sd1", "LatentConsistencyModelPipeline", unet=create_unet(time_cond_proj_dim=8), scheduler=scheduler
    ), {}


def create_ip_adapter():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPVisionConfig(image_size=8, patch_size=8, projection_dim=8, **vision)
    processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8}
    )
    encoder = transformers.CLIPVisionModelWithProjection(config)
    pipe = create_sibling(
        "sd1", "StableDiffusionPipeline", image_encoder=encoder, feature_extractor=processor
    )
    projection = {"proj.weight": torch.randn(32, 8), "proj.bias": torch.zeros(32)}
    projection |= {"norm.weight": torch.ones(8), "norm.bias": torch.zeros(8)}
    layers = range(1, len(pipe.unet.attn_processors), 2)
    adapters = {f"{layer}.to_{part}_ip.weight": torch.randn(8, 8) / 8 for layer in layers for part in "kv"}
    pipe.load_ip_adapter({"image_proj": projection, "ip_adapter": adapters}, "", "")
    return pipe, {"ip_adapter_image": IMAGE}


def create_tiny_autoencoder():
    widths = {"encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8)}
    small = diffusers.AutoencoderTiny(num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), **widths)
    return create_sibling("sd1", "StableDiffusionPipeline", vae=small), {}


def create_flux():
    clip = toys.create_text_pipeline("sd1")
    shape = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 2, 2), **HEADS}
    network = diffusers.FluxTransformer2DModel(
        1, 16, num_layers=2, num_single_layers=1, guidance_embeds=True, **shape
    )
    text = {"text_encoder": clip.text_encoder, "tokenizer": clip.tokenizer, "tokenizer_2": clip.tokenizer}
    pipe = diffusers.FluxPipeline(
        create_flow(use_dynamic_shifting=True),
        create_vae(shift_factor=0.1),
        text_encoder_2=create_t5(),
        transformer=network,
        **text,
    )
    return pipe, {"max_sequence_length": 16, "negative_prompt": "b", "true_cfg_scale": 2.0, **SIZE}


def create_kontext():
    pipe, arguments = create_flux()
    return diffusers.FluxKontextPipeline(**pipe.components), {
        **arguments,
        "image": IMAGE,
        "max_area": 256,
        "_auto_resize": False,
    }


def create_qwen():
    shape = {"joint_attention_dim": 8, "axes_dims_rope": (4, 2, 2), "num_layers": 2, **HEADS}
    network = diffusers.QwenImageTransformer2DModel(2, 16, 4, **shape)
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [2.0, 1.0, 0.5, 1.5]}
    codec = diffusers.AutoencoderKLQwenImage(8, 4, [1, 1], 1, temperal_downsample=[False], **statistics)
    text = {f"{which}prompt_embeds": torch.randn(1, 3, 8) for which in ("", "negative_")}
    text |= {f"{name}_mask": torch.ones(1, 3, dtype=torch.long) for name in list(text)}
    return diffusers.QwenImagePipeline(create_flow(), codec, None, None, network), text | SIZE


def create_pixart():
    shape = {"cross_attention_dim": 16, "caption_channels": 8, "sample_size": 8, "norm_num_groups": 2}
    network = diffusers.PixArtTransformer2DModel(
        num_layers=2, use_additional_conditions=False, **shape, **HEADS
    )
    pipe = diffusers.PixArtSigmaPipeline(
        toys.create_tokenizer(), create_t5(), create_vae(), network, diffusers.DPMSolverMultistepScheduler()
    )
    return pipe, {"use_resolution_binning": False, "clean_caption": False, "max_sequence_length": 8}


def _create_sana_components(**options):
    shape = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    network = diffusers.SanaTransformer2DModel(
        4, 4, num_layers=2, caption_channels=8, sample_size=8, **shape, **HEADS, **options
    )
    sides = ("encoder", "decoder")
    blocks = {f"{side}_block_out_channels": (8, 8) for side in sides}
    blocks |= {f"{side}_layers_per_block": (1, 1) for side in sides}
    blocks |= {f"{side}_qkv_multiscales": ((), ()) for side in sides}
    arguments = {"prompt_embeds": torch.randn(1, 3, 8), "prompt_attention_mask": torch.ones(1, 3)}
    arguments |= {"use_resolution_binning": False, "height": 32, "width": 32}
    return (None, None, diffusers.AutoencoderDC(3, 4, **blocks), network), arguments


def create_sana():
    parts, arguments = _create_sana_components()
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    negative = {
        "negative_prompt_embeds": torch.zeros(1, 3, 8),
        "negative_prompt_attention_mask": torch.ones(1, 3),
    }
    return diffusers.SanaPipeline(*parts, scheduler), {**arguments, **negative, "negative_prompt": None}


def create_sana_sprint():
    parts, arguments = _create_sana_components(guidance_embeds=True)
    return diffusers.SanaSprintPipeline(*parts, diffusers.SCMScheduler()), {
        **arguments,
        "intermediate_timesteps": None,
    }


def create_dit():
    network = diffusers.DiTTransformer2DModel(
        out_channels=8, num_layers=2, sample_size=8, norm_num_groups=2, **HEADS
    )
    return diffusers.DiTPipeline(network, create_vae(), diffusers.DDIMScheduler(clip_sample=False)), {}


def create_lumina():
    shape = {"num_attention_heads": 2, "num_kv_heads": 2, "axes_dim_rope": (4, 2, 2), "multiple_of": 8}
    network = diffusers.Lumina2Transformer2DModel(
        8, 2, 4, hidden_size=16, num_layers=1, cap_feat_dim=8, **shape
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    encoder = transformers.Gemma2Model(
        transformers.Gemma2Config(vocab_size=54, num_hidden_layers=2, head_dim=4, **sizes)
    )
    pipe = diffusers.Lumina2Pipeline(
        network, create_flow(), create_vae(shift_factor=0.1), encoder, deepcopy(toys.create_tokenizer())
    )
    pipe.vae_scale_factor = 2
    return pipe, {"max_sequence_length": 8, "system_prompt": "b", **SIZE}


def create_z_image():
    shape = {
        "dim": 16,
        "n_layers": 1,
        "n_heads": 2,
        "n_kv_heads": 2,
        "cap_feat_dim": 8,
        "axes_dims": [4, 2, 2],
    }
    network = diffusers.ZImageTransformer2DModel(in_channels=4, **shape)
    for token in (network.x_pad_token, network.cap_pad_token):
        torch.nn.init.normal_(token)
    text = {f"{which}prompt_embeds": [torch.randn(3, 8)] for which in ("", "negative_")}
    return diffusers.ZImagePipeline(
        create_flow(), create_vae(shift_factor=0.1), None, None, network
    ), text | SIZE


def create_deep_floyd():
    network = create_unet(sample_size=16, in_channels=3, out_channels=6)
    scheduler = diffusers.DDPMScheduler(
        thresholding=True, sample_max_value=1.5, variance_type="learned_range"
    )
    pipe = diffusers.IFPipeline(
        toys.create_tokenizer(), create_t5(), network, scheduler, None, None, None, False
    )
    return pipe, {"clean_caption": False}


def create_consistency():
    return diffusers.ConsistencyModelPipeline(
        toys.create_pixel_pipeline(16).unet, diffusers.CMStochasticIterativeScheduler()
    ), {}


BUILDERS = [
    *(
        create_img2img,
        create_inpainting,
        create_controlnet,
        create_pag,
        create_lcm,
        create_ip_adapter,
        create_tiny_autoencoder,
        create_flux,
        create_kontext,
        create_qwen,
        create_pixart,
    ),
    *(
        create_sana,
        create_sana_sprint,
        create_dit,
        create_lumina,
        create_z_image,
        create_deep_floyd,
        create_consistency,
    ),
]
NAMES = ["sd1", "sd2", "sdxl", "sd3", *(builder.__name__.removeprefix("create_") for builder in BUILDERS)]


def make_linear(decoder):
    """Remove the nonlinearities: a random decoder's colors are not monotonic along any direction."""
    for name, module in list(decoder.named_modules()):
        if isinstance(module, torch.nn.GroupNorm | torch.nn.SiLU | torch.nn.ReLU):
            decoder.set_submodule(name, torch.nn.Identity())
        elif name.endswith(("conv2", "to_out.0")):
            torch.nn.init.zeros_(module.weight)
    decoder.register_forward_hook(lambda _, inputs, pixels: pixels / 20)


@toys.with_fixed_seed
def build_pipeline(name):
    """A pipeline, and the arguments that its calls need."""
    builder = next((builder for builder in BUILDERS if builder.__name__ == f"create_{name}"), None)
    pipe, arguments = builder() if builder else (toys.create_text_pipeline(name), {})
    if isinstance(getattr(pipe, "vae", None), diffusers.AutoencoderKL | diffusers.AutoencoderTiny):
        make_linear(pipe.vae.decoder)
    return toys.prepare_pipeline(pipe), arguments
