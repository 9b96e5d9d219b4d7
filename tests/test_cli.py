import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework.cli import main

pytestmark = pytest.mark.filterwarnings("error:This is not exactly the recorded run")


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command(saved_models, tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty directory. RECIPE is replaced by the path of a tiny recipe."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_main(line, *extra_arguments):
        arguments = [saved_models.recipe if word == "RECIPE" else word for word in line.split()]
        try:
            status = main([*arguments, *extra_arguments])
        except SystemExit as error:
            status = error.code
        return CommandResult(status, *capsys.readouterr())

    return run_main


def read_pixels(directory):
    paths = sorted(Path(directory).glob("images/*.png"))
    return np.stack([Image.open(path) for path in paths])


def assert_same_images(first_directory, second_directory):
    assert np.array_equal(read_pixels(first_directory), read_pixels(second_directory))


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["plugins"], ["plugins", "--json"], ["cache"]]
)
def test_light_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ppap_framework", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout and "torch" not in process.stderr


def test_train_and_sample_equal_run(run_command):
    sampling = "--n 3 --seed 5"
    assert (
        run_command(f"run classifier --preset RECIPE --target Horse --target 2 {sampling} --out a").status
        == 0
    )
    assert run_command("train classifier --preset RECIPE --out experts").status == 0
    result = run_command(f"sample experts {sampling} --target 1 --target", "<b>ship</b>/..")
    assert result.stdout == "ppap-sample-1\n" and len(read_pixels("a")) == 3
    assert_same_images("a", "ppap-sample-1")
    assert "untouched" in run_command("inspect experts").stdout
    printed = json.loads(run_command("inspect experts --json").stdout)
    assert printed == json.loads(Path("experts/experts.json").read_text())


def test_dataset_from_a_targets_file_is_extended_and_repeated(run_command, read_log):
    Path("lists").mkdir()
    Image.new("RGB", (8, 8), "red").save("lists/red.png")
    Path("lists/targets.txt").write_text("Horse \r\n\r\nred.png\r\n", "utf-16")
    line = "run classifier --preset RECIPE --targets lists/targets.txt --best-of 2 --out dataset"
    assert run_command(f"{line} --n 2").status == run_command(f"{line} --n 3").status == 0
    assert "other images' targets" in read_log()
    rows = map(json.loads, Path("dataset/images/metadata.jsonl").read_text().splitlines())
    assert [Path(row["target"]).name for row in rows] == ["Horse", "red.png", "Horse"]
    assert run_command("repeat dataset --out repeated").status == 0
    assert_same_images("dataset", "repeated")


def test_repeat_imports_only_code_that_the_user_names(run_command):
    Path("rewards.py").write_text("def compute_darkness(image): return -sum(image.tobytes()) / 192\n")
    Path("untrusted.py").write_text("open('imported', 'w').close()\n")
    backbone = "--backbone rewards:compute_darkness"
    assert run_command(f"run reward --preset RECIPE {backbone} --target -1.2e2 --n 1 --out a").status == 0
    assert "--backbone" in run_command("repeat a").stderr
    assert run_command(f"repeat a {backbone} --out b").status == 0
    assert_same_images("a", "b")
    Path("edited.json").write_text(Path("a/run.json").read_text().replace("a module", "untrusted:score"))
    assert run_command("repeat edited.json").status == 2 and not Path("imported").exists()


def test_repeat_needs_only_the_run_record(run_command, cache):
    np.save("distances.npy", np.random.rand(9, 9))
    backbone = toys.save_model(toys.create_depth_anything(), Path("model"), size=28)
    target = "--map distances.npy --how near=dark --strength 2"
    settings = "--seed 3 --set training.steps=5 --set guidance.cap=0.2 --steps 4 --n 2"
    assert (
        run_command(f"run depth --preset RECIPE --backbone {backbone} {target} {settings} --out a").status
        == 0
    )
    shutil.copy("a/run.json", "copy.json")
    shutil.rmtree(cache)
    assert run_command("repeat copy.json --out b").status == 0
    assert_same_images("a", "b")


def test_edit_keeps_unmasked_pixels_and_is_repeated(run_command):
    Image.new("RGB", (8, 8), (200, 30, 60)).save("photo.png")
    Image.fromarray(np.tril(np.full((8, 8), 255, np.uint8))).save("mask.png")
    editing = "--image photo.png --mask-image mask.png --denoising-strength 0.9"
    assert run_command(f"run classifier --preset RECIPE --target cat {editing} --n 1 --out a").status == 0
    is_changed = (read_pixels("a")[0] != (200, 30, 60)).any(2)
    assert np.array_equal(is_changed, np.tri(8, dtype=bool))
    assert run_command("repeat a --out b").status == 0
    assert_same_images("a", "b")


def test_filtered_run_is_repeated(run_command):
    line = "run classifier --preset RECIPE --set options.confidence=0.01 --not cat --n 2 --out a"
    assert run_command(f"{line} --only-satisfied --max-attempts 7").status == 0
    assert run_command("repeat a --out b").status == 0
    record = json.loads(Path("b/run.json").read_text())
    assert (record["only_satisfied"], record["max_attempts"]) == (True, 7)


def test_flags_after_guide_apply_to_that_guide(run_command, read_log):
    Path("objectives.py").write_text(
        "def compute_loss(logits): return logits[:, 0]\ndef decay_strength(progress): return 1 - progress\n"
    )
    functions = "--loss objectives:compute_loss --strength objectives:decay_strength"
    guides = (
        f"experts --target horse --strength [0.5,2] --guide experts {functions} --guide experts --not cat"
    )
    assert run_command("train classifier --preset RECIPE --out experts").status == 0
    assert run_command(f"sample {guides} --n 2 --out a").status == 0
    assert "satisfy every guide" in read_log()
    experts = ppap.load("experts")
    expected_guides = [
        ppap.Guide(experts, "horse", [0.5, 2]),
        ppap.Guide(experts, loss=lambda logits: logits[:, 0], strength=lambda progress: 1 - progress),
        ppap.Guide(experts, ppap.Not("cat")),
    ]
    ppap.sample(expected_guides, n=2, out="expected")
    assert_same_images("a", "expected")
    assert "--loss my_module:function" in run_command("repeat a").stderr
    assert run_command(f"repeat a {functions} --out b").status == 0
    assert_same_images("a", "b")
    printed = run_command(f"evaluate {guides} --n 4 --sweep").stdout
    assert "guide 3 (classifier), judged by the teacher" in printed and "jointly satisfied" in printed


def test_warm_start_takes_the_prior_and_recipe_of_the_experts(run_command, saved_models):
    assert run_command("train classifier --preset RECIPE --out old").status == 0
    line = f"train classifier --init-from old --backbone {saved_models.backbone} --out new"
    assert run_command(line).status == 0
    old, new = (json.loads(Path(name, "experts.json").read_text()) for name in ("old", "new"))
    assert (new["recipe"], new["prior"]) == (old["recipe"], old["prior"]) and new["weights"] != old["weights"]


def test_clearing_trained_experts_needs_confirmation(run_command, cache, monkeypatch):
    assert run_command("generate --preset RECIPE --n 12 --out dataset")[:2] == (0, "dataset\n")
    assert run_command("train classifier --preset RECIPE --set data.folder=dataset").status == 0
    (entry,) = cache.glob("experts/*")
    result = run_command("cache --clear")
    assert result.status == 2 and "--yes" in result.stderr
    assert f"{entry.name}  readout for classifier" in result.stdout

    terminal = io.StringIO("\ny\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    assert run_command("cache --clear").status == 1 and entry.exists()
    shutil.copytree(entry, "backup")
    assert run_command("cache --clear experts").status == 0 and not entry.exists()
    shutil.copytree("backup", entry)
    assert "deleted experts/" in run_command("cache --clear --yes").stdout and not entry.exists()
    assert Path("dataset/set.json").exists()


def test_clearing_an_empty_subdirectory_deletes_nothing_else(run_command, cache):
    entry = cache / "experts" / ("0" * 20)
    entry.mkdir(parents=True)
    assert run_command("cache --clear results").status == 0 and entry.exists()


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("", "COMMAND"),
        ("run clasifier", "classifier"),
        ("run classifier --preset fast", "quick"),
        ("run classifier --preset RECIPE --n many", "--n"),
        ("run classifier --preset RECIPE --target hrose", "horse"),
        ("run classifier --preset RECIPE --kind LoRa2", "kind"),
        ("run classifier --preset RECIPE --set data.imags=9", "images"),
        ("run classifier --preset RECIPE --set steps", "KEY=VALUE"),
        ("run classifier --preset RECIPE --set options.temprature=1", "temperature"),
        ("run classifier --preset RECIPE --set out=3", "--out"),
        ("run classifier --preset RECIPE --set data.folder=nowhere", "nowhere"),
        ("run classifier --preset RECIPE --backbone resnet50", "timm:"),
        ("run classifier --preset RECIPE --backbone torchvision:resnet5", "resnet5"),
        ("run classifier --preset RECIPE --prior adm:absent.pt", "absent.pt"),
        ("run classifier --preset RECIPE --prior .", "model_index.json"),
        ("run classifier --preset RECIPE --how near=dark", "--map"),
        ("run classifier --preset RECIPE --targets absent.txt", "absent.txt"),
        ("run classifier --preset RECIPE --mix cat=0,7,horse=0,3", "cat=0.7"),
        ("run classifier --preset RECIPE --target cat --not horse", "--guide"),
        ("run classifier --preset RECIPE --strength 0,5", "0.5"),
        ("run classifier --preset RECIPE --strength high", "finite number"),
        ("run classifier --preset RECIPE --loss absent:function", "--loss"),
        ("train classifier --init-from absent", "absent"),
        ("check --out nowhere/report.txt", "nowhere"),
        ("sample .", "experts.json"),
        ("sample . --n 0", "n:"),
        ("repeat .", "run.json"),
        ("cache --clear everything", "no entry"),
    ],
)
def test_invalid_input_gives_a_short_message_and_status_2(run_command, line, expected_text):
    status, _, stderr = run_command(line)
    message = stderr if "--help" in stderr else stderr[stderr.rindex("ppap") :]
    assert status == 2 and expected_text in stderr
    assert len(message.splitlines()) <= 2 and not list(Path().iterdir())


def test_ppap_warning_is_printed_as_one_line():
    script = (
        "import warnings; from ppap_framework import PPAPWarning, cli, commands; "
        "commands.run_command = lambda *_: warnings.warn('first\\nsecond', PPAPWarning); "
        "cli.main(['plugins'])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stderr == "ppap: warning: first second\n"
