"""Reads the file of `--prompts`: JSON Lines, or text with one prompt a line."""

import codecs
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import DraftlineError

_KEYS = ("messages", "prompt", "turns")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LINE_END = re.compile(
    "\r*\n|\r"
)  # and not str.splitlines(), which also splits at characters that JSON strings may hold
_MARKS = [  # UTF-32's first, because one of them begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]


@dataclass(frozen=True)
class Prompt:
    origin: str  # for error messages
    content: str | list[dict[str, str]]  # one user message, or a conversation


def read_prompts(name: str) -> list[Prompt]:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise DraftlineError(f"Can't read {name!r}: {error.strerror}. Check --prompts.") from error
    label = "standard input" if name == "-" else repr(name)
    # A byte-order mark may begin any line of joined files, and DOS tools end a file with Ctrl-Z.
    stripped = (line.lstrip("\ufeff").strip() for line in _LINE_END.split(_decode(data, label).rstrip("\x1a")))
    lines = {f"Line {number} of {label}": line for number, line in enumerate(stripped, 1) if line}
    if not lines:
        raise DraftlineError(f"There are no prompts in {label}. Put one on each line.")
    for origin, line in lines.items():
        if "\0" in line:
            raise DraftlineError(f"{origin} is not text. Save the file as UTF-8 text or JSON Lines.")

    is_json = name.lower().endswith(_JSON_SUFFIXES) or (
        next(iter(lines.values())).startswith("{") and any(map(_looks_like_record, lines.values()))
    )
    return [Prompt(origin, _parse_record(line, origin) if is_json else line) for origin, line in lines.items()]


def _decode(data: bytes, label: str) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:  # UTF-16 without a mark: spaces and line ends have a zero half
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
        if not re.search("[ \n]|^[ -~]+$", data.decode(encoding, "replace")):
            encoding = "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding)))
        raise DraftlineError(
            f"Line {number} of {label} is not valid {encoding.upper()}. Save the file as UTF-8."
        ) from error


def _looks_like_record(line: str) -> bool:
    return line.startswith("{") and any(re.search(rf'"{key}"\s*:', line) for key in _KEYS)


def _parse_record(line: str, origin: str) -> str | list[dict[str, str]]:
    try:
        record = json.loads(line, strict=False)  # which allows a raw tab in a string
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise DraftlineError(f"{origin} is not JSON ({reason}). Put one whole object on each line.") from error
    key = next((key for key in _KEYS if isinstance(record, dict) and record.get(key) is not None), None)
    match key, key and record[key]:
        case ("prompt", str(text)) | ("turns", [str(text), *_]):
            return text
        case "messages", [*messages]:
            return [_parse_message(message, origin) for message in messages]
    raise DraftlineError(
        f'{origin} has no prompt. Give an object with "prompt" (a string), "messages" (a list) '
        'or "turns" (a list of strings).'
    )


def _parse_message(message: Any, origin: str) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": str(role), "content": [*parts]} if all(map(_is_text_part, parts)):
            return {"role": role, "content": "\n".join(part["text"] for part in parts)}
    raise DraftlineError(f'{origin} has a message that can\'t be read. Give each a "role" and text as its "content".')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
