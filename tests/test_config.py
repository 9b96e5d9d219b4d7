import pytest

import ppap_framework as ppap
from ppap_framework import cli, config
from ppap_framework.files.migrations import migrate_run_record
from ppap_framework.training.dataset_builder import read_prompts

FILE_ENCODINGS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


@pytest.mark.parametrize("kind", ["readout", "lora"])
@pytest.mark.parametrize("task", ["classifier", "depth", "segmentation"])
@pytest.mark.parametrize("preset", config.list_presets())
def test_every_preset_resolves(preset, task, kind):
    assert config.resolve_recipe(preset, task, {"kind": kind}).kind == kind


def test_paper_presets_match_the_paper():
    adm, glide = (
        config.resolve_recipe("paper-adm-resnet50", "classifier", {}),
        config.resolve_recipe("paper-glide", "depth", {}),
    )
    assert (adm.training.ranges * adm.training.steps, adm.data.images) == (300_000, 500_000)
    assert (adm.training.learning_rate, adm.training.batch_size, adm.guidance.scale) == (1e-4, 256, 7.5)
    assert (glide.guidance.rule, glide.guidance.scale, glide.training.batch_size) == ("norm", 0.3, 128)


@pytest.mark.parametrize("encoding, newline", FILE_ENCODINGS)
def test_recipe_and_prompt_files_are_read_in_any_encoding(tmp_path, encoding, newline):
    (tmp_path / "p.txt").write_text("a\xa0café\n\n  =1+1, <b>\n", encoding, newline=newline)
    (tmp_path / "r.toml").write_text(
        "# é\n[data]\nimages = 9\nprompts = 'p.txt'\n", encoding, newline=newline
    )
    recipe = config.resolve_recipe(tmp_path / "r.toml", "classifier", {})
    assert recipe.data.images == 9 and recipe.prior == "google/ddpm-cifar10-32"
    assert read_prompts(recipe.data.prompts) == ["a café", "=1+1, <b>"]


@pytest.mark.parametrize(
    "text, cause",
    [
        (b"[training]\nstep = 3", "training.step: no such setting.*steps"),
        (b"[tasks.depth.data]\nimages = -1", "data.images"),
        (b"[kinds.laura]", "kind"),
        (b"[tasks.depth.lora]\nrnak = 4", "lora.rnak: no such setting.*rank"),
        (b'prior = "C:\\models\\sd"', "single quotes"),
        (b"# caf\xe9", "UTF-8"),
        (b"[training]\nranges = [0, 1]", "ranges"),
        (b'extends = "r.toml"', "extends itself"),
    ],
)
def test_an_invalid_recipe_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "r.toml").write_bytes(text)
    with pytest.raises(ppap.InputError, match=rf"r\.toml.*{cause}"):
        config.resolve_recipe(tmp_path / "r.toml", "classifier", {})


def test_the_default_prompts_are_varied():
    assert len(set(read_prompts(None))) > 150


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"guidance": {"since": 0}}, "renamed to guidance.min_log_snr"),
        ({"guidance": {"until": 0}}, "renamed to guidance.max_log_snr"),
        ({"guidance": {"reach": 1}}, "renamed to guidance.max_polyak_ratio"),
        ({"data": {"start": -3}}, "renamed to data.start_log_snr"),
        ({"sampling": {"stop": 3}}, "renamed to sampling.stop_log_snr"),
        ({"sampling": {"settle": 3}}, "renamed to sampling.deterministic_from_log_snr"),
        ({"lroa": {}}, "lroa: no such setting.*lora"),
        ({"naive": {}}, "naive: no such setting"),
        ({"lora": 3}, "lora: .*dictionary"),
        ({"readout": {"width": 0}}, "readout.width: .*greater"),
        ({"guidance": {"cpa": 1}}, "guidance.cpa: no such setting.*cap"),
        ({"guidance": {"cap": -1}}, "guidance.cap: .*greater"),
    ],
)
def test_an_invalid_setting_names_its_key_and_the_correction(settings, message):
    with pytest.raises(ppap.InputError, match=message):
        config.resolve_recipe("quick", "classifier", settings)


def test_plugin_settings_have_defaults_and_survive_a_round_trip():
    recipe = config.Recipe(lora={"rank": "4", "student": "timm:a"}, guidance={"rule": "norm", "cap": 1})
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.readout.width) == (4, 8, 32)
    assert (recipe.guidance.cap, recipe.guidance.smoothing) == (1, None)
    assert config.Recipe.model_validate_json(recipe.model_dump_json()) == recipe
    assert set(recipe.dump_expert_settings()) == {"expert", "lora", "readout"}
    assert recipe.with_student(None).lora.student is None
    assert config.Recipe(lora={"alpha": 8}) == config.Recipe() and config.Recipe().lora.rank is None


def test_the_set_flag_reaches_plugin_settings(saved_models, tmp_path):
    flags = ["--set", "kind=naive", "--set", "lora.rank=3", "--out", str(tmp_path)]
    assert cli.main(["train", "classifier", "--preset", str(saved_models.recipe), *flags]) == 0
    assert ppap.load(tmp_path).recipe.lora.rank == 3


@pytest.mark.parametrize("saved_format, expected", [(1, {"error": "absolute"}), (2, {})])
def test_a_run_record_keeps_the_loss_of_its_format(saved_format, expected):
    guide = {"task": "depth", "recipe": {"guidance": {"since": -2}}}
    record = migrate_run_record({"format": saved_format, "recipe": {}, "guides": [guide]})
    recipe = config.Recipe(**record["guides"][0]["recipe"])
    assert (recipe.options, recipe.guidance.min_log_snr) == (expected, -2)
