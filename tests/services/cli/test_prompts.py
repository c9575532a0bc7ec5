import pytest

from draftline.cli.prompts import read_prompts
from draftline.errors import DraftlineError

TEXT = "Say 한국어 🙂\n{curly} and a\u2028separator\n"
JSONL = (
    '{"id": 1, "prompt": "Say 한국어\\n🙂 "}\n'
    '{"turns": ["first", "second"]}\n'
    '{"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}], "name": null}]}\n'
)
EXPECTED = {
    TEXT: ["Say 한국어 🙂", "{curly} and a\u2028separator"],
    JSONL: ["Say 한국어\n🙂 ", "first", [{"role": "user", "content": "hi"}]],
}


def read(tmp_path, data, name="prompts"):
    (tmp_path / name).write_bytes(data)
    return [prompt.content for prompt in read_prompts(str(tmp_path / name))]


@pytest.mark.parametrize("content", EXPECTED, ids=["text", "jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \r\n\t\r\n", "\n\ufeff"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, content, encoding, line_end):
    for text in (content, "\n" + content.rstrip("\n")):
        assert read(tmp_path, text.replace("\n", line_end).encode(encoding)) == EXPECTED[content]


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', "p.txt", "Line 3 of .* is not JSON"),
        (b'{"prompt": "a"\n', "p", "Line 1 of .* is not JSON"),
        (b"plain\n", "p.jsonl", "Line 1 of .* is not JSON"),
        (b'{"prompt": "a"}\r\n{"question": "b"}\r\n', "p", "Line 2 of .* has no prompt"),
        (b'{"prompt": 5}', "p", "Line 1 of .* has no prompt"),
        (b'{"turns": []}', "p", "Line 1 of .* has no prompt"),
        (b'{"messages": [{"role": "user"}]}', "p", "Line 1 of .* has a message"),
        ("fine\ncafé\n".encode("cp1252"), "p", "Line 2 of .* is not valid UTF-8"),
        (b"one\ntwo\0three\n", "p", "Line 2 of .* is not text"),
        (b"Name a river.\nName a sea\0\n", "p", "Line 2 of .* is not text"),
        (b'# mine\n{"prompt": "a"}\n', "p.txt", "Line 1 of .* is not JSON"),
        (b'[{"prompt": "a"}, {}]', "p", "Item 2 of .* has no prompt"),
        (b"\r\n \n", "p", "no prompts"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(tmp_path, data, name, cause):
    with pytest.raises(DraftlineError, match=cause):
        read(tmp_path, data, name)


@pytest.mark.parametrize("data", [b'{\n "prompt": "a"\n}\n', b'[{"prompt": "a"}]', b'[\r\n {"turns": ["a"]}\r\n]'])
def test_a_json_document_is_not_taken_for_lines_of_text(tmp_path, data):
    assert read(tmp_path, data, "p.txt") == ["a"]
