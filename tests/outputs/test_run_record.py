"""The identity of a run, and the encoding of its inputs in run.json."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import ppap_framework as ppap
import toys
from ppap_framework.hardware import isolate_torch_state
from ppap_framework.outputs import request, result_grid, target_encoding
from ppap_framework.outputs.run import describe_content
from ppap_framework.sampling.editing import Edit

CLASSES_NAMED_LIKE_WRAPPERS = [
    {name: value}
    for name in ("table", "photo", "map", "set", "not", "in_memory")
    for value in (0.7, [0, 0, 0.5, 0.5], [0, 0, 1, 1], [[0, 0, 1, 1]])
]


def create_request(guides, n=None, edit=None):
    experts = guides[0].experts
    return request.Request(
        guides, experts.prior, experts.recipe, experts.teacher.hardware, n, 0, None, 1, edit
    )


@isolate_torch_state()
def get_identities(guide, n=2, edit=None):
    return create_request([guide], n, edit).resolve_run().image_identities


@pytest.mark.parametrize(
    "target",
    [
        {"cat": 0.7, 3: np.float32(0.25)},
        {"map": 1.0},
        {"not": 1.0},
        {"table": {"photo": "max"}},
        {"cat", "dog"},
        {1, 2},
        {"horse": [(0.0, 0.2, 0.5, 1)]},
        ppap.Not("cat", 3),
        ppap.Not(0, 1, 2, 3),
        ppap.Map([[0, 1], [1, 0]]),
        -2.5,
        4.0,
    ],
)
def test_target_is_unchanged_by_encoding_and_decoding(target):
    decoded = target_encoding.decode_target(json.loads(json.dumps(target_encoding.encode_target(target))))
    assert describe_content(decoded) == describe_content(target)
    assert isinstance(decoded, dict) == isinstance(target, dict)


def test_class_named_like_a_wrapper_is_a_plain_dict():
    for target in CLASSES_NAMED_LIKE_WRAPPERS:
        assert target_encoding.decode_target(target) == target_encoding.encode_target(target) == target


def test_class_is_not_mistaken_for_a_directory_of_the_same_name(readout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in (1, 2):
        assert ppap.sample(readout, "1", n=n, out="1").record["guides"][0]["target"] == "1"


def test_each_image_is_identified_by_its_own_strength(readout):
    constant = get_identities(ppap.Guide(readout, 1, 1))
    listed = get_identities(ppap.Guide(readout, 1, [1, 2]))
    assert listed[0] == constant[0] and listed[1] != constant[1]
    schedules = [lambda progress: 1 - progress, lambda progress: 1.0 - progress, lambda progress: progress]
    first, equivalent, other = (get_identities(ppap.Guide(readout, 1, schedule)) for schedule in schedules)
    assert first == equivalent != other


def test_list_of_strengths_sets_n_and_is_recorded(readout):
    result = ppap.sample(ppap.Guide(readout, 1, [0, 1, 2]))
    assert [row["strength"] for row in result.metadata] == result.record["guides"][0]["strength"] == [0, 1, 2]


def test_loss_is_identified_by_its_closure_and_its_values(readout):
    def create_loss(channel):
        return lambda logits: logits[:, channel]

    losses = [*map(create_loss, (0, 0, 1)), partial(torch.amax, dim=1), partial(torch.amin, dim=1)]
    identities = [get_identities(ppap.Guide(readout, loss=loss))[0] for loss in losses]
    assert identities[0] == identities[1] and len(set(identities)) == 4


def test_run_with_a_loss_has_no_target_and_cannot_be_repeated(readout, read_log):
    result = ppap.sample(ppap.Guide(readout, loss=lambda logits: -logits[:, 4]), n=2)
    assert "No target" not in read_log() and result.metadata[0]["target"] == "custom loss"
    with pytest.raises(ppap.InputError, match=r"loss function.*cannot be repeated"):
        target_encoding.decode_target(result.record["guides"][0]["target"])


def test_edited_files_are_in_the_identity_the_record_and_the_grid(readout, tmp_path, monkeypatch):
    files, guide = [tmp_path / name for name in ("a.png", "b.png", "mask.png")], ppap.Guide(readout, 1)
    for file, color in zip(files, ("red", "blue", "white"), strict=True):
        Image.new("RGB", (8, 8), color).save(file)
    edit = Edit(files[:2], 0.7, files[2])
    with isolate_torch_state():
        result = create_request([guide], edit=edit).execute_run(tmp_path / "out", overwrite=False)
    assert [row["original"] for row in result.metadata] == ["a.png", "b.png"]
    recorded = [result.record[key] for key in ("image", "denoising_strength", "mask_image")]
    assert recorded == [[str(files[0]), str(files[1])], 0.7, str(files[2])]
    monkeypatch.setattr(result_grid, "render_grid", lambda rows, size, footer: rows)
    first_row = result.grid(unguided=False)[0]
    assert first_row.title == "original" and first_row.cells[1][:, 0, 0].tolist() == [0, 0, 1]
    Image.new("RGB", (8, 8), "green").save(files[1])
    before, after = result.run.image_identities, get_identities(guide, edit=edit)
    assert before[0] == after[0] and before[1] != after[1]
    with isolate_torch_state(), pytest.raises(ppap.InputError, match="is in the output's images"):
        create_request([guide], edit=Edit(tmp_path / "out/images")).execute_run(
            tmp_path / "out", overwrite=True
        )


def test_yolo_class_names_are_in_the_identity(tmp_path):
    class Detector(torch.nn.Module):
        def forward(self, rgb):
            values = rgb.mean((2, 3))[:, None]
            return {"logits": values, "pred_boxes": values[..., [0, 1, 2, 0]]}

    experts = toys.train_minimal("boxes", backbone=Detector(), kind="naive", options={"labels": ["a", "b"]})
    (tmp_path / "0.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    identities = []
    for names in ("a\nb\n", "b\na\n"):
        (tmp_path / "classes.txt").write_text(names)
        identities.append(get_identities(ppap.Guide(experts, ppap.Map(tmp_path / "0.txt"))))
    assert identities[0] != identities[1]


def test_repeat_of_a_format_1_depth_run_trains_with_the_l1_loss(saved_models, tmp_path):
    Image.radial_gradient("L").save(tmp_path / "photo.png")
    recipe = {"prior": saved_models.prior, "kind": "naive", **toys.MINIMAL_SETTINGS}
    guide = {"task": "depth", "experts": None, "experts_id": "", "recipe": recipe | {"backbone": "a module"}}
    guide |= {
        "target": {"photo": str(tmp_path / "photo.png")},
        "strength": 1,
        "interval": [0, 1],
        "mask": None,
    }
    record = {"format": 1, "id": "", "n": 1, "seed": 0, "prompt": None, "versions": {}}
    (tmp_path / "run.json").write_text(json.dumps(record | {"recipe": recipe, "guides": [guide]}))
    result = ppap.repeat(tmp_path / "run.json", backbone=toys.create_convnet(1), out=tmp_path / "out")
    assert result.run.guides[0].experts.task.options.error == "absolute"


@pytest.mark.parametrize(
    "change, message",
    [
        ({"n": 0}, "n: "),
        ({"best_of": 0}, "best_of: "),
        ({"prompt": []}, "prompts is empty"),
        ({"max_attempts": 3}, "needs only_satisfied"),
        ({"out": "file.txt/out"}, "Cannot write"),
        ({"out": "x" * 300}, "Cannot write"),
        ({"out": "."}, "already holds other files"),
    ],
)
def test_check_arguments_rejects_invalid_values_without_a_model(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").touch()
    arguments = {"n": None, "seed": 0, "best_of": 1, "prompt": None, "out": "new", "overwrite": False}
    request.check_arguments(**arguments)
    with pytest.raises(ppap.InputError, match=message):
        request.check_arguments(**arguments | change)
    assert [path.name for path in tmp_path.iterdir()] == ["file.txt"]
