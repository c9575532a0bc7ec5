import json
from pathlib import Path

import pytest

from draftline.errors import DraftlineError
from draftline.simulation.trace import read_trace, write_trace

STORED = Path(__file__).with_name("format-1.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trace_of_the_first_format_opens_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "trace.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    trace = read_trace(path)
    assert trace.requests[0].drafts == {"suffix": [(2, [0.9, 0.8, 0.3]), (1, [0.8, 0.3]), (0, [])]}
    write_trace(path, trace)
    assert json.loads(path.read_text()) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version is 2"),
        ('"requests": [', '"requests": [[', "not JSON"),
        ("0.9,", "NaN,", "requests.0.drafts.suffix.0.1.0"),
        ("[2, [", "[4, [", "more slots accepted than it holds"),
        ('"num_output_tokens": 4', '"num_output_tokens": 5', "3 drafts for 5 output tokens"),
        ('"num_cached_tokens": 16', '"num_cached_tokens": 40', "cached tokens must be fewer"),
        ('{"suffix":', '{"other":', "drafts from each of the drafters"),
    ],
)
def test_a_broken_trace_is_refused_with_the_reason(tmp_path, old, new, reason):
    (path := tmp_path / "trace.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(DraftlineError, match=reason):
        read_trace(path)
