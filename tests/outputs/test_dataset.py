"""The dataset that a run writes: its metadata, its summary, and the reuse of its images."""

import json
import os
import sys
import threading

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework.contracts.teacher import Teacher
from ppap_framework.files import output_directory, paths
from ppap_framework.outputs import dataset_writer, run, run_record
from ppap_framework.records import read_record
from ppap_framework.sampling.runner import ImageBatch, Runner


def read_rows(directory):
    return [json.loads(line) for line in (directory / "images/metadata.jsonl").read_text().splitlines()]


def read_image_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("images/*.png")}


def load_dataset(directory):
    cache_directory = str(directory.with_name("datasets"))
    return datasets.load_dataset("imagefolder", data_dir=str(directory), cache_dir=cache_directory)["train"]


@pytest.fixture
def guided_flags(monkeypatch):
    """For each image that has been sampled, whether it was guided."""
    flags, generate_images = [], Runner.generate_images

    def record_batch(self, batch):
        flags.extend([batch.callback is not None] * len(batch.generators))
        return generate_images(self, batch)

    monkeypatch.setattr(Runner, "generate_images", record_batch)
    return flags


@pytest.fixture
def invalid_images(monkeypatch):
    """The safety checker blanks image 1, and image 2 is white, for which the teacher returns NaN."""
    generate_images, predict_resized = Runner.generate_images, Teacher.predict_resized

    def replace_images(self, batch):
        rgb, indices = generate_images(self, batch).rgb, torch.tensor(list(batch.indices))
        rgb[indices == 1], rgb[indices == 2] = 0, 1
        return ImageBatch(rgb, frozenset(row for row, index in enumerate(indices) if index == 1))

    def overflow_on_white(self, rgb):
        outputs = predict_resized(self, rgb)
        outputs[(rgb == 1).flatten(1).all(1)] = torch.nan
        return outputs

    monkeypatch.setattr(Runner, "generate_images", replace_images)
    monkeypatch.setattr(Teacher, "predict_resized", overflow_on_white)


def test_a_batch_is_written_while_the_next_is_sampled(readout, tmp_path, monkeypatch):
    generate_images, write_images = Runner.generate_images, dataset_writer.write_images
    second_batch_started, overlaps = threading.Event(), []

    def signal_second_batch(self, batch):
        if 1 in batch.indices:
            second_batch_started.set()
        return generate_images(self, batch)

    def wait_and_write(directory, run, batch):
        if batch and batch[0].index == 0:
            overlaps.append(second_batch_started.wait(30))
        write_images(directory, run, batch)

    monkeypatch.setattr(Runner, "generate_images", signal_second_batch)
    monkeypatch.setattr(dataset_writer, "write_images", wait_and_write)
    ppap.sample(readout, 1, n=2, batch_size=1, out=tmp_path)
    assert overlaps == [True] and len(read_rows(tmp_path)) == 2


def test_each_row_has_the_target_seed_and_verdict_of_its_image(readout, tmp_path):
    result = ppap.sample(readout, [1, 4, 2], n=8, seed=3, out=tmp_path)
    rows = read_rows(tmp_path)
    assert [(row["target"], row["seed"]) for row in rows] == [([1, 4, 2][k % 3], 3) for k in range(8)]
    pixels = np.stack([Image.open(tmp_path / "images" / row.pop("file_name")) for row in rows])
    predicted = readout.teacher.predict_resized(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).argmax(1)
    assert [row["agreement"] for row in rows] == [predicted[row["index"]] == row["target"] for row in rows]
    assert rows == result.metadata == ppap.sample(readout, [1, 4, 2], n=8, seed=3).metadata


def test_datasets_loads_the_directory_with_its_maps(readout, tmp_path):
    depth = toys.train_minimal("depth", backbone=toys.create_convnet(1))
    guides = [
        ppap.Guide(depth, ppap.Photo(toys.get_component_images()[0])),
        ppap.Guide(readout, [1, "2", ppap.Photo(toys.get_component_images()[1])]),
    ]
    result = ppap.sample(guides, n=4, out=tmp_path / "out")
    loaded = load_dataset(tmp_path / "out")
    assert len(loaded) == 4 and loaded[3]["target_2"] == "1"
    assert np.array_equal(loaded[3]["image"], result.pil()[3])
    expected = depth.task.draw(depth.teacher.predict_resized(result.images)[3])[0]
    assert np.allclose(np.array(loaded[3]["map"]) / 65535, expected, atol=1e-3)


@pytest.mark.parametrize("storage", ["memory", "cache", "directory", "resumed"])
def test_invalid_images_are_marked_counted_and_reported(
    readout, tmp_path, monkeypatch, invalid_images, storage
):
    directory = tmp_path / "out"
    if storage == "cache":
        monkeypatch.setattr(run, "MAX_MEMORY_BYTES", 0)
    with pytest.warns(ppap.PPAPWarning) as caught:
        if storage == "resumed":
            ppap.sample(readout, 1, n=3, out=directory)
        result = ppap.sample(readout, 1, n=4, out=directory if storage in ("directory", "resumed") else None)
        if not directory.exists():
            result.save(directory)
    messages = [str(warning.message) for warning in caught]
    assert sum("blanked 1 of 4" in message for message in messages) == 1
    assert sum("not finite for 1 of 4" in message for message in messages) == 1
    for rows in (result.metadata, read_rows(directory)):
        assert [row["blanked"] for row in rows] == [False, True, False, False]
        assert [row["non_finite"] for row in rows] == [False, False, True, False]
        assert [row["satisfied"] for row in rows] == ["verdict" in row for row in rows] == [1, 0, 0, 1]
    summary = json.loads((directory / "run.json").read_text())["summary"]
    assert (summary["unsatisfied"], summary["blanked"], summary["non_finite"]) == (2, 1, 1)
    assert result.metrics(unguided=False)[0].value == 0.5
    assert result.losses[0].isnan().tolist() == [False, True, True, False]
    if storage == "directory":
        assert list(load_dataset(directory)["blanked"]) == [False, True, False, False]


def test_several_guides_report_their_own_and_the_joint_satisfied_rate(readout, tmp_path, read_log):
    guides = [ppap.Guide(readout, [1, 1, 2, 2]), ppap.Guide(readout, [1, 3, 2, 2], strength=0)]
    result = ppap.sample(guides, out=tmp_path)
    metrics = result.metrics()
    assert [metric.guide for metric in metrics] == ["guide 1 (classifier)", "guide 2 (classifier)"]
    assert [(metric.satisfied, metric.joint_satisfied) for metric in metrics] == [(1, 0.75), (0.75, 0.75)]
    assert "3 of 4 images (75%) satisfy every guide; 1 are unsatisfied" in read_log()


def test_larger_n_extends_a_directory_and_smaller_n_deletes_nothing(
    readout, tmp_path, guided_flags, monkeypatch
):
    monkeypatch.setattr(run, "MAX_MEMORY_BYTES", 0)
    first = ppap.sample(readout, [1, 2], n=3, out=tmp_path)
    first_files = read_image_files(tmp_path)
    extended = ppap.sample(readout, [1, 2, 1, 5], n=7, out=tmp_path)
    assert guided_flags == [True] * 7 and first_files.items() < read_image_files(tmp_path).items()
    assert [row["target"] for row in read_rows(tmp_path)] == [1, 2, 1, 5, 1, 2, 1]
    assert torch.equal(first.images, extended.images[:3])
    expected = ppap.sample(readout, [1, 2, 1, 5], n=7).images
    torch.testing.assert_close(extended.images, expected, atol=0.005, rtol=0)
    for targets, n, message in (([1, 2], 2, "and more"), ([2, 1], 9, "other settings, targets or seed")):
        with pytest.raises(ppap.InputError, match=message):
            ppap.sample(readout, targets, n=n, out=tmp_path)
    assert len(read_image_files(tmp_path)) == len(read_rows(tmp_path)) == 7


def test_finished_file_is_hashed_once(readout, tmp_path, monkeypatch):
    ppap.sample(readout, 1, n=3, out=tmp_path)
    monkeypatch.setattr(run, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(
        output_directory.OutputDirectory,
        "read_file",
        lambda self, entry: (self.path / entry.name).read_bytes(),
    )
    hashed, compute_sha256 = [], output_directory._compute_sha256
    monkeypatch.setattr(
        output_directory, "_compute_sha256", lambda content: hashed.append(content) or compute_sha256(content)
    )
    ppap.sample(readout, 1, n=4, out=tmp_path)
    assert hashed.count(read_image_files(tmp_path)["00000.png"]) == 1


def test_unguided_baseline_is_sampled_only_on_request(readout, tmp_path, cache, guided_flags):
    result = ppap.sample(readout, 1, n=12, out=tmp_path / "out")
    assert result.metrics(unguided=False)[0].chance is None and guided_flags == [True] * 12
    ppap.sample(readout, 1, n=12, out=tmp_path / "out", grid=True)
    assert guided_flags == [True] * 12 + [False] * 12
    assert result._repr_png_() == (tmp_path / "out/grid.png").read_bytes()
    (metric,), unguided = result.metrics(), ppap.sample(readout, 1, n=12, strength=0).images
    accuracies = [
        float((readout.teacher.predict_resized(rgb).argmax(1) == 1).float().mean())
        for rgb in (result.images, unguided)
    ]
    assert [metric.value, metric.chance] == pytest.approx(accuracies)


def test_permutation_baseline_scores_each_image_against_the_other_targets(readout):
    targets = torch.tensor([0, 0, 0, 1, 1, 2])
    result = ppap.sample(readout, targets.tolist())
    matches = (readout.teacher.predict_resized(result.images).argmax(1)[:, None] == targets).numpy()
    (metric,) = result.metrics()
    assert metric.value == pytest.approx(matches.trace() / 6)
    assert metric.chance == pytest.approx((matches.sum() - matches.trace()) / 30)


@pytest.mark.parametrize("task", ["classifier", "segmentation"])
def test_dataset_has_no_verdicts_until_the_teacher_is_passed(tmp_path, read_log, task):
    backbone, directory = toys.create_convnet(3, pooled=task == "classifier"), tmp_path / "out"
    trained = toys.train_minimal(task, backbone=backbone, out=tmp_path / "experts")
    target = 1 if task == "classifier" else ppap.Map(np.eye(8, dtype=np.uint8), classes={0: 0, 1: 2})
    without_teacher = ppap.load(trained.source, prior=trained.prior)
    result = ppap.sample(without_teacher, target, n=2, out=directory, grid=True)
    assert read_log().count("no verdicts") == 1 and result.metrics() == []
    assert set(read_rows(directory)[1]) == {"file_name", "index", "seed", "target", "attempt", "blanked"}
    assert (directory / "grid.png").exists()
    with pytest.raises(ppap.ModelError, match="best_of needs the teacher"):
        ppap.sample(without_teacher, target, best_of=2)
    with_teacher = ppap.load(trained.source, prior=trained.prior, backbone=backbone)
    assert torch.equal(ppap.sample(with_teacher, target, n=2, out=directory).images, result.images)
    assert all("verdict" in row for row in read_rows(directory))
    assert len(ppap.sample(without_teacher, target, n=3, out=directory)) == 3


def test_metadata_has_the_shortest_distinct_paths(readout, tmp_path):
    files = [tmp_path / "confidential" / name for name in ("a/0.png", "b/0.png", "b/1.png")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(file)
    ppap.sample(readout, [ppap.Photo(file) for file in files], out=tmp_path / "out")
    targets = [json.loads(row["target"]) for row in read_rows(tmp_path / "out")]
    assert targets == [{"photo": "a/0.png"}, {"photo": "b/0.png"}, {"photo": "1.png"}]


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems require Unicode names.")
def test_non_utf8_file_name_gives_a_loadable_dataset_and_a_usable_record(readout, tmp_path):
    file = tmp_path / os.fsdecode(b"caf\xe9.png")
    Image.new("RGB", (8, 8), "red").save(file)
    ppap.sample(readout, ppap.Photo(file), n=1, out=tmp_path / "out")
    assert load_dataset(tmp_path / "out")[0]["target"].startswith('{"photo": "caf\\')
    record = read_record(tmp_path / "out/run.json", run_record.RunRecord, run_record.FORMAT)
    assert record.with_paths(paths.expand_home).guides[0].target == {"photo": str(file)}
