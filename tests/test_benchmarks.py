import json
from types import SimpleNamespace

import benchmark_data
import harness
import numpy as np
import pytest
import run
import scoring
import torch
import torchvision
from torch import nn


@pytest.fixture
def mock_downloads(monkeypatch):
    """Replace the downloads: each class is a gray level, which the judge classifies."""
    labels = np.arange(400) % 10
    pixels = (
        25 * labels[:, None, None, None] + np.random.default_rng(0).integers(9, size=(400, 32, 32, 3))
    ).astype("u1")

    class GrayLevelClassifier(nn.Module):
        def forward(self, x):
            gray_level = (x[:, 0].mean((1, 2)) * 0.2023 + 0.4914) * 255
            return -(gray_level[:, None] - 25 * torch.arange(10) - 4).abs()

    monkeypatch.setattr(
        torchvision.datasets, "CIFAR10", lambda *_, **__: SimpleNamespace(data=pixels, targets=labels)
    )
    monkeypatch.setattr(torch.hub, "load", lambda *_, **__: GrayLevelClassifier())
    monkeypatch.setattr(
        scoring.Scorer,
        "extract_features",
        lambda _, rgb: torch.stack([(3 * rgb).sin(), (3 * rgb).cos()], 1).mean((3, 4)).flatten(1),
    )


def test_real_images_score_perfectly_and_a_failing_case_does_not_stop_others(
    mock_downloads, monkeypatch, tmp_path
):
    monkeypatch.setitem(run.CASES, "hub", lambda runner: 1 / 0)
    assert run.main(["hub", "faces", "real", "--n", "50", "--device", "cpu", "--out", str(tmp_path)]) == 1
    failed, skipped, real = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert "ZeroDivisionError" in failed["failed"] and "--local" in skipped["skipped"]
    assert real["accuracy"][0] == real["neighbours"][0] == 1 and abs(real["distance"][0]) < 0.05
    assert (tmp_path / "real.png").exists()


def test_public_targets_are_photos_in_which_the_segmenter_finds_their_class(mock_downloads, monkeypatch):
    def predict_maps(self, maps, rgb):
        logits = torch.zeros(len(rgb), 21, 32, 32)
        logits[::2, benchmark_data.VOC[int(rgb.mean() * 255 / 25)][0], :12] = 1
        return logits

    monkeypatch.setattr(benchmark_data.PublicDataSource, "predict_maps", predict_maps)
    photos, masks, labels = benchmark_data.PublicDataSource(torch.device("cpu")).targets
    assert len(photos) == benchmark_data.TARGET_COUNT and labels[:7].tolist() == list(benchmark_data.VOC)
    assert masks.amax((1, 2)).tolist() == [benchmark_data.VOC[label][0] for label in labels.tolist()]


def test_kernel_distance_interval_has_nominal_coverage():
    generator = torch.Generator().manual_seed(0)
    real, generated = (
        torch.randn(50, 8, generator=generator),
        torch.randn(200, 100, 8, generator=generator) + 0.5,
    )
    estimates = [scoring.estimate_kernel_distance(each, real) for each in generated]
    truth = np.mean([estimate.value for estimate in estimates])  # the estimate is unbiased
    assert 0.9 <= np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) <= 0.99


def test_recorded_rows_are_found_by_their_values(tmp_path):
    assert not harness.find_rows(tmp_path, "trial")
    for rho in (1 / 3, 0.5):
        harness.write_row(tmp_path, "trial", rho=rho, accuracy=[rho, 0, 1])
    (row,) = harness.find_rows(tmp_path, "trial", rho=1 / 3)
    assert row["accuracy"][0] == pytest.approx(1 / 3, abs=1e-4) and not harness.find_rows(tmp_path, "other")
