import html
import json
import os
import sys

import numpy as np
import pytest
import torch
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

import ppap_framework as ppap
import toys
from ppap_framework.contracts.backbone import ModuleBackbone
from ppap_framework.evaluation.distribution_metrics import compute_precision_recall
from ppap_framework.evaluation.judge import load_judge
from ppap_framework.files import images
from ppap_framework.outputs.result import Result


def test_report_contains_each_strength_and_is_exported(readout, tmp_path):
    real = ppap.sample(readout, 0, n=30, strength=0, seed=9, out=tmp_path / "real").record
    judge, extractor = toys.create_classifier(seed=1), toys.create_convnet(5, pooled=True)
    options = {"judge": judge, "extractor": extractor, "real": tmp_path / "real" / "images"}
    report = ppap.evaluate(readout, n=24, sweep=[0.01], out=tmp_path / "out", **options)
    assert report.guided["agreement"] > 0.8 > 0.4 > report.unguided["agreement"]
    data = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [run["strength"] for run in data["runs"]] == [0, 0.01, 1]
    assert data["reference"] == f"{real['n']} real images"
    assert {
        "frechet_distance",
        "kernel_distance",
        "precision",
        "recall",
        "seconds_per_image",
    } <= report.guided.keys()
    assert "fid" not in report.guided and data["extractor"] == "Sequential"
    exported = np.load(tmp_path / "out" / "samples.npz")["arr_0"]
    assert exported.dtype == np.uint8 and np.array_equal(exported[3], images.to_pil(report.result.images[3]))
    assert (tmp_path / "out" / "report.html").read_text().count("<img") == 4
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {
        "grid-0.png",
        "grid-0.01.png",
        "grid-1.png",
    }
    for name in report.guided.keys() - {"strength", "seconds_per_image"}:
        if not name.endswith(("_low", "_high")):
            assert report.guided[f"{name}_low"] <= report.guided[name] <= report.guided[f"{name}_high"]
    assert report.guided["change_low"] > 0 and report.guided["variety"] < 0.6 < report.unguided["variety"]
    assert report.guided["chance"] == pytest.approx(1 / 6, abs=0.07) and "accuracy" in repr(report)
    assert html.escape(readout.manifest.format_summary()) in report._repr_html_()


def test_target_scores_and_grid_predictions_come_from_the_judge(readout, monkeypatch):
    judge, rendered_grids = toys.create_classifier(), []
    with torch.no_grad():  # predict class 1 for every image
        judge[-1].bias[1] += 1000
    monkeypatch.setattr(
        "ppap_framework.evaluation.report.render_grid", lambda rows, *_: rendered_grids.append(rows)
    )
    report = ppap.evaluate(readout, [1, 4], n=7, sweep=[], judge=judge)
    assert [(row["target"], row["n"], row["agreement"]) for row in report.targets] == [
        ("1", 4, 1),
        ("4", 3, 0),
    ]
    assert [row.cells for row in rendered_grids[-1] if row.title == "predicted"] == [["1"] * 7]


@pytest.mark.parametrize(
    "arguments",
    [
        {"sweep": [1, -1]},
        {"target": "no such class"},
        {"best_of": 0},
        {"stpes": 3},
        {"guidance": {"min_log_snr": 30, "max_log_snr": 31}},
        {"extractor": toys.create_classifier(16)},
        {"judge": toys.create_convnet(3, pooled=True)},
        {"real": "truncated", "extractor": toys.create_classifier()},
        {"out": "truncated"},
        {"n": 10**9},
        {"only_satisfied": True},
        {"judge": [None, None]},
    ],
)
def test_invalid_argument_raises_before_sampling(readout, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "truncated").mkdir()
    for index in range(4):
        (tmp_path / f"truncated/{index}.png").write_bytes(
            images.encode_png(images.to_pil(torch.rand(3, 32, 32)))[:-900]
        )
    monkeypatch.setattr(
        "ppap_framework.sampling.runner.Runner.generate_images", lambda *_: pytest.fail("Sampling started.")
    )
    with pytest.raises(ppap.PPAPError):
        ppap.evaluate(readout, **{"n": 4, **arguments})


def test_map_task_selects_default_targets_and_html_escapes_names():
    experts = toys.train("depth", backbone=toys.create_convnet(1))
    report = ppap.evaluate(
        experts, n=12, sweep=[], judge=type("<script>", (torch.nn.Sequential,), {})(toys.create_convnet(1))
    )
    # The whole confidence interval shows an improvement over both baselines.
    assert report.guided["change_low"] > 0 and report.guided["margin_low"] > 0
    assert "not measured" in repr(report)
    assert "<script>" in repr(report) and "<script>" not in report._repr_html_()


def test_precision_and_recall_are_not_swapped():
    real = torch.randn(300, 2)
    metrics = compute_precision_recall(0.1 * torch.randn(300, 2), real)
    assert metrics["precision"] > 0.9 and metrics["recall"] < 0.3


def test_inception_weights_from_a_file_give_the_standard_names(readout, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "empty.pt")
        torch.save(
            FeatureExtractorInceptionV3("x", ["2048"], tmp_path / "empty.pt").state_dict(),
            tmp_path / "random.pt",
        )
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(  # the forward pass belongs to torch-fidelity, and takes seconds
        FeatureExtractorInceptionV3,
        "forward",
        lambda _, rgb: torch.randn(2, len(rgb), 8, generator=generator),
    )
    report = ppap.evaluate(readout, n=4, sweep=[], inception=tmp_path / "random.pt")
    assert {"fid", "kid", "inception_score"} <= report.guided.keys()
    with pytest.raises(ppap.ModelError, match="inception=FILE"):
        ppap.evaluate(readout, n=4, inception=tmp_path / "empty.pt")


def test_missing_extra_error_contains_the_install_command(readout, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    with pytest.raises(ppap.PPAPError, match=r'pip install "ppap-framework\[evaluate\]"'):
        ppap.evaluate(readout)


def test_report_is_not_replaced_if_the_content_of_an_input_differs(readout, tmp_path):
    for index in range(4):
        images.to_pil(torch.rand(3, 8, 8)).save(tmp_path / f"{index}.png")
    models = {"judge": toys.create_classifier(), "extractor": toys.create_convnet(5, pooled=True)}
    out = tmp_path.with_name(f"{tmp_path.name}-report")
    options = {"n": 4, "sweep": [], "steps": 4, "real": tmp_path, "out": out, **models}
    assert ppap.evaluate(readout, **options).data["id"] == ppap.evaluate(readout, **options).data["id"]
    other_extractor = toys.create_convnet(5, pooled=True, seed=1)
    for change in ({"judge": toys.create_classifier(seed=1)}, {"extractor": other_extractor}):
        with pytest.raises(ppap.InputError, match="overwrite"):
            ppap.evaluate(readout, **options | change)
    images.to_pil(torch.rand(3, 8, 8)).save(tmp_path / "0.png")
    with pytest.raises(ppap.InputError, match="overwrite"):
        ppap.evaluate(readout, **options)


@pytest.mark.parametrize(
    ("options", "class_count", "expected_index"),
    [({}, 6, 4), ({"groups": {"eel": ["eel"], "dog": ["dog"]}}, 6, 1), ({"groups": {"dog": [4]}}, 2, 0)],
)
def test_plain_judge_takes_the_class_names_of_the_teacher(options, class_count, expected_index):
    backbone = ModuleBackbone(toys.create_classifier())
    backbone.labels = toys.CLASS_NAMES
    experts = toys.train(backbone=backbone, kind="naive", options=options)
    judge = load_judge(experts, toys.create_convnet(class_count, pooled=True))
    assert judge.task.make_target("dog", judge).argmax() == expected_index


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems reject these names.")
def test_file_names_are_escaped_in_the_report(readout, tmp_path):
    paths = [tmp_path / os.fsdecode(b"caf\xe9.png"), tmp_path / "<b>.png"]
    for path, rgb in zip(paths, toys.get_component_images(), strict=False):
        images.to_pil(rgb).save(path)
    report = ppap.evaluate(readout, list(map(ppap.Photo, paths)), n=4, sweep=[], out=tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert r"caf\udce9.png" in page and "&lt;b&gt;.png" in page and b"caf" in repr(report).encode()


def test_blanked_images_are_never_hits(readout, monkeypatch):
    judge = toys.create_classifier()
    judge[-1].bias.data[1] += 1000
    monkeypatch.setattr(Result, "metadata", [{"blanked": True}, {}, {}, {}])
    metrics = ppap.evaluate(readout, 1, n=4, sweep=[], judge=judge).guided
    assert (metrics["agreement"], metrics["satisfied"], metrics["invalid"]) == (0.75, 0.75, 0.25)


def test_non_finite_predictions_are_never_hits(readout, monkeypatch):
    judge = load_judge(readout, toys.create_classifier())
    judge.backbone.register_forward_hook(lambda _, __, logits: logits * torch.nan)
    monkeypatch.setattr("ppap_framework.evaluation.guide_evaluator.load_judge", lambda *_: judge)
    metrics = ppap.evaluate(readout, 0, n=4, sweep=[]).guided  # the argmax of NaN logits is 0
    assert (metrics["agreement"], metrics["satisfied"], metrics["invalid"]) == (0, 0, 1)


def create_constant_judge(class_index):
    judge = toys.create_classifier()
    judge[-1].bias.data[class_index] += 1000
    return judge


def test_joint_fraction_counts_images_that_satisfy_every_guide(readout, tmp_path):
    guides = [ppap.Guide(readout, [1, 1, 1, 0]), ppap.Guide(readout, [2, 0, 0, 2])]
    judges = [create_constant_judge(1), create_constant_judge(2)]
    report = ppap.evaluate(guides, sweep=[], judge=judges, steps=4, out=tmp_path)
    metrics = report.guided
    assert (metrics["satisfied"], metrics["satisfied_2"], metrics["joint_satisfied"]) == (0.75, 0.5, 0.25)
    assert metrics["joint_satisfied_low"] < 0.25 < metrics["joint_satisfied_high"]
    first, second = (guide["name"] for guide in report.data["guides"])
    assert [(row["guide"], row["target"], row["agreement"]) for row in report.targets] == [
        (first, "1", 1),
        (first, "0", 0),
        (second, "2", 1),
        (second, "0", 0),
    ]
    page = (tmp_path / "report.html").read_text()
    assert "guide 2 (classifier), judged by" in page and "jointly satisfied fraction" in page


def test_custom_loss_is_scored_and_excluded_from_the_joint_fraction(readout):
    def compute_loss(logits):
        return -logits.log_softmax(1)[:, 3]

    guides = [ppap.Guide(readout, loss=compute_loss), ppap.Guide(readout, ppap.Not(0))]
    report = ppap.evaluate(guides, n=12, sweep=[])
    expected = compute_loss(readout.teacher.label(images.quantize_to_uint8(report.result.images) / 255))
    assert report.guided["loss"] == pytest.approx(float(expected.mean()), rel=1e-3)
    assert report.guided["change_high"] < 0 and "agreement" not in report.guided
    assert report.guided["joint_satisfied"] == report.guided["satisfied_2"]
    assert "guide 1 (classifier) has no threshold" in repr(report)


def test_sweep_multiplies_a_strength_schedule(readout):
    report = ppap.evaluate(readout, 2, n=4, steps=4, strength=lambda progress: 0.25, sweep=[2])
    assert [run["strength"] for run in report.data["runs"]] == [0, 1, 2]
    assert "guides" not in report.data and "joint_satisfied" not in report.guided
    expected = ppap.evaluate(readout, 2, n=4, steps=4, strength=0.5, sweep=[]).guided["loss"]
    assert report.data["runs"][2]["loss"] == pytest.approx(expected)


def test_judge_replaces_a_missing_teacher(tmp_path):
    backbone = ModuleBackbone(toys.create_classifier())
    backbone.labels = toys.CLASS_NAMES
    trained = toys.train_minimal(backbone=backbone, out=tmp_path)
    experts = ppap.load(tmp_path, prior=trained.prior)
    report = ppap.evaluate(experts, ["dog", "eel"], n=4, sweep=[], judge=create_constant_judge(4))
    assert [row["agreement"] for row in report.targets] == [1, 0]
    with pytest.raises(ppap.ModelError, match="backbone="):
        ppap.evaluate(experts, "dog", n=4)
