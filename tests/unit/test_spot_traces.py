"""The traces that the replay of spot machines plays."""

from itertools import pairwise
from statistics import median

import pytest

from benchmarks.spot import traces
from benchmarks.spot.traces import Stretch, TraceError

ROWS = ["0,add,a", "0,add,b", "1500,remove,a", "4000,add,a", "4000,add,c", "5000,remove,b"]


def trace_of(*pairs):
    return [Stretch(*pair) for pair in pairs]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (file := tmp_path / "trace.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return traces.read(file)

    return read


def test_a_seeded_trace_has_the_figures_of_real_machines():
    trace = traces.seeded(1)
    seconds = traces.duration(trace)
    losses = [before.nodes - after.nodes for before, after in pairwise(trace) if after.nodes < before.nodes]
    assert seconds == 90 * 60
    assert max(nodes for _, nodes in trace) == 32
    assert traces.node_seconds(trace) / seconds == pytest.approx(24, abs=0.25)
    assert sum(part for part, nodes in trace if nodes == 32) / seconds == pytest.approx(0.21, abs=0.01)
    assert seconds / 60 / len(losses) == pytest.approx(9, abs=0.5)
    assert median(losses) == 2
    assert max(losses) <= 6


def test_a_seed_always_gives_the_same_trace():
    assert traces.seeded(3) == traces.seeded(3) != traces.seeded(1)


def test_scaling_rounds_to_the_nearest_size_and_joins_what_becomes_equal():
    trace = trace_of((10, 32), (20, 30), (5, 29), (1, 1), (2, 0), (3, 18))
    assert traces.scaled(trace, 8) == [(30, 8), (5, 7), (1, 1), (2, 0), (3, 5)]


def test_a_small_trace_is_scaled_up():
    assert traces.scaled(trace_of((1, 2), (1, 1)), 8) == [(1, 8), (1, 4)]


@pytest.mark.parametrize(("seconds", "expected"), [(4, [(4, 8)]), (10, [(10, 8)]), (99, [(10, 8), (20, 7)])])
def test_a_trace_is_cut_to_its_beginning(seconds, expected):
    assert traces.beginning(trace_of((10, 8), (20, 7)), seconds) == expected


FORMS = {
    "plain": "\n".join(ROWS) + "\n",
    "no last newline": "\n".join(ROWS),
    "a BOM and CRLF": "\ufeff" + "\r\n".join(ROWS) + "\r\n",
    "blank lines": "\n" + "\n \n".join(ROWS) + "\n\n",
    "spaces": "\n".join(f" {row.replace(',', ' , ')} " for row in ROWS),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_a_file_gives_the_sizes_from_its_first_row_to_its_last(read, text):
    assert read(text) == [(1.5, 2), (2.5, 1), (1, 3)]


def test_a_file_may_begin_late_and_lose_every_node(read):
    assert read("7000,add,a\n8000,remove,a\n10000,add,b\n11000,add,c") == [(1, 1), (2, 0), (1, 1)]


BAD_ROWS = {
    "soon,add,b": "expected `milliseconds,add|remove,node`, but found 'soon,add,b'.",
    "20,join,b": "expected `milliseconds,add|remove,node`, but found '20,join,b'.",
    "20,add": "expected `milliseconds,add|remove,node`, but found '20,add'.",
    "20,add,b,c": "expected `milliseconds,add|remove,node`, but found '20,add,b,c'.",
    "5,add,b": "its time is before that of the row above.",
    "20,add,a": "a is there already.",
    "20,remove,b": "b is not there.",
}


@pytest.mark.parametrize(("row", "message"), BAD_ROWS.items(), ids=BAD_ROWS)
def test_a_bad_row_is_named_with_its_line(read, row, message):
    with pytest.raises(TraceError) as caught:
        read(f"10,add,a\n\n{row}\n")
    assert str(caught.value).endswith(f"trace.csv, line 3: {message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no time with a node"), ("0,add,a\n0,add,b", "no time with a node"), (ROWS[0].encode("utf-16"), "UTF-8")],
)
def test_a_file_without_a_trace_is_refused(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(TraceError, match="can't be read: No such file"):
        traces.read(tmp_path / "missing.csv")
