"""Tests wait on conditions, never for a fixed time."""

import time


def until(condition, what, timeout=90, explain=lambda: "", interval=0.1):
    """Returns the condition's first true value. In a long wait it looks less often, and leaves the cores to the job."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"timed out after {timeout} s waiting for {what}\n{explain()}"
        time.sleep(min(interval + waited / 20, 4 * interval))
    return value


def holds(condition, what, seconds, explain=lambda: "", interval=0.1):
    """For what must not happen: checks all through a period that outlasts the timeout in question."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"expected {what} for {seconds} s\n{explain()}"
        time.sleep(interval)
