"""Record what the authors' ADM, GLIDE and MiDaS code gives on shared random weights, for the tests.

Put checkouts of openai/guided-diffusion, openai/glide-text2im and isl-org/MiDaS on PYTHONPATH with tests/,
and install geffnet and regex. The output goes to tests/data/authors.json.
"""

import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import geffnet
import torch
from glide_text2im import model_creation as glide
from guided_diffusion import script_util as adm
from midas.midas_net_custom import MidasNet_small

from toys import create_named_weights

PROMPT = "An Oil painting of a corgi's 2 hats"


def record_outputs(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> dict[str, Any]:
    shapes = {name: list(value.shape) for name, value in model.state_dict().items()}
    model.load_state_dict(create_named_weights(shapes))
    output = model.eval()(*inputs, **keywords).flatten()
    return {
        "shapes": shapes,
        "output": [round(value, 6) for value in output[:: len(output) // 48 + 1].tolist()],
    }


@torch.no_grad()
def main() -> None:
    inputs = create_named_weights({"x": [1, 3, 16, 16], "small": [1, 3, 4, 4], "rgb": [1, 3, 64, 64]})
    x, t = inputs["x"] * 27, torch.tensor([500])
    small = {"num_channels": 64, "num_res_blocks": 1, "channel_mult": "1,2", "use_fp16": False}
    small |= {
        "image_size": 16,
        "attention_resolutions": "8",
        "num_head_channels": 64,
        "resblock_updown": True,
    }
    model, _ = adm.create_model_and_diffusion(
        **adm.model_and_diffusion_defaults() | small | {"learn_sigma": True}
    )
    estimates: dict[str, Any] = {"prompt": PROMPT, "adm": record_outputs(model, x, t)}

    small |= {"xf_width": 128, "xf_heads": 2, "xf_layers": 2, "text_ctx": 16}
    for name, extra in (
        ("glide", {}),
        ("upsampler", {"low_res": (inputs["small"] * 127.5 + 127.5).round() / 127.5 - 1}),
    ):
        options = glide.model_and_diffusion_defaults() | small | {"super_res": bool(extra)}
        options["channel_mult"] = "1,2"
        model, _ = glide.create_model_and_diffusion(**options)
        estimates["tokens"] = model.tokenizer.encode(PROMPT)
        tokens, mask = model.tokenizer.padded_tokens_and_mask(estimates["tokens"], 16)
        estimates[name] = record_outputs(
            model, x, t, tokens=torch.tensor([tokens]), mask=torch.tensor([mask]), **extra
        )

    with patch("torch.hub.load", lambda _, name, **options: geffnet.create_model(name, exportable=True)):
        estimates["midas"] = record_outputs(MidasNet_small(blocks={"expand": True}), inputs["rgb"] * 110)
    path = Path(__file__).parents[1] / "tests/data/authors.json"
    path.write_text(json.dumps(estimates, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
