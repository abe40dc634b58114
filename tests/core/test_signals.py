"""Signal handlers wait for the end of a block."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from toro._core.signals import deferred_signals


@pytest.fixture
def events():
    seen = []

    def terminate(*_):
        seen.append("terminated")
        sys.exit(1)

    old = signal.signal(signal.SIGTERM, terminate)
    # A shell starts a background job with SIGINT ignored.
    old_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield seen
    signal.signal(signal.SIGINT, old_interrupt)
    assert signal.signal(signal.SIGTERM, old) is terminate


def test_a_handler_runs_after_the_outermost_block(events):
    with pytest.raises(SystemExit), deferred_signals():
        with deferred_signals():
            signal.raise_signal(signal.SIGTERM)
        events.append("finished")
    assert events == ["finished", "terminated"]


def test_every_handler_runs_even_if_the_block_and_another_handler_raise(events):
    with pytest.raises(SystemExit) as caught, deferred_signals():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        raise LookupError
    assert isinstance(caught.value.__context__, KeyboardInterrupt)
    assert events == ["terminated"]


def test_another_thread_may_use_it(events):
    def work():
        with deferred_signals():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is signal.getsignal(signal.SIGTERM)
