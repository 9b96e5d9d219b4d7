import re
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from pydantic import BaseModel

import ppap_framework as ppap
from ppap_framework.contracts.latents import LatentSpec
from ppap_framework.files import raster, storage
from ppap_framework.models.functions import FunctionBackbone
from ppap_framework.records import read_record


def test_large_record_is_readable(tmp_path):
    class Record(BaseModel):
        format: int
        prompts: list[str]

    prompts = ["a" * 2**20] * 17
    storage.write_json(tmp_path / "run.json", {"format": 1, "prompts": prompts})
    assert read_record(tmp_path / "run.json", Record, 1).prompts == prompts


def test_header_check_enforces_the_pixel_limit(tmp_path, monkeypatch):
    Image.new("L", (20, 10)).save(tmp_path / "large.png")
    monkeypatch.setattr(raster, "MAX_PIXELS", 199)
    with pytest.raises(ppap.InputError, match=r"large\.png.*20 x 10 pixels"):
        raster.check_image_file(tmp_path / "large.png")


def test_prior_above_the_image_size_limit_raises_input_error():
    prior = SimpleNamespace(
        get_sample_shape=lambda size: (4, 2048, 8), downscale=8, latent_scale=1, encoder=None, denoiser=None
    )
    with pytest.raises(ppap.InputError, match="8192 pixels"):
        LatentSpec.from_prior(prior)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_teacher_function_with_inconsistent_shapes_names_the_image(batch_size):
    backbone = FunctionBackbone(lambda image: [1, 2] if image.getpixel((0, 0))[0] else 1)
    black, white = torch.zeros(3, 4, 4), torch.ones(3, 4, 4)
    with pytest.raises(ppap.ModelError, match=r"shape \(2,\), after shape \(\)") as error:
        for batch in torch.stack([black, white]).split(batch_size):
            deepcopy(backbone)(batch)
    with Image.open(re.search(r"the image (.+\.png)", str(error.value))[1]) as image:
        assert image.getpixel((0, 0)) == (255, 255, 255)
