"""The files of `warm` and `explain`, as people save them."""

import json

import pytest

from cluster.cli.request_files import read_body, read_body_or_prompt
from cluster.errors import WarmpodError

BODY = {"messages": [{"role": "system", "content": "Café\r\nrules"}]}


@pytest.fixture
def read(tmp_path):
    def read(name, content, reader=read_body_or_prompt):
        (tmp_path / name).write_bytes(content)
        with (tmp_path / name).open("rb") as file:
            return reader(file)

    return read


def system_prompt(text):
    return {"messages": [{"role": "system", "content": text}]}


@pytest.mark.parametrize(
    "text", ["{company} helper.", '{{ name }} answers as {"input": 1}', '{"tone": "dry"}', '{"a": 1} is the form.']
)
def test_a_prompt_may_begin_with_a_brace(read, text):
    assert read("system.txt", text.encode()) == system_prompt(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_prompt_is_the_same_however_it_was_saved(read, capsys, encoding, line_end):
    assert read("system.txt", f"Café{line_end}rules{line_end}".encode(encoding)) == system_prompt("Café\nrules\n")
    assert ("are read as LF" in capsys.readouterr().err) == (line_end != "\n")


@pytest.mark.parametrize("name", ["body.json", "body.txt", "body"])
def test_a_body_is_kept_as_it_is_whatever_its_name(read, name):
    assert read(name, json.dumps(BODY, indent=2).replace("\n", "\r\n").encode("utf-8-sig")) == BODY


@pytest.mark.parametrize("reader", [read_body, read_body_or_prompt])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\nCafé".encode("cp1252"), r"^Line 2 of \S+ is not UTF-8\. Save the file with the encoding UTF-8"),
        ("a.txt", b" \r\n", "is empty"),
        ("a.txt", b'{"messages": [}', "is not JSON: Expecting value: line 1 column 15"),
        ("a.json", b"{company} helper.", "is not JSON"),
        ("a.json", b"[]", "must hold a request's body as a JSON object"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, reader, name, content, message):
    with pytest.raises(WarmpodError, match=message):
        read(name, content, reader)
