import pytest
import torch

import ppap_framework as ppap
from ppap_framework.outputs import grid, result_grid


def render_caption(caption):
    return grid.render_grid([grid.Row("", [torch.zeros(3, 8, 8)]), grid.Row("", [caption])], (8, 8)).tobytes()


@pytest.mark.parametrize("has_system_fonts", [True, False])
@pytest.mark.parametrize(
    "first, second", ["őř", "кш", "馬船", "うま", "말배", "🐴🚢", "\udce9\udcff"], ids=ascii
)
def test_characters_are_never_rendered_as_the_fallback_glyph(monkeypatch, has_system_fonts, first, second):
    if not has_system_fonts:
        default_fonts = grid._load_fonts()[:1]
        monkeypatch.setattr(grid, "_load_fonts", lambda: default_fonts)
    assert len({render_caption(first), render_caption(second), render_caption(" ")}) == 3


def test_combining_accent_renders_like_the_composed_character():
    assert render_caption("cafe\u0301") == render_caption("café")


def test_captions_that_differ_in_their_last_word_render_differently():
    assert render_caption("a photo of a small red car") != render_caption("a photo of a small red bus")


def test_grid_names_each_guide_and_shows_strengths_and_a_custom_loss(readout, monkeypatch):
    monkeypatch.setattr(result_grid, "render_grid", lambda rows, size, footer: (rows, footer))
    guides = [ppap.Guide(readout, 1, [1, 2]), ppap.Guide(readout, loss=lambda logits: logits[:, 0])]
    result = ppap.sample(guides)
    rows, footer = result.grid(unguided=False)
    cells = {row.title: row.cells for row in rows}
    assert list(cells) == [
        "target 1",
        "strength 1",
        "predicted 1",
        "target 2",
        "predicted 2",
        "guided",
        "loss 2",
    ]
    assert cells["strength 1"] == ["1", "2"] and cells["target 2"] == ["custom loss"] * 2
    assert cells["loss 2"] == [f"{row['loss_2']:.2f}" for row in result.metadata]
    assert footer[0].startswith("guide 1 (classifier): accuracy")
    assert footer[1].startswith("guide 2 (classifier): loss")
