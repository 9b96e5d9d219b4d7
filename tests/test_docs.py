"""The documentation's code blocks run, its links resolve, and its reference matches the code."""

import os
import re
import runpy
import shlex
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import toys
from ppap_framework import cli, config, registry
from ppap_framework.testing import MixturePrior

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CALIBRATED_PAGE = "README.md"
"""Calibration takes longer than a toy training run, so only this page includes it."""
PAGE_SETTINGS = {
    CALIBRATED_PAGE: config.merge_settings(toys.MINIMAL_SETTINGS, {"training": {"calibrate": True}}),
    # The contract checks on this page need experts that learn.
    "plugins.md": {"data": {"images": 96}, "training": {"steps": 60, "calibrate": False}},
}


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def toy_environment(page, tmp_path, monkeypatch):
    """Create the input files, load a toy model for every reference, and minimize every recipe."""
    monkeypatch.chdir(tmp_path)
    rgb = (toys.get_component_images(32)[0].permute(1, 2, 0) * 255).byte().numpy()
    Path("photos").mkdir()
    for name in ("room.jpg", *(f"photos/{index}.png" for index in range(8))):
        Image.fromarray(rgb).save(name)
    Image.fromarray(rgb[..., 0]).save("depth.png")
    Image.fromarray((rgb[..., 0] > np.median(rgb[..., 0])).astype("uint8") * 255).save("mask.png")
    overrides = PAGE_SETTINGS.get(page.name, toys.MINIMAL_SETTINGS)
    resolve_recipe, load_model = config.resolve_recipe, registry.load_model

    class ToyBackbone(toys.ppap.Backbone):
        labels = ("tench", "tabby", "tiger cat", *map(str, range(3, 1000)))

        def __init__(self, channels):
            super().__init__()
            self.model, self.dense = toys.create_convnet(channels), channels == 1

        def make_dense(self):
            self.dense = True

        def embed_text(self, prompts):
            return torch.stack([(torch.arange(1000) * len(prompt)).sin() for prompt in prompts])

        def forward(self, rgb):
            return self.model(rgb) if self.dense else self.model(rgb).mean((2, 3))

    class ToyDetector(ToyBackbone):
        labels = ("horse",)

        def forward(self, rgb):
            queries = super().forward(rgb).view(len(rgb), -1, 6)
            return {"logits": queries[..., :2], "pred_boxes": queries[..., 2:].sigmoid()}

    def load_toy_model(group, reference, **options):
        if not isinstance(reference, str):
            return load_model(group, reference, **options)
        if group == "backbones":
            channel_count = 1 if "Depth" in reference else 1000
            return ToyDetector(12) if "detr" in reference else ToyBackbone(channel_count)
        prior = MixturePrior(32)
        prior.name = reference
        return prior

    monkeypatch.setattr(registry, "load_model", load_toy_model)
    monkeypatch.setattr(
        config, "resolve_recipe", lambda *args: resolve_recipe(*args).with_settings(overrides)
    )
    monkeypatch.setattr(
        diffusers.StableDiffusionPipeline, "from_pretrained", lambda _: toys.create_text_pipeline("sd1")
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_snippets_run(page, toy_environment, cache):
    scope = {"__name__": "manual"}
    for snippet in read_code_blocks(page, "python"):
        exec(snippet, scope)
    assert any(cache.glob("experts/*/experts.json")), "Every page with Python code must train experts."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        if match := re.search(r"(?:^|/|\s)(?:ppap|ppap_framework) ([^&#]+)", line):
            assert cli.create_parser().parse_args(shlex.split(match[1])).command
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text("utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_reference_matches_the_code():
    expected = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == expected, "Run docs/make_reference.py."


def test_ci_runs_the_readme_test_command():
    command = next(
        line for line in "".join(read_code_blocks(PAGES[0], "sh")).splitlines() if "pytest" in line
    )
    assert command in (ROOT / ".ci" / "run").read_text() and os.access(ROOT / ".ci" / "run", os.X_OK)
