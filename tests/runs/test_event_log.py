import json
import math
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.runs import finished, progress, run_with, started

from mlxgpt.runs import log
from mlxgpt.runs.encoding import decode_line, encode_line
from mlxgpt.runs.events import Failed, Notice, Paused, Sample, Saved, Validation
from mlxgpt.runs.history import MAX_KEPT, MAX_POINTS, History
from mlxgpt.runs.log import EventReader, EventWriter, HistoryReader

EVERY_KIND = [
    started(total=None),
    progress(1),
    Validation(1, 2.0, 0.25, True),
    Sample(1, "a\nb", "é图🪁\u2028\x1b[31m\ud800"),
    Saved(1),
    Notice(1, "note"),
    Paused(1, True),
    finished(1, val_loss=None),
    Failed(1, "oops"),
]


def append(run, content):
    with run.events_path.open("ab") as file:
        file.write(content)


def replayed(events):
    history = History()
    for event in events:
        history.add(event)
    return history


def test_every_kind_of_event_comes_back_once(tmp_path):
    reader = EventReader(run_with(tmp_path, *EVERY_KIND))
    assert list(reader) == EVERY_KIND
    assert list(reader) == []


def test_a_loss_that_is_not_finite_is_strict_json_and_is_not_plotted(tmp_path):
    run = run_with(tmp_path, progress(1, math.inf))
    assert json.loads(run.events_path.read_text())["loss"] is None
    history = HistoryReader(run).history
    assert math.isnan(history.progress.loss) and history.series["loss"] == []


def test_a_line_still_being_written_waits(tmp_path):
    run, line = run_with(tmp_path), encode_line(progress(1))
    reader = EventReader(run)
    append(run, line[:30])
    assert list(reader) == []
    append(run, line[30:])
    assert list(reader) == [progress(1)]


def test_a_line_torn_at_any_byte_loses_only_itself(tmp_path):
    run, line = run_with(tmp_path), encode_line(progress(2))
    for cut in range(1, len(line) - 1):
        run.events_path.write_bytes(encode_line(progress(1)) + line[:cut])
        EventWriter(run)(progress(3))
        assert list(EventReader(run)) == [progress(1), progress(3)]


@given(st.sampled_from(EVERY_KIND), st.data())
def test_a_field_of_any_other_type_never_breaks_the_history(event, data):
    stored = json.loads(encode_line(event))
    odd = st.sampled_from([None, "x", [], {}, 1.5, -1, True, math.nan, math.inf, 10**400])
    stored[data.draw(st.sampled_from(sorted(stored)))] = data.draw(odd)
    decoded = decode_line(json.dumps(stored).encode())
    history = replayed([*EVERY_KIND, *filter(None, [decoded]), started(0), progress(1)])
    assert history.series["loss"][-1] == (1, progress(1).loss)


def test_a_resume_drops_the_work_that_was_lost():
    first = [started(), *map(progress, range(1, 11)), Validation(5, 2.0, 0.1, True), Saved(5)]
    lost = [Validation(10, 1.0, 0.2, True), Sample(10, "", "lost"), Failed(10, "killed")]
    history = replayed([*first, *lost, started(5), progress(6, 9.0)])
    assert [step for step, _ in history.series["loss"]] == [1, 2, 3, 4, 5, 6]
    assert history.series["loss"][-1] == (6, 9.0)
    assert (history.best.step, history.samples, history.outcome, history.step) == (5, [], None, 6)


def test_a_long_history_is_bounded_and_keeps_its_spikes():
    draw = random.Random(0).random
    spikes = {777: 50.0, 12_345: -3.0, 29_000: 40.0}
    events = [progress(step, spikes.get(step, draw())) for step in range(1, 30_001)]
    history = replayed([*events, *(Sample(step, "", "") for step in range(2000))])
    points = history.series["loss"]
    assert MAX_POINTS // 8 < len(points) <= MAX_POINTS and points == sorted(points)
    assert set(spikes.items()) <= set(points) and (points[0][0], points[-1][0]) == (1, 30_000)
    steps = [sample.step for sample in history.samples]
    assert (len(steps), steps[0], steps[-1]) == (MAX_KEPT, 0, 1999)
    assert 200 < sum(step < 1000 for step in steps) < 312


@pytest.fixture
def long_run(tmp_path):
    """Over the size at which the writer stores a snapshot, with a rewind in the middle."""
    before = [started(), *(progress(step, 100.0 + step) for step in range(1, 4001))]
    events = [*before, started(3000), *map(progress, range(3001, 6001)), finished(6000)]
    return run_with(tmp_path, *events), events


def test_opening_a_long_run_replays_only_its_end(long_run, monkeypatch):
    run, events = long_run
    decoded = []
    monkeypatch.setattr(log, "decode_line", lambda line: decoded.append(1) or decode_line(line))
    assert HistoryReader(run).history == replayed(events)
    assert len(decoded) < len(events) / 3


def test_a_stale_or_damaged_snapshot_is_ignored(long_run):
    run, events = long_run
    cache = run.path / "events.cache.json"
    cache.write_bytes(cache.read_bytes()[:1000])
    assert HistoryReader(run).history == replayed(events)
    other = [replace(event, step=event.step + 1) for event in events]
    run.events_path.write_bytes(b"".join(map(encode_line, other)))
    assert HistoryReader(run).history == replayed(other)


def test_zooming_reads_every_surviving_point(long_run):
    reader = HistoryReader(long_run[0])
    for first, last in [(1, 50), (2900, 3100), (3500, 3600), (5990, 7000)]:
        steps = range(first, min(last, 6000) + 1)
        expected = [(s, 100.0 + s if s <= 3000 else progress(s).loss) for s in steps]
        assert reader.detail(first, last).series["loss"] == expected


def test_a_huge_log_with_no_snapshot_is_sampled_but_loses_no_other_event(tmp_path, monkeypatch):
    lost = [started(), *(progress(step, 99.0) for step in range(1, 30_001))]
    kept = [started(10), *map(progress, range(11, 30_001)), finished(30_000)]
    for step in (77, 12_345, 29_990):
        kept.insert(kept.index(progress(step)) + 1, Validation(step, 1 / step, 0.5, True))
    run, decoded = run_with(tmp_path), []
    append(run, b"".join(map(encode_line, lost + kept)) + b'{"type":"pro')
    monkeypatch.setattr(log, "decode_line", lambda line: decoded.append(1) or decode_line(line))
    reader, exact = HistoryReader(run), replayed(lost + kept)
    assert len(decoded) < 2 * MAX_POINTS
    assert replace(reader.history, series={}) == replace(exact, series={})
    points = [point for point in reader.history.series["loss"] if point[0] > 10]
    assert len(points) > 1000 and all(loss == progress(step).loss for step, loss in points)
    zoomed = reader.detail(20_000, 20_500).series["loss"]
    assert zoomed == [(step, progress(step).loss) for step in range(20_000, 20_501)]
