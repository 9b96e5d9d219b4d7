"""The package and the example plugins, installed with pip and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from torchvision.transforms.functional import to_pil_image

import ppap_framework as ppap
import toys
from ppap_framework import registry, testing

ROOT = Path(__file__).parents[1]
IGNORE_BUILD_FILES = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")


def run_pip(*arguments):
    offline_flags = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments), *offline_flags], check=True)


def run_python(site, *arguments):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=site.parent, env=environment, capture_output=True, text=True, check=False
    )


def run_ppap(site, *arguments):
    return run_python(site, "-m", "ppap_framework", *arguments)


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_the_job_runs_from_a_wheel_and_from_a_git_url(install_source, saved_models, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("ppap_framework", "plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=IGNORE_BUILD_FILES)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if install_source == "wheel":
        run_pip("wheel", source, "-w", tmp_path)
    else:
        for command in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@example.org commit -qm test",
        ):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
    run_pip("install", "--target", site, next(tmp_path.glob("*.whl"), f"git+{source.as_uri()}"))
    for data_file in (
        "ppap_framework/py.typed",
        "ppap_plugins/py.typed",
        "ppap_framework/presets/prompts.txt",
    ):
        assert (site / data_file).exists()
    module_paths = run_python(
        site, "-c", "import ppap_framework as a, ppap_plugins as b; print(a.__file__, b.__file__)"
    )
    assert module_paths.stdout.count(str(site)) == 2
    flags = ["--preset", saved_models.recipe, "--target", "horse", "--n", 2, "--out", "out"]
    process = run_ppap(site, "run", "classifier", *flags)
    assert process.returncode == 0 and len(list(tmp_path.glob("out/images/*.png"))) == 2, process.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A site-packages directory with the example plugins."""
    directory = tmp_path_factory.mktemp("plugins")
    examples = [
        shutil.copytree(path, directory / path.name, ignore=IGNORE_BUILD_FILES)
        for path in ROOT.glob("examples/ppap-plugin-*")
    ]
    run_pip("install", "--target", directory / "site", *examples)
    return directory / "site"


@pytest.fixture
def broken_site(site, tmp_path):
    """A copy of `site`, plus plugins that exit, are missing, have a duplicate name or are incomplete."""
    dist_info = shutil.copytree(site, tmp_path / "site") / "ppap_plugin_bad-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: ppap-plugin-bad\nVersion: 1\n")
    entries = [
        "crash = bad_crash:X",
        "missing = bad_missing:X",
        "depth = bad_incomplete:Incomplete",
        "incomplete = bad_incomplete:Incomplete",
    ]
    (dist_info / "entry_points.txt").write_text("\n".join(["[ppap.tasks]", *entries]))
    (dist_info.parent / "bad_crash.py").write_text("raise SystemExit('no license server')")
    (dist_info.parent / "bad_incomplete.py").write_text(
        "from ppap_framework import GuidanceTask\nclass Incomplete(GuidanceTask): name = 'incomplete'"
    )
    return dist_info.parent


def test_a_plugin_installed_after_the_first_lookup_is_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    os.utime(tmp_path, (0, 0))
    assert not registry.find_plugin("tasks", "late")
    (dist_info := tmp_path / "late-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: late\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[ppap.tasks]\nlate = late:Late")
    assert registry.find_plugin("tasks", "late").distribution == "late"


def test_broken_plugins_are_reported_and_do_not_affect_others(broken_site):
    def list_errors(*flags):
        rows = json.loads(run_ppap(broken_site, "plugins", "--json", *flags).stdout)["tasks"]
        assert {"edges", "layout", "depth"} <= {row["name"] for row in rows if not row["error"]}
        assert {row["distribution"] for row in rows if row["error"]} == {"ppap-plugin-bad"}
        return {row["name"]: row["error"] for row in rows if row["error"]}

    assert list_errors().keys() == {"missing", "depth"}  # listing imports nothing
    import_errors = list_errors("--check")
    assert "no license server" in import_errors["crash"] and "transfer_loss" in import_errors["incomplete"]
    process = run_ppap(broken_site, "run", "crash")
    assert (
        process.returncode == 2 and "ppap-plugin-bad" in process.stderr and "Traceback" not in process.stderr
    )


@pytest.fixture
def installed_examples(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.mark.parametrize(
    "check, name",
    [
        (testing.check_task, "edges"),
        (testing.check_task, "layout"),
        (testing.check_expert, "linear"),
        (testing.check_rule, "momentum"),
    ],
)
def test_the_examples_pass_the_checks(installed_examples, check, name):
    check(name)


def test_the_example_models_pass_the_checks_and_work_in_one_job(installed_examples, tmp_path):
    transformers.set_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    (tmp_path / "photos").mkdir()
    for index, rgb in enumerate(toys.get_component_images(32)):
        to_pil_image(rgb).save(tmp_path / f"photos/{index}.png")
    models = {"backbone": f"dinov2:{tmp_path / 'model'}", "prior": f"gaussian:{tmp_path / 'photos'}"}
    testing.check_backbone(models["backbone"])
    testing.check_prior(models["prior"])
    for kind in ("readout", "lora"):
        toys.train_minimal("edges", kind=kind, output="patches", out=tmp_path / kind, **models)
        guided = ppap.sample(tmp_path / kind, n=2).images
        unguided = ppap.sample(tmp_path / kind, n=2, strength=0).images
        assert guided.shape == (2, 3, 32, 32) and not guided.equal(unguided)


def test_the_example_task_has_under_forty_lines(site):
    assert len((site / "ppap_plugin_edges.py").read_text().splitlines()) < 40
