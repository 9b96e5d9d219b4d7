import json
from collections import Counter

import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework import registry
from ppap_framework.files import images
from ppap_framework.files.cache import clear_entries, list_entries
from ppap_framework.testing import MixturePrior
from ppap_framework.training.batches import RangeBatches
from ppap_framework.training.calibration import Calibrator
from ppap_framework.training.dataset_builder import DatasetBuilder
from ppap_framework.training.image_dataset import ImageDataset
from ppap_framework.training.labels import Labels
from ppap_framework.training.trainer import Trainer
from ppap_plugins.tasks.classifier import Classifier


@pytest.fixture
def read_stage_counts(cache, monkeypatch):
    """A function that returns how many shards or experts each stage has computed since its last call."""
    counts = Counter()

    def count_calls(stage, owner, method_name):
        method = getattr(owner, method_name)

        def call_method(*args, **kwargs):
            counts[stage] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, method_name, call_method)

    count_calls("generate", DatasetBuilder, "_compute_shard")
    count_calls("label", Labels, "_compute_shard")
    count_calls("train", Trainer, "fit")

    def read_and_reset():
        result = dict(counts)
        counts.clear()
        return result

    return read_and_reset


def test_experts_have_a_lower_loss_than_the_teacher_on_noisy_images(experts):
    score = experts.scores[1]
    assert score.learned and score.loss < score.chance_loss
    assert sum(score.untouched_loss - score.loss for score in experts.scores[1:]) > 0
    assert f"{score.untouched_loss:.3g}" in repr(experts)


def test_expert_at_the_permutation_baseline_causes_a_warning(cache):
    with pytest.warns(ppap.PPAPWarning, match="2 learned nothing"):
        experts = toys.train(kind="lora", training={"ranges": (0.0, -9.9, -10.2)})
    assert experts.scores[0].learned and not experts.scores[2].learned


def test_time_estimate_is_logged_before_generation(cache, read_log, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(DatasetBuilder, "_compute_shard", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        toys.train_minimal(training={"calibrate": False})
    assert "label 8 images, train 2 readout experts. About" in read_log()


def test_cached_stages_are_reused(read_stage_counts):
    toys.train_minimal()
    assert read_stage_counts() == {"generate": 2, "label": 2, "train": 2}
    toys.train_minimal(guidance={"cap": 0.1}, sampling={"steps": 7})
    assert read_stage_counts() == {}
    toys.train_minimal(kind="lora", data={"taps": None})
    assert read_stage_counts() == {"train": 2}
    toys.train_minimal("depth", backbone=toys.create_convnet(1))
    assert read_stage_counts() == {"label": 2, "train": 2}
    toys.train_minimal(data={"images": 12})
    assert read_stage_counts() == {"generate": 1, "label": 1, "train": 2}


@pytest.mark.parametrize(
    "change, stages",
    [
        ({"backbone": toys.create_classifier(seed=1)}, {"label", "train"}),
        ({"options": {"groups": {"a": [0, 1]}}}, {"label", "train"}),
        ({"training": {"learning_rate": 1e-4}}, {"train"}),
        ({"prior": MixturePrior(8, components=5)}, {"generate", "label", "train"}),
        ({"data": {"steps": 4}}, {"generate", "label", "train"}),
        ({"seed": 1}, {"generate", "label", "train"}),
    ],
)
def test_changed_input_invalidates_dependent_stages(read_stage_counts, change, stages):
    toys.train_minimal()
    read_stage_counts()
    toys.train_minimal(**change)
    assert set(read_stage_counts()) == stages


def test_new_plugin_version_invalidates_labels_and_experts(read_stage_counts, monkeypatch):
    toys.train_minimal()
    read_stage_counts()
    monkeypatch.setattr(registry, "get_plugin_version", lambda group, name: "9" if group == "tasks" else None)
    toys.train_minimal()
    assert set(read_stage_counts()) == {"label", "train"}


def test_edited_transfer_loss_invalidates_experts(read_stage_counts):
    for factor in (1, 2):
        scope = {"Classifier": Classifier}
        exec(
            f"class CustomTask(Classifier):\n"
            f" def transfer_loss(self, a, b): return {factor} * (a - b).abs().mean(1)",
            scope,
        )
        toys.train_minimal(scope["CustomTask"])
        assert "train" in read_stage_counts()


@pytest.mark.parametrize(
    "invalid_arguments, message",
    [
        ({"target": "unicorn"}, "no class"),
        ({"target": "missing.png"}, "no file"),
        ({"out": __file__ + "/below"}, "Cannot write"),
        ({"training": {"ranges": [-index / 20 for index in range(101)]}}, "training.ranges"),
        ({"n": -1}, "n:"),
        ({"data": {"max_gb": 1e-6}}, "max_gb"),
        ({"data": {"taps": ["nowhere"]}}, "no module"),
        ({"training": {"trackers": ["nonesuch"]}}, "nonesuch"),
        ({"backbone": toys.create_convnet(2)}, "scores shaped"),
        ({"prior": toys.create_pixel_pipeline(), "data": {"taps": ["time_embedding"]}}, "is not a .* map"),
        ({"kind": "lora", "backbone": torch.nn.Flatten(), "lora": {"time_conditioned": True}}, "batch norms"),
    ],
)
def test_invalid_arguments_raise_before_any_stage_runs(read_stage_counts, invalid_arguments, message):
    with pytest.raises(ppap.PPAPError, match=message):
        ppap.run(**toys.create_arguments(**{"target": 1, **invalid_arguments}))
    assert read_stage_counts() == {}


def test_calibration_is_cached_separately_from_the_weights(read_stage_counts, tmp_path, monkeypatch):
    calibrated = {"training": {"calibrate": True}}
    assert toys.train_minimal(training={"calibrate": False}).manifest.calibration is None
    read_stage_counts()
    clear_entries(["sets"])
    calibration = toys.train_minimal(**calibrated).manifest.calibration
    assert set(read_stage_counts()) == {"generate", "label"}
    with monkeypatch.context() as patch:
        patch.setattr(Calibrator, "run", lambda _: pytest.fail("Calibration was repeated."))
        assert toys.train_minimal(guidance={"cap": 0.1}, **calibrated).manifest.calibration == calibration
    monkeypatch.setenv("PPAP_CACHE", str(tmp_path / "other"))
    assert toys.train_minimal(**calibrated).manifest.calibration == calibration
    assert toys.train_minimal(training={"calibrate": False}).manifest.calibration is None


def test_edited_guidance_loss_repeats_only_calibration(read_stage_counts, monkeypatch):
    class ScaledLoss(Classifier):
        def guidance_loss(self, output, target):
            return 4 * super().guidance_loss(output, target)

    original = toys.train_minimal(training={"calibrate": True}).manifest
    read_stage_counts()
    edited = toys.train_minimal(ScaledLoss, training={"calibrate": True}).manifest
    assert read_stage_counts() == {} and edited.id != original.id
    assert edited.calibration.scale == pytest.approx(original.calibration.scale / 4)


@pytest.mark.parametrize(
    "corrupt_labels, message",
    [
        (lambda labels: labels.repeat(1, 2), r"shape \(4, 12\).* image 4\. Expected \(4, 6\)"),
        (lambda labels: labels.index_fill(0, torch.tensor(2), torch.nan), r"not finite.* image 6\."),
    ],
)
def test_invalid_label_error_names_the_image(cache, monkeypatch, corrupt_labels, message):
    compute_shard = Labels._compute_shard

    def corrupt_second_shard(self, shard):
        if shard.start:
            compute_raw = self.teacher.raw
            self.teacher.raw = lambda rgb: corrupt_labels(compute_raw(rgb))
        return compute_shard(self, shard)

    monkeypatch.setattr(Labels, "_compute_shard", corrupt_second_shard)
    with pytest.raises(ppap.PPAPError, match=message):
        toys.train_minimal()


def test_run_needs_no_target(cache):
    result = ppap.run(**toys.create_arguments(n=20))
    assert toys.find_nearest_component(result.images).bincount().max() >= 16


def test_non_finite_loss_error_names_the_step(cache, monkeypatch):
    monkeypatch.setattr(Classifier, "transfer_loss", lambda self, a, b: (a * 0).sqrt().sum(1))
    with pytest.raises(ppap.NumericalError, match=r"expert 0 \(classifier\) is not finite at step 1\."):
        toys.train_minimal()


def test_a_readout_needs_no_gradient_from_its_backbone():
    class NonDifferentiable(torch.nn.Module):
        def forward(self, rgb):
            return torch.nn.functional.one_hot(toys.find_nearest_component(rgb.detach()), 6) * 5.0

    result = ppap.sample(toys.train(backbone=NonDifferentiable()), 2, n=20)
    assert (toys.find_nearest_component(result.images) == 2).float().mean() > 0.8
    with pytest.raises(ppap.PPAPError, match="readout"):
        toys.train_minimal(backbone=NonDifferentiable(), kind="lora")


@pytest.fixture
def image_directory(tmp_path):
    for index in range(48):
        image = images.to_pil(toys.get_component_images(24)[index % 6]).resize((16 + index, 16 + index))
        mode, suffix = [("RGB", "JPG"), ("RGBA", "png"), ("P", "PNG"), ("CMYK", "tif")][index // 6 % 4]
        path = tmp_path / "images" / str(index % 6) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.convert(mode).save(path)
    for filename in ("notes.txt", "Thumbs.db", "._0.jpg", ".DS_Store"):
        (tmp_path / "images" / filename).write_text("not an image")
    return tmp_path / "images"


@pytest.mark.parametrize("settings", [{"kind": "readout"}, {"kind": "lora"}, {"data": {"labelled": True}}])
def test_training_on_a_directory_of_mixed_image_formats(image_directory, settings):
    experts = toys.train(**{**settings, "data": {"folder": image_directory, **settings.get("data", {})}})
    assert (toys.find_nearest_component(ppap.sample(experts, 5, n=20).images) == 5).float().mean() > 0.7


def test_modified_or_corrupt_image_file_is_detected(image_directory, read_stage_counts):
    toys.train_minimal(data={"folder": image_directory})
    read_stage_counts()
    Image.new("L", (9, 5)).save(image_directory / "0" / "0.JPG")
    toys.train_minimal(data={"folder": image_directory})
    assert "generate" in read_stage_counts()
    (image_directory / "0" / "0.JPG").write_text("oops")
    with pytest.raises(ppap.InputError, match=r"0\.JPG"):
        toys.train_minimal(data={"folder": image_directory})


def test_saved_dataset_is_validated_and_never_modified(tmp_path, read_stage_counts):
    settings = {"prior": MixturePrior(8), "precision": "fp32", "data": toys.MINIMAL_SETTINGS["data"]}
    dataset = ppap.generate(out=tmp_path / "dataset", **settings)
    assert torch.equal(torch.stack(list(dataset)), torch.stack(list(ppap.generate(**settings))))
    with pytest.raises(ppap.InputError, match="already holds"):
        ppap.generate(out=dataset.directory, seed=1, **settings)
    original_paths = sorted(dataset.directory.rglob("*"))
    read_stage_counts()
    toys.train_minimal(data={"folder": dataset.directory})
    assert "generate" not in read_stage_counts() and sorted(dataset.directory.rglob("*")) == original_paths

    shard = dataset.get_shard_path("images", dataset.shards[1])
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ppap.FormatError, match="truncated"):
        list(dataset)
    shard.unlink()
    with pytest.raises(ppap.FormatError, match="missing"):
        ImageDataset.open(dataset.directory)
    (dataset.directory / "set.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ppap.FormatError, match="Upgrade"):
        ImageDataset.open(dataset.directory)


def test_dataset_larger_than_window_mb_is_streamed(cache, monkeypatch):
    loads, load_columns = [], RangeBatches._load_columns

    def record_load(self, shards, is_validation):
        loads.append(shards)
        return load_columns(self, shards, is_validation)

    monkeypatch.setattr(RangeBatches, "_load_columns", record_load)
    settings = {"prior": MixturePrior(32), "backbone": toys.create_classifier(32), "kind": "lora"}
    toys.train_minimal(
        data={"images": 400, "shard": 20, "held_out": 4}, training={"window_mb": 1, "steps": 10}, **settings
    )
    assert max(map(len, loads)) * 20 * 3 * 32 * 32 * 4 <= 2**20
    assert len({shard for shards in loads for shard in shards}) == 20


def test_gradient_accumulation_gives_the_same_weights():
    single_pass, accumulated = (
        toys.train(readout={"noise": 0}, training={"accumulate": count}) for count in (1, 4)
    )
    torch.testing.assert_close(single_pass.states, accumulated.states, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains(precision, monkeypatch):
    monkeypatch.setattr(ppap.Backbone, "half_precision", True)
    assert toys.train(kind="lora", precision=precision).scores[0].agreement > 0.9


def test_bf16_lora_weights_are_close_to_fp32_weights(monkeypatch):
    monkeypatch.setattr(ppap.Backbone, "half_precision", True)
    settings = {"backbone": toys.create_convnet(1), "kind": "lora", "training": {"steps": 40, "ranges": 1}}
    states = (
        toys.train_minimal("depth", precision=precision, **settings).states[0]
        for precision in ("fp32", "bf16")
    )
    full, half = (
        torch.cat([tensor.flatten() for name, tensor in state.items() if "lora_B" in name])
        for state in states
    )
    assert (half - full).norm() < 0.2 * full.norm()


def test_paper_preset_trains_and_samples(cache):
    settings = {
        "data": {"images": 600, "shard": 100, "batch_size": 100},
        "training": {"steps": 4, "batch_size": 8},
    }
    experts = ppap.train(preset="paper", backbone=toys.create_classifier(), prior=MixturePrior(8), **settings)
    assert len(experts.states) == 5 and len(list(cache.glob("sets/*/labels-*/*"))) < 6
    assert ppap.sample(experts, 1, n=2).images.isfinite().all()


def test_student_backbone_is_saved_with_the_experts(saved_models, tmp_path):
    teacher = toys.create_convnet(3, pooled=True)
    experts = toys.train_minimal(
        backbone=teacher, kind="lora", lora={"student": saved_models.backbone}, out=tmp_path
    )
    loaded = ppap.load(tmp_path, backbone=teacher, prior=experts.prior, precision="fp32")
    assert any("resnet" in name for name in loaded.states[0])
    assert torch.equal(*(ppap.sample(collection, 1, n=1).images for collection in (experts, loaded)))


def test_losses_are_logged_to_accelerate_trackers(cache, monkeypatch):
    from accelerate import tracking

    logged = []

    class Tracker(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "wandb", False, None

        def __init__(self, *args, **kwargs): ...

        def log(self, values, step, **kwargs):
            logged.append((step, *values))

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "wandb", Tracker)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: [tracking.LoggerType.WANDB])
    toys.train_minimal(training={"trackers": ["wandb"]})
    assert logged == [(2, "expert 0/loss"), (5, "expert 1/loss")]


def test_clearing_the_cache_deletes_only_cache_entries(cache):
    toys.train_minimal()
    (cache / "sets" / "mine").mkdir()
    entries = list_entries()
    assert len(entries) == 3 and all(entry.size for entry in entries)
    descriptions = {(entry.directory / "about.txt").read_text() for entry in entries}
    assert descriptions == {
        "images for a local prior",
        "readout for classifier on a local prior",
        "timings that determine the sizes of jobs",
    }
    assert [name.split("/")[0] for name in clear_entries(["experts"])] == ["experts"]
    clear_entries([])
    assert list_entries() == [] and (cache / "sets" / "mine").exists()


def test_backbone_size_must_apply_unless_it_is_a_presets_default():
    with pytest.raises(ppap.InputError, match="backbone_size=64 cannot apply"):
        toys.train_minimal(backbone_size=64)
    assert toys.train_minimal(default_backbone_size=64).teacher.backbone.size is None
