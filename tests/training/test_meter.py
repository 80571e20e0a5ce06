"""The meter, on a clock that the tests move."""

from types import SimpleNamespace

import pytest

from mlxgpt.training import meter as meters
from mlxgpt.training.meter import Meter, StartedStep

STEPS, TOKENS = 4, 100


def metered(monkeypatch, backend, queueing, running):
    """Each report with the steps started by then. A step takes these seconds on host and device."""
    clock = SimpleNamespace(now=1.0, device_is_free=0.0)
    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(meters.machine, "backend", lambda: backend)

    class Loss:
        def __init__(self):
            self.ready = clock.device_is_free = max(clock.now, clock.device_is_free) + running

        def __float__(self):
            clock.now = max(clock.now, self.ready)
            return 1.0

    meter, reports = Meter(0, 0.0, 0.0), []
    for step in range(1, STEPS + 1):
        meter.start_clock()
        clock.now += queueing
        meter.add(StartedStep(step, TOKENS, 0.1, Loss(), 1.0, {}))
        reports.append((step, meter.report(lambda done, _: done / STEPS)))
    meter.stop_clock()
    reports.append((STEPS, meter.report(lambda done, _: done / STEPS)))
    return meter, [(started, report) for started, report in reports if report]


@pytest.mark.parametrize(
    ("backend", "queueing", "running", "late", "seconds"),
    [
        ("cpu", 7.0, 0.0, 0, 28.0),
        ("cpu", 0.1, 0.0, 1, 0.4),
        ("metal", 0.001, 2.0, 1, 8.0),  # The device never waits for the host.
        ("metal", 2.0, 0.0, 1, 6.0),  # Micro-batches run as they are queued.
    ],
)
def test_a_report_is_of_one_step(monkeypatch, backend, queueing, running, late, seconds):
    meter, reports = metered(monkeypatch, backend, queueing, running)
    each = max(queueing, running)
    for step, (started, report) in enumerate(reports, 1):
        assert (report.step, report.fraction, report.tokens) == (step, step / STEPS, step * TOKENS)
        assert started == min(step + late, STEPS)
        assert report.tokens_per_second == pytest.approx(TOKENS / each, rel=0.01)
        assert report.seconds_left == pytest.approx((STEPS - step) * each, rel=0.01)
    assert len(reports) == STEPS
    assert reports[-1][1].seconds == meter.seconds == pytest.approx(seconds)
