import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ppap_framework as ppap
import toys
from ppap_framework.experts.manifest import FORMAT
from ppap_framework.testing import MixturePrior

RELEASED_DIRECTORIES = [Path(__file__).parents[1] / "data" / f"format-{number}" for number in (1, 2, 3)]


def load_saved_experts(directory):
    return ppap.load(directory, backbone=toys.create_classifier(), prior=MixturePrior(8), precision="fp32")


@given(seed=st.integers(0, 1000), target=st.integers(0, 5))
def test_save_then_load_gives_the_same_images(experts, tmp_path_factory, seed, target):
    loaded = load_saved_experts(experts.save(tmp_path_factory.mktemp("saved")))
    assert loaded.scores == experts.scores
    assert torch.equal(*(ppap.sample(item, target, n=2, seed=seed).images for item in (experts, loaded)))


def test_a_module_teacher_must_be_passed_to_be_used_and_must_be_the_same(readout, tmp_path):
    readout.save(tmp_path)
    with pytest.raises(ppap.ModelError, match="backbone="):
        ppap.load(tmp_path).teacher.load_backbone()
    with pytest.raises(ppap.ModelError, match="another backbone"):
        ppap.load(tmp_path, backbone=toys.create_classifier(seed=1))
    with pytest.raises(ppap.ModelError, match="prior="):
        ppap.sample(ppap.load(tmp_path, backbone=toys.create_classifier()), 1)


def edit_manifest(directory, change):
    record = json.loads((directory / "experts.json").read_text())
    change(record)
    (directory / "experts.json").write_text(json.dumps(record))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-40])


def edit_tensors(directory, change):
    tensors = {name: value.clone() for name, value in load_file(directory / "experts.safetensors").items()}
    change(tensors, next(name for name in tensors if name.startswith("1.") and name.endswith("bias")))
    save_file(tensors, directory / "experts.safetensors")


@pytest.mark.parametrize(
    "damage, message",
    [
        (
            lambda directory: edit_manifest(
                directory, lambda record: record.update(format=FORMAT + 1, new=1)
            ),
            "format 4.*Upgrade",
        ),
        (lambda directory: edit_manifest(directory, lambda record: record.pop("floors")), "floors"),
        (
            lambda directory: edit_manifest(directory, lambda record: record.update(padding=" " * 2**24)),
            "limit",
        ),
        (
            lambda directory: edit_manifest(
                directory, lambda record: record["space"].update(shape=[3, 8192, 8192], downscale=9)
            ),
            "limits",
        ),
        (lambda directory: truncate_file(directory / "experts.json"), "truncated"),
        (lambda directory: truncate_file(directory / "experts.safetensors"), "truncated"),
        (lambda directory: (directory / "experts.safetensors").unlink(), "missing"),
        (
            lambda directory: edit_tensors(directory, lambda tensors, name: tensors.pop(name)),
            "bias is missing",
        ),
        (lambda directory: edit_tensors(directory, lambda tensors, name: tensors[name].add_(1)), "not those"),
    ],
)
def test_damaged_files_raise_format_error_with_the_cause(experts, tmp_path, damage, message):
    damage(experts.save(tmp_path))
    with pytest.raises(ppap.FormatError, match=message):
        load_saved_experts(tmp_path)


def test_local_models_load_on_this_machine_but_their_paths_are_not_shared(saved_models, tmp_path):
    experts = ppap.train(preset=saved_models.recipe, out=tmp_path)
    assert not any(
        str(Path(saved_models.prior).parent).encode() in path.read_bytes() for path in tmp_path.iterdir()
    )
    assert torch.equal(*(ppap.sample(item, "horse", n=1).images for item in (experts, ppap.load(tmp_path))))


def test_a_manifest_cannot_name_a_path_or_a_module(saved_models, tmp_path):
    ppap.train(preset=saved_models.recipe, out=tmp_path)
    for reference in (
        saved_models.backbone,
        "hf:../backbone",
        "timm:local-dir:~/x",
        "hf:C:\\models",
        f"hf:{'a' * 300}/../x",
    ):
        edit_manifest(
            tmp_path, lambda record, reference=reference: record["backbone"].update(reference=reference)
        )
        with pytest.raises(ppap.ModelError, match="never followed"):
            ppap.load(tmp_path)
    edit_manifest(tmp_path, lambda record: record.update(task="os:system"))
    with pytest.raises(ppap.PluginError, match="No task is called"):
        ppap.load(tmp_path)


def test_experts_upload_to_the_hub_and_load_by_id(readout, tmp_path):
    with patch("huggingface_hub.HfApi", autospec=True) as api:
        api().create_repo.return_value.repo_id = "someone/experts"
        api().upload_folder.side_effect = lambda repo_id, folder_path: shutil.copytree(
            folder_path, tmp_path / "hub"
        )
        readout.push_to_hub("someone/experts")
    assert api().create_repo.call_args.kwargs["private"] is True
    model_card = (tmp_path / "hub" / "README.md").read_text()
    assert "model-labelled" in model_card and "ppap.load('someone/experts')" in model_card
    with patch("huggingface_hub.snapshot_download", autospec=True, return_value=str(tmp_path / "hub")):
        assert load_saved_experts("someone/experts").scores == readout.scores


@pytest.mark.parametrize("data", RELEASED_DIRECTORIES, ids=lambda directory: directory.name)
@pytest.mark.parametrize("name", ["readout", "lora", "map"])
def test_experts_saved_by_a_release_still_open(data, name):
    backbone = toys.create_convnet(1) if name == "map" else toys.create_classifier()
    backbone.load_state_dict(load_file(data / f"{name}-backbone.safetensors"))
    experts = ppap.load(data / name, backbone=backbone, prior=MixturePrior(8), precision="fp32")
    images = ppap.sample(experts, ppap.Photo(toys.get_component_images()[3]), n=24).images
    assert (toys.find_nearest_component(images) == 3).float().mean() > 0.7
    saved = json.loads((data / name / "experts.json").read_text())
    assert [score.loss for score in experts.scores] == [score["loss"] for score in saved["scores"]]
    new_keys = {"since": "min_log_snr", "until": "max_log_snr", "reach": "max_polyak_ratio"}
    calibration = {new_keys.get(key, key): value for key, value in (saved.get("calibration") or {}).items()}
    loaded_calibration = experts.manifest.model_dump(mode="json", exclude_unset=True)["calibration"]
    for trial in calibration.get("trials", []) if saved["format"] == 2 else []:
        trial["settings"] = {"cap": trial.pop("cap")}
        trial["realism"] = {name: trial.pop(name) for name in ("novelty", "contrast")}
    assert loaded_calibration == (calibration or None)
    if name == "map":
        assert experts.task.options.error == (
            "absolute" if saved["format"] == 1 else saved["options"]["error"]
        )


@pytest.mark.parametrize("data", RELEASED_DIRECTORIES, ids=lambda directory: directory.name)
def test_a_dataset_saved_by_a_release_still_opens(data):
    experts = toys.train_minimal(data={"folder": data / "set"})
    assert len(experts.scores) == 2 and experts.manifest.taps == {"features": 9}
