import json

import pytest

from ppap_framework import InputError
from ppap_framework.files import parsing


@pytest.mark.parametrize(
    "text, value",
    [
        ('{255: "horse", "#ff0000": "ship"}', {255: "horse", "#ff0000": "ship"}),
        ('{"255": "horse"}', {"255": "horse"}),
        ('{255 = "horse"}', {"255": "horse"}),
        ("{255: horse, (0, 0, 128): 'dog'}", {255: "horse", (0, 0, 128): "dog"}),
        ("{'a': true, 'b': None}", {"a": True, "b": None}),
        ("(255, 0, 0)", (255, 0, 0)),
        ("[64, 64]", [64, 64]),
        ("True", True),
        ("false", False),
        ("None", None),
        ("none", None),
        ("'none'", "none"),
        ("1e-3", 0.001),
        ("inf", float("inf")),
        ("-1", -1),
        *((text, text) for text in ("dark", "#ff0000", "sde-dpm++", r"C:\new", "2024-01-01", "a, b", "")),
    ],
)
def test_value_is_parsed_as_python_json_toml_or_text(text, value):
    assert parsing.parse_value(text) == value and type(parsing.parse_value(text)) is type(value)


def test_invalid_table_raises():
    with pytest.raises(InputError, match="single quotes"):
        parsing.parse_value('{255: "horse"')


def write_file(tmp_path, text, encoding="utf-8"):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    return tmp_path / "file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_stripped_of_whitespace_and_escape_codes(tmp_path, encoding):
    path = write_file(tmp_path, "a\xa0cafe\u0301 \r\n\r\x1b[31m馬\x1b[0m\0\0\n", encoding)
    assert parsing.read_lines(path) == ["a café", "馬"]


def test_fenced_toml_preserves_strings(tmp_path):
    path = write_file(tmp_path, "```toml\r# it's\ra\xa0= 'x\xa0y'\rb = '''\rz\xa0'''\r```\r")
    assert parsing.read_toml(path) == {"a": "x\xa0y", "b": "z\xa0"}


def test_json_with_comments_preserves_strings(tmp_path):
    path = write_file(tmp_path, '```json\n// "mine\n{"a": "http://b,]\\"", /* c */ "d": [1,\n],}\n```')
    assert parsing.read_json(path) == {"a": 'http://b,]"', "d": [1]}


def test_json_truncated_at_any_offset_raises(tmp_path):
    document = json.dumps({"format": 1, "a": [{"b": "//}"}, 2], "c": {}}, indent=1)
    for end in range(len(document)):
        with pytest.raises(InputError, match=r"file is truncated.*line"):
            parsing.read_json(write_file(tmp_path, document[:end]))


@pytest.mark.parametrize(
    "read_file, text, cause",
    [
        (parsing.read_lines, " \n", "no prompts"),
        (parsing.read_lines, "a\nPK\3\4", "line 2"),
        (parsing.read_toml, "# café", "UTF-8"),
        (parsing.read_toml, 'a = "C:\\models"', "single quotes"),
        (lambda path: parsing.read_text(path, 3), "four", "limit"),
    ],
)
def test_error_names_the_file_and_the_cause(tmp_path, read_file, text, cause):
    with pytest.raises(InputError, match=f"file .*{cause}"):
        read_file(write_file(tmp_path, text, "latin-1"))
