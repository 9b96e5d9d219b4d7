"""`glide:base.pt` or `glide:base.pt,upsample.pt`: GLIDE (Nichol et al., 2021).

As in the paper, the base model is guided and the upsampler is not.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from einops import rearrange
from torch import Tensor, nn

from ppap_framework import ModelError, Prediction, Prior
from ppap_framework.files.images import Size, quantize_to_uint8
from ppap_framework.noise import Level, Schedule

from .openai_unet import HEAD_DIM, convert_unet, load_checkpoint

TEXT_LAYER_NAMES = {
    "attn.c_qkv.": "self_attn.in_proj_",
    "attn.c_proj.": "self_attn.out_proj.",
    "mlp.c_fc.": "linear1.",
    "mlp.c_proj.": "linear2.",
    "ln_1.": "norm1.",
    "ln_2.": "norm2.",
}


@cache
def _load_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2")


class TextEncoder(nn.Module):
    """A pre-norm transformer over GPT-2 tokens, with no causal mask."""

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        length, width = state_dict["positional_embedding"].shape
        self.token_embedding = nn.Embedding(len(state_dict["token_embedding.weight"]), width)
        self.positional_embedding, self.padding_embedding = (
            nn.Parameter(torch.empty(length, width)) for _ in range(2)
        )
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, width // HEAD_DIM, 4 * width, 0, "gelu", batch_first=True, norm_first=True
                )
                for name in state_dict
                if name.endswith("ln_1.weight")
            )
        )
        self.final_ln = nn.LayerNorm(width)
        self.transformer_proj = nn.Linear(width, len(state_dict["transformer_proj.bias"]))
        converted = {name: state_dict[name] for name in self.state_dict() if name in state_dict}
        for name, value in state_dict.items():
            if match := re.fullmatch(r"transformer\.resblocks\.(\d+)\.(.+\.)(\w+)", name):
                if "qkv" in name:
                    value = rearrange(value, "(h p d) ... -> (p h d) ...", p=3, d=HEAD_DIM)
                converted[f"layers.{match[1]}.{TEXT_LAYER_NAMES[match[2]]}{match[3]}"] = value
        self.load_state_dict(converted)

    def forward(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Encode prompts.

        Args:
            prompts: One prompt for each image. An empty string is the unconditional prompt.

        Returns:
            The UNet's keyword arguments: `encoder_hidden_states`, shaped (batch, tokens, width), and
            `class_labels`, shaped (batch, time embedding width).
        """
        embeddings = self.padding_embedding.repeat(len(prompts), 1, 1)
        for row, prompt in zip(embeddings, prompts, strict=True):
            if prompt:
                tokens = torch.tensor(
                    _load_tokenizer().encode(prompt.lower())[: len(row)], device=embeddings.device
                )
                row[: len(tokens)] = self.token_embedding(tokens) + self.positional_embedding[: len(tokens)]
        hidden_states = self.final_ln(self.layers(embeddings))
        return {
            "encoder_hidden_states": hidden_states,
            "class_labels": self.transformer_proj(hidden_states[:, -1]),
        }


class Glide(Prior):
    """GLIDE's base model or upsampler, with its text encoder."""

    conditional = True
    clip = 1.0
    variance_type = "learned_range"
    steps = 27
    taps = ("up_blocks.1.resnets.1",)

    def __init__(self, file: str, upsampler: bool) -> None:
        state_dict = load_checkpoint(file)
        input_channels = state_dict["input_blocks.0.0.weight"].shape[1]
        if "padding_embedding" not in state_dict or input_channels != (6 if upsampler else 3):
            raise ModelError(f"{file} is not GLIDE's {'upsampler' if upsampler else 'base model'}.")
        unet, self.text_encoder = convert_unet(state_dict), TextEncoder(state_dict).eval()
        self.denoiser = unet
        self.shape = (3, unet.config.sample_size, unet.config.sample_size)
        self.multiple = 2 ** (len(unet.up_blocks) - 1)
        self.schedule = Schedule.of(
            DDPMScheduler(beta_schedule="linear" if upsampler else "squaredcos_cap_v2")
        )

    def condition(self, prompts: Sequence[str], cfg: float, size: Size, **extra: Tensor) -> Any:
        low_resolution = extra.get("low_resolution")
        if low_resolution is not None:  # The upsampler was trained on 8-bit images.
            quantized = quantize_to_uint8(low_resolution / 2 + 0.5) / 127.5 - 1
            low_resolution = F.interpolate(quantized, size, mode="bilinear")
        unconditional = self.text_encoder([""] * len(prompts)) if cfg > 1 else None
        return self.text_encoder(prompts), unconditional, cfg, low_resolution

    def predict(self, x: Tensor, level: Level, condition: Any) -> Prediction:
        conditional, unconditional, cfg, low_resolution = condition
        inputs = x if low_resolution is None else torch.cat([x, low_resolution], 1)
        timestep = x.new_full(x.shape[:1], self.schedule.timestep(level.log_snr))
        noise, variance = self.denoiser(inputs, timestep, **conditional).sample.float().chunk(2, 1)
        if unconditional is not None:
            noise = self.denoiser(inputs, timestep, **unconditional).sample[:, :3].float().lerp(noise, cfg)
        return Prediction((x - level.sigma * noise) / level.alpha, variance.detach())

    def networks(self) -> list[nn.Module]:
        return [self.denoiser, self.text_encoder, *(self.upsampler.networks() if self.upsampler else ())]


def load(files: str) -> Prior:
    """Load GLIDE from `files`: the base checkpoint, optionally followed by a comma and the upsampler."""
    base, _, upsampler = files.partition(",")
    prior = Glide(base, upsampler=False)
    prior.upsampler = Glide(upsampler, upsampler=True) if upsampler else None
    paths = [str(Path(file).expanduser().resolve()) for file in (base, upsampler) if file]
    prior.reference = f"glide:{','.join(paths)}"
    return prior
