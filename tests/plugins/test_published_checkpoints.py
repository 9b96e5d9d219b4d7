"""ADM, GLIDE and MiDaS against their authors' code. benchmarks/authors_outputs.py records their outputs."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework import testing
from ppap_framework.models import loading
from ppap_framework.noise import Level
from ppap_plugins.backbones.midas import MidasSmall
from ppap_plugins.priors import glide

AUTHORS = json.loads((Path(__file__).parents[1] / "data" / "authors.json").read_text())
INPUTS = toys.create_named_weights({"x": [1, 3, 16, 16], "small": [1, 3, 4, 4], "rgb": [1, 3, 64, 64]})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    for name in ("adm", "glide", "upsampler", "midas"):
        torch.save(toys.create_named_weights(AUTHORS[name]["shapes"]), directory / name)
    return SimpleNamespace(**{path.name: path for path in directory.iterdir()})


def assert_matches_authors(name, output):
    output, expected = output.flatten(), torch.tensor(AUTHORS[name]["output"])
    assert expected.std() > 1e-2
    torch.testing.assert_close(output[:: len(output) // 48 + 1], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def predict_noise_and_variance(prior, **extra):
    x, level = INPUTS["x"] * 27, Level(prior.schedule.table[500])
    prediction = prior.predict(x, level, prior.condition([AUTHORS["prompt"]], 1.0, (16, 16), **extra))
    return torch.cat([(x - level.alpha * prediction.x0) / level.sigma, prediction.variance], 1)


def test_adm_matches_the_authors_outputs(files):
    assert_matches_authors("adm", predict_noise_and_variance(loading.load_prior(f"adm:{files.adm}")))


def test_glide_matches_the_authors_outputs(files, monkeypatch):
    monkeypatch.setattr(
        glide, "_load_tokenizer", lambda: SimpleNamespace(encode=lambda text: AUTHORS["tokens"])
    )
    prior = loading.load_prior(f"glide:{files.glide},{files.upsampler}")
    assert_matches_authors("glide", predict_noise_and_variance(prior))
    assert_matches_authors(
        "upsampler", predict_noise_and_variance(prior.upsampler, low_resolution=INPUTS["small"])
    )


@pytest.mark.hub
def test_glide_tokenizer_matches_the_authors_tokens():
    assert glide._load_tokenizer().encode(AUTHORS["prompt"].lower()) == AUTHORS["tokens"]


@torch.no_grad()
def test_midas_matches_the_authors_outputs(files):
    model = MidasSmall(str(files.midas)).eval()
    model.preprocess = lambda rgb: rgb
    assert_matches_authors("midas", model(INPUTS["rgb"] * 110))


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize("scheme", ["adm", "glide"])
def test_guidance_runs_with_ddpm_and_learned_variances(files, scheme, kind):
    prior = f"adm:{files.adm}" if scheme == "adm" else f"glide:{files.glide},{files.upsampler}"
    testing.check_prior(prior)
    experts = toys.train_minimal(
        prior=prior, backbone=toys.create_convnet(3, pooled=True), kind=kind, data={"prompted": False}
    )
    guided, unguided = (
        ppap.sample(experts, 1, n=1, strength=strength, sampling={"solver": "ddpm"}).images
        for strength in (1, 0)
    )
    assert guided.shape == (1, 3, 16, 16) and not torch.equal(guided, unguided)


def test_wrong_checkpoint_raises(files, tmp_path):
    torch.save({"model": Path("code would run here")}, tmp_path / "pickled.pt")
    for reference, message in (
        (f"glide:{files.upsampler}", "not GLIDE's base"),
        (f"adm:{files.midas}", "not an unconditional ADM"),
        (f"adm:{files.glide}", "glide:"),
        (f"adm:{tmp_path / 'pickled.pt'}", "Weights only"),
    ):
        with pytest.raises(ppap.ModelError, match=message):
            loading.load_prior(reference)
