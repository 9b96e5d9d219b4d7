"""What saved experts disclose: a failed calibration, and no local path."""

import warnings
from pathlib import Path

import pytest

import ppap_framework as ppap
import toys
from ppap_framework.config import Section
from ppap_framework.experts import local_paths
from ppap_framework.experts.calibration_record import Calibration


class FileTask(ppap.GuidanceTask):
    name = "file"

    class Options(Section):
        palette: Path | None = None

    def default_backbone(self):
        return toys.create_classifier()

    def transfer_loss(self, expert, teacher):
        return (expert - teacher).square().mean(1)

    def guidance_loss(self, output, target):
        return (output - target).square().mean(1)


class FileExpert(ppap.Expert):
    name = "file"
    trains = False

    class Options(Section):
        weights: dict[str, list[str]]

    def forward(self, sample):
        return sample.x


class Plugin:
    @ppap.hookimpl
    def ppap_experts(self):
        return [FileExpert]


def load_experts(directory, task):
    return ppap.load(directory, task=task, backbone=toys.create_classifier())


def test_paths_in_settings_load_on_this_machine_and_are_not_shared(cache, tmp_path):
    palette = tmp_path / "confidential" / "palette.txt"
    expert_options = {"weights": {str(palette): [f"onnx:{palette}"]}}
    ppap.register(plugin := Plugin())
    try:
        toys.train(
            FileTask, kind="file", options={"palette": palette}, expert=expert_options, out=tmp_path / "out"
        )
        loaded = load_experts(tmp_path / "out", FileTask)
    finally:
        ppap.unregister(plugin)
    assert (loaded.task.options.palette, loaded.recipe.expert) == (palette, expert_options)
    assert not any(b"confidential" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_another_machine_must_supply_the_path(cache, tmp_path, monkeypatch):
    saved = toys.train(FileTask, kind="naive", options={"palette": tmp_path / "a.txt"}).save(tmp_path / "out")
    monkeypatch.setenv("PPAP_CACHE", str(tmp_path / "other_cache"))
    with pytest.raises(ppap.InputError, match=r"options\.palette was a local path") as error:
        load_experts(saved, FileTask)
    assert load_experts(saved, FileTask(palette="b.txt")).task.options.palette == Path("b.txt")
    path_file = Path(str(error.value).split("text file ")[1].split(",")[0])
    path_file.parent.mkdir(parents=True, exist_ok=True)
    path_file.write_text("c.txt\n")
    assert load_experts(saved, FileTask).task.options.palette == Path("c.txt")


@pytest.mark.parametrize(
    "text",
    ["/tmp/x", "/missing/a.txt", "~/a", "hf:/tmp/m", "a.pt,/tmp/b", "C:\\m", "\\\\host\\m", "file:///a"],
)
def test_absolute_paths_are_detected(text):
    assert local_paths.has_absolute_path(text)


@pytest.mark.parametrize(
    "text", ["hf:org/model", "cat / dog", "https://example.org/a.txt", "/m/03k3r", "a.txt"]
)
def test_other_strings_are_not_paths(text):
    assert not local_paths.has_absolute_path(text)


@pytest.mark.parametrize("helps", [True, False])
def test_a_failed_calibration_is_reported_after_loading_and_in_the_model_card(tmp_path, helps):
    experts = toys.train(kind="naive")
    unset = dict.fromkeys(["scale", "max_polyak_ratio", "min_log_snr", "max_log_snr"])
    experts.update_manifest(calibration=Calibration(cap=0.2, smoothing=0, images=8, helps=helps, **unset))
    loaded = ppap.load(experts.save(tmp_path), backbone=toys.create_classifier())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded.warn_if_unreliable()
    assert [warning.category for warning in caught] == ([] if helps else [ppap.PPAPWarning])
    assert ("**Warning:** Calibration" in (tmp_path / "README.md").read_text()) != helps
    assert ("calibration failed" in repr(loaded)) != helps


def test_score_columns_have_distinct_headings(readout):
    headings, first_row, *_ = readout.manifest.format_score_rows()
    assert len(set(headings)) == len(headings)
    assert first_row[headings.index("permutation loss")] == f"{readout.scores[0].chance_loss:.3g}"
