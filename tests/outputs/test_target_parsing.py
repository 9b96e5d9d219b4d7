import pytest

import ppap_framework as ppap
from ppap_framework.outputs.target_parsing import parse_target, read_target_list


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'horse\n{"cat": 0.7, "dog": 0.3}\n'),
        ("a.json", '["horse", {"cat": 0.7, "dog": 0.3}]'),
        ("a.jsonl", '"horse"\n{"cat": 0.7, "dog": 0.3}\n'),
        ("a.jsonl", '// exported today\r\n"horse"\r\n\r\n{"cat": 0.7, "dog": 0.3}'),
        ("a.jsonl", '[\n  "horse",\n  {"cat": 0.7, "dog": 0.3}\n]\n'),
    ],
)
def test_every_file_format_gives_the_same_targets(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_target_list(str(tmp_path / name)) == ["horse", {"cat": 0.7, "dog": 0.3}]


@pytest.mark.parametrize("class_name", ["table", "photo", "map", "set", "not", "in_memory"])
@pytest.mark.parametrize("value", [0.5, [0, 0, 0.5, 0.5], [0, 0, 1, 1], [[0, 0, 1, 1]]])
def test_class_may_have_the_name_of_a_keyword(class_name, value):
    assert parse_target(str({class_name: value})) == {class_name: value}


def test_keywords_give_typed_targets():
    photo, depth_map, exclusion = map(
        parse_target,
        ['{"photo": "a.jpg"}', '{"map": "a.png", "how": {"near": "dark"}}', '{"not": ["cat", 2]}'],
    )
    assert isinstance(photo, ppap.Photo) and photo.source == "a.jpg"
    assert isinstance(depth_map, ppap.Map) and depth_map.how == {"near": "dark"}
    assert exclusion.names == ("cat", 2)
