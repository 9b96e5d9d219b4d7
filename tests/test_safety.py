"""Cache invalidation, protection of existing files, and privacy of shared files."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from torch import nn

import ppap_framework as ppap
import toys
from ppap_framework import cli
from ppap_framework.files import cache as cache_module
from ppap_framework.files import storage
from ppap_framework.files.output_directory import create_numbered_directory
from ppap_framework.outputs import run
from ppap_framework.sampling.runner import Runner
from ppap_framework.testing import MixturePrior
from ppap_framework.training.trainer import Trainer

SETTINGS = {"flip": 1}


class MeanColor(nn.Module):
    """A model without parameters. `SETTINGS` changes its output for smooth images, but not for noise."""

    def __init__(self, order=(0, 1, 2)):
        super().__init__()
        self.order = list(order)

    def forward(self, rgb):
        is_smooth = rgb.diff().abs().mean((1, 2, 3)) < 0.2
        sign = torch.where(is_smooth, SETTINGS["flip"], 1)
        return 9 * (rgb.mean((2, 3))[:, self.order] - 0.5) * sign[:, None]


def test_teacher_that_differs_only_on_smooth_images_gets_another_key(cache, monkeypatch):
    first = toys.train_minimal(backbone=MeanColor())
    assert toys.train_minimal(backbone=MeanColor()).manifest.id == first.manifest.id
    monkeypatch.setitem(SETTINGS, "flip", -1)
    assert toys.train_minimal(backbone=MeanColor()).manifest.id != first.manifest.id


def test_teachers_without_parameters_are_distinguished(tmp_path):
    toys.train_minimal(backbone=MeanColor(), out=tmp_path)
    assert ppap.load(tmp_path, backbone=MeanColor()).scores
    with pytest.raises(ppap.ModelError, match="another backbone"):
        ppap.load(tmp_path, backbone=MeanColor((2, 1, 0)))


def test_editing_a_function_that_the_prior_calls_invalidates_the_dataset(cache):
    directories = []
    for factor in (1.0, 1.0, 0.99999):
        scope = {"Base": MixturePrior, "ppap": ppap, "__name__": "notebook"}
        source = (
            "class Mine(Base):\n def predict(s, *a): return ppap.Prediction(scaled(Base.predict(s, *a).x0))"
        )
        exec(f"def scaled(x): return {factor} * x\n{source}", scope)
        directories.append(ppap.generate(4, prior=scope["Mine"](8), data={"steps": 2}).directory)
    assert directories[0] == directories[1] != directories[2]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["images/00001.png", "images/metadata.jsonl", "grid.png", "run.json"])
def test_modified_output_file_is_never_replaced(readout, tmp_path, name, overwrite):
    ppap.sample(readout, 1, n=2, out=tmp_path)
    edited = (tmp_path / name).read_bytes() + b"\n"
    (tmp_path / name).write_bytes(edited)
    with pytest.raises(ppap.InputError, match="never replaced"):
        ppap.sample(readout, 1, n=2, out=tmp_path, overwrite=overwrite)
    assert (tmp_path / name).read_bytes() == edited


def test_overwrite_deletes_only_unmodified_output_files(readout, tmp_path):
    ppap.sample(readout, 1, n=4, out=tmp_path)
    for name in ("images/00003.png", "images/00009.png", "README.md"):
        (tmp_path / name).write_text("mine")
    ppap.sample(readout, 2, n=2, out=tmp_path, overwrite=True)
    assert sorted(path.stem for path in tmp_path.glob("images/*.png")) == ["00000", "00001", "00003", "00009"]
    with pytest.raises(ppap.InputError, match=r"README\.md was not written by ppap"):
        readout.save(tmp_path, overwrite=True)


def test_overwrite_preserves_experts_and_the_result_before_a_failure(readout, tmp_path):
    readout.save(tmp_path)
    first = ppap.sample(readout, 1, n=2, out=tmp_path, overwrite=True)
    with pytest.raises(ppap.NumericalError):
        ppap.sample(
            readout, 2, n=2, out=tmp_path, overwrite=True, guidance={"rule": "constant", "scale": 1e38}
        )
    assert (tmp_path / "run.json").exists()
    second = ppap.sample(readout, 2, n=2, out=tmp_path, overwrite=True)
    assert (tmp_path / "experts.safetensors").exists() and not torch.equal(first.images, second.images)


def test_interrupted_run_recomputes_only_its_last_batch(readout, tmp_path, monkeypatch):
    batches, images = [], Runner.generate_images

    def generate_until_interrupted(self, batch):
        batches.append(batch.callback is not None)
        if batches == [True] * 4:
            raise KeyboardInterrupt
        return images(self, batch)

    uninterrupted = ppap.sample(readout, 1, n=10, batch_size=2, out=tmp_path / "uninterrupted")
    monkeypatch.setattr(Runner, "generate_images", generate_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        ppap.sample(readout, 1, n=10, batch_size=2, out=tmp_path / "broken")
    resumed = ppap.sample(readout, 1, n=10, batch_size=2, out=tmp_path / "broken")
    assert sum(batches) == 6 and torch.equal(resumed.images, uninterrupted.images)


def test_large_result_without_output_directory_is_cached_until_deleted(readout, cache, monkeypatch):
    small = ppap.sample(readout, 1, n=5).images
    monkeypatch.setattr(run, "MAX_MEMORY_BYTES", 0)
    result = ppap.sample(readout, 1, n=5)
    with pytest.warns(ppap.PPAPWarning, match="running jobs"):
        assert cache_module.clear_entries([]) == []
    assert len(list(cache.glob("results/*/images/*"))) == 5
    torch.testing.assert_close(result.images, small, atol=0.51 / 255, rtol=0)
    del result
    assert not list(cache.glob("results/*"))


def test_concurrent_training_matches_sequential_training(cache):
    arguments = toys.create_arguments(**toys.MINIMAL_SETTINGS)
    with ThreadPoolExecutor(2) as pool:
        concurrent = list(pool.map(lambda seed: ppap.train(seed=seed, **arguments).states, (1, 2)))
    shutil.rmtree(cache)
    torch.testing.assert_close(
        concurrent, [toys.train_minimal(seed=seed).states for seed in (1, 2)], atol=0, rtol=0
    )


def test_numbered_directory_is_exclusive_and_reused_after_interruption(readout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        pytest.raises(KeyboardInterrupt),
        create_numbered_directory("run", "a") as first,
        create_numbered_directory("run", "a") as second,
    ):
        ppap.sample(readout, 1, n=1, out=first)
        raise KeyboardInterrupt
    assert first != second and not second.exists()
    for command, is_reused in (("b", False), ("a", True), ("a", False)):
        with create_numbered_directory("run", command) as directory:
            assert (directory == first) == is_reused


def test_clearing_the_cache_keeps_entries_of_a_running_job(cache, monkeypatch):
    cleared, fit = [], Trainer.fit
    monkeypatch.setattr(
        Trainer, "fit", lambda *a, **k: cleared.extend(cache_module.clear_entries([])) or fit(*a, **k)
    )
    with pytest.warns(ppap.PPAPWarning, match="running jobs"):
        toys.train_minimal()
    assert cleared == [] and len(cache_module.clear_entries([])) == 3


def test_experts_load_from_a_read_only_cache(cache, tmp_path, monkeypatch):
    expected, original_open, original_mkdir = toys.train_minimal().states, os.open, Path.mkdir

    def make_read_only(original):
        def call_unless_in_cache(path, *rest, **options):
            if Path(path).is_relative_to(cache):
                raise OSError(errno.EROFS, "Read-only file system")
            return original(path, *rest, **options)

        return call_unless_in_cache

    monkeypatch.setattr(os, "open", make_read_only(original_open))
    monkeypatch.setattr(Path, "mkdir", make_read_only(original_mkdir))
    experts = toys.train_minimal()
    torch.testing.assert_close(experts.states, expected, atol=0, rtol=0)
    assert len(ppap.sample(experts, 1, n=1, out=tmp_path / "out")) == 1


def test_a_pipelines_safety_checker_and_watermarker_run():
    checked, marked = toys.create_text_pipeline("sd1"), toys.create_text_pipeline("sdxl")
    checked.run_safety_checker = lambda image, *_: (image * 0, [True] * len(image))
    marked.watermark = SimpleNamespace(apply_watermark=lambda image: image * 0 + 1)
    for pipe, value in ((checked, 0), (marked, 1)):
        assert (ppap.sample(None, prior=pipe, n=1, steps=2).images == value).all()


def test_a_private_upload_never_goes_to_a_public_repository(readout):
    with patch("huggingface_hub.HfApi", autospec=True) as api:
        api().repo_info.return_value = SimpleNamespace(private=False)
        with pytest.raises(ppap.InputError, match="is public"):
            readout.push_to_hub("someone/experts")
        assert not api().upload_folder.called


def test_shared_files_omit_the_home_directory_and_repeat_lists_its_inputs(
    cache, tmp_path, monkeypatch, read_log
):
    home = tmp_path / "someone"
    monkeypatch.setenv("HOME", str(home))
    saved_models = toys.save_tiny_models(home)
    Image.new("RGB", (8, 8), "red").save(home / "photo.png")
    experts = ppap.train(preset=saved_models.recipe, out=home / "out/experts")
    first = ppap.sample(ppap.load(experts.source), ppap.Photo(home / "photo.png"), n=1, out=home / "out/run")
    ppap.evaluate(experts, n=4, sweep=[], judge=saved_models.backbone, out=home / "out/report")
    assert not any(b"someone" in path.read_bytes() for path in home.glob("out/*/*.*"))
    for directory in (home / "out/experts", cache):
        shutil.rmtree(directory)
    assert torch.equal(ppap.repeat(home / "out/run", out=home / "again").images, first.images)
    assert str(home / "photo.png") in read_log()


def test_repeat_uses_the_recorded_blend(saved_models, cache, tmp_path):
    ppap.train(preset=saved_models.recipe, kind="lora")
    first = ppap.run(
        target=1, n=1, preset=saved_models.recipe, kind="lora", lora={"blend": 1}, out=tmp_path / "a"
    )
    assert torch.equal(ppap.repeat(tmp_path / "a", out=tmp_path / "b").images, first.images)


def test_inspect_handles_a_closed_pipe_and_rejects_truncated_weights(readout, tmp_path):
    readout.save(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        [sys.executable, "-m", "ppap_framework", "inspect", tmp_path],
        stdout=writer,
        stderr=subprocess.PIPE,
        check=False,
    )
    os.close(writer)
    assert process.stderr == b""
    storage.write_atomically(
        tmp_path / "experts.safetensors", (tmp_path / "experts.safetensors").read_bytes()[:-9]
    )
    assert cli.main(["inspect", str(tmp_path)]) == 2


def test_a_range_with_no_step_has_no_score(tmp_path):
    experts = toys.train_minimal(training={"ranges": (-2.0, -2.01, -12.0)}, out=tmp_path)
    assert [score.agreement is None for score in experts.scores] == [False, True, False]
    assert "not scored" in repr(experts)
    assert json.loads((tmp_path / "experts.json").read_text())["format"] == 3
