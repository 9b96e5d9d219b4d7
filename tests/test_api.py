import json
from pathlib import Path

import pytest
import torch

import ppap_framework as ppap
import toys
from ppap_framework.models import loading
from ppap_framework.testing import MixturePrior
from ppap_framework.training.dataset_builder import DatasetBuilder

INVALID_ARGUMENTS = [
    ({"n": 0}, "n:"),
    ({"seed": -1}, "seed:"),
    ({"strength": [1, -1]}, "strength:"),
    ({"best_of": 0}, "best_of:"),
    ({"only_satisfied": True, "max_attempts": 0}, "max_attempts"),
    ({"steps": 0}, "steps:"),
    ({"guidance": {"rule": "nonesuch"}}, "nonesuch"),
    ({"target": "missing.png"}, "missing.png"),
    ({"target": [1, ppap.Photo("missing")]}, "missing"),
    ({"mask": "missing.png"}, "missing.png"),
    ({"loss": torch.sum}, "replaces the target"),
    ({"image": "missing.png"}, "missing.png"),
    ({"mask_image": "occupied/notes.txt"}, "image="),
    ({"out": "occupied"}, "other files"),
    ({"out": "occupied/notes.txt/below"}, "Cannot write"),
]


@pytest.mark.parametrize(("arguments", "message"), INVALID_ARGUMENTS)
def test_invalid_argument_raises_before_the_prior_is_loaded(
    readout, arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("occupied").mkdir()
    Path("occupied/notes.txt").touch()
    monkeypatch.setattr(loading, "load_prior", lambda *_: pytest.fail("The prior was loaded."))
    arguments = {"target": 1, "prior": "some/prior", **arguments}
    with pytest.raises(ppap.PPAPError, match=message):
        ppap.run(**arguments)
    with pytest.raises(ppap.PPAPError, match=message):
        ppap.sample(readout, **arguments)


@pytest.mark.parametrize("target", ["dgo", ["dog", "dgo"], {"dgo": 1}, ppap.Not("dgo")])
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_unknown_class_raises_before_the_prior_runs(readout, target, is_pipeline, monkeypatch):
    prior = ppap.Pipeline(toys.create_text_pipeline("sd1")) if is_pipeline else MixturePrior(8)
    backbone = toys.create_convnet(6, pooled=True) if is_pipeline else toys.create_classifier()
    monkeypatch.setattr(type(prior.denoiser), "forward", lambda *_, **__: pytest.fail("The prior ran."))
    with pytest.raises(ppap.InputError, match="no class 'dgo'"):
        ppap.run("classifier", target, prior=prior, backbone=backbone, options={"labels": toys.CLASS_NAMES})
    with pytest.raises(ppap.InputError, match="no class"):
        ppap.sample(readout, target, prior=prior)


def test_generate_extends_a_saved_dataset_but_never_shrinks_it(tmp_path):
    arguments = {"prior": MixturePrior(8), "out": tmp_path, "data": {"steps": 2, "shard": 4}}
    ppap.generate(8, **arguments)
    assert len(ppap.generate(16, **arguments)) == 16
    with pytest.raises(ppap.InputError, match="already holds 16 images"):
        ppap.generate(8, **arguments)
    assert json.loads((tmp_path / "set.json").read_text())["images"] == 16

    for path in sorted(tmp_path.glob("images/*"))[2:]:  # as if the larger job had been interrupted
        path.unlink()
    assert len(list(ppap.generate(12, **arguments))) == 12


def create_updated_classifier():
    model = toys.create_classifier()
    model[-1].weight.data *= 1.1
    return model


def test_warm_start_reuses_the_dataset_and_outperforms_training_from_scratch(monkeypatch):
    experts = toys.train()
    monkeypatch.setattr(DatasetBuilder, "_compute_shard", lambda *_: pytest.fail("Images were generated."))
    updated = ppap.train("classifier", backbone=create_updated_classifier(), init_from=experts)
    assert updated.recipe == experts.recipe and updated.prior is experts.prior
    assert updated.manifest.backbone.fingerprint != experts.manifest.backbone.fingerprint
    from_scratch = toys.train(backbone=create_updated_classifier(), training={"steps": 10})
    assert updated.scores[0].loss < from_scratch.scores[0].loss / 2


@pytest.mark.parametrize("kind", ["readout", "lora"])
def test_warm_start_from_a_directory_needs_no_earlier_teacher(kind, tmp_path):
    experts = toys.train_minimal(kind=kind, out=tmp_path)
    arguments = {"backbone": create_updated_classifier(), "device": "cpu", "precision": "fp32"}
    expected = ppap.run(target=1, n=2, init_from=experts, **arguments)
    actual = ppap.run(target=1, n=2, init_from=tmp_path, prior=MixturePrior(8), **arguments)
    assert actual.run.guides[0].experts.manifest.id == expected.run.guides[0].experts.manifest.id
    assert torch.equal(actual.images, expected.images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"task": "depth"}, "the task 'classifier'"), ({}, "updated teacher"), ({"init_from": 3}, "directory")],
)
def test_warm_start_rejects_invalid_arguments(readout, arguments, message):
    with pytest.raises(ppap.InputError, match=message):
        ppap.train(**{"init_from": readout, **arguments})


def test_run_and_sample_pass_on_editing_and_filtering_arguments(readout):
    original = toys.get_component_images()[0].clamp(0, 1)
    mask = torch.zeros(8, 8)
    mask[:, :4] = 1
    editing = {"n": 2, "image": original, "denoising_strength": 0.8, "mask_image": mask}
    edited = ppap.sample(readout, 1, **editing).images
    torch.testing.assert_close(edited[..., 4:], original[:, :, 4:].expand(2, -1, -1, -1))
    assert (edited[..., :4] - original[..., :4]).abs().mean() > 0.02
    assert torch.equal(ppap.run(target=1, **toys.create_arguments(**editing)).images, edited)

    filtering = {"n": 3, "strength": 0.01, "only_satisfied": True, "max_attempts": 200}
    filtered = ppap.run(target=1, **toys.create_arguments(**filtering)).images
    assert toys.find_nearest_component(filtered).tolist() == [1, 1, 1]
