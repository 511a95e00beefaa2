import pytest
from torch.distributed import DistNetworkError

import elasticjob
from elasticjob.protocol import causes, records
from elasticjob.protocol.records import Outcome

GLOO = RuntimeError("[/gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:39325")


def raised(error, cause=None):
    try:
        raise error from cause
    except Exception as caught:
        return caught


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (GLOO, causes.PEER),
        (DistNetworkError("Failed to recv, got 0 bytes"), causes.PEER),
        (raised(ValueError("the step failed"), GLOO), causes.PEER),
        (ConnectionResetError(104, "Connection reset by peer"), causes.OWN),
        (RuntimeError("The data server said: Connection reset by peer"), causes.OWN),
        (RuntimeError("ProcessGroupGloo::allreduce: invalid tensor"), causes.OWN),
        (elasticjob.StateLost("Give State a checkpoint_dir."), causes.STATE_LOST),
    ],
)
def test_only_a_collectives_broken_connection_is_blamed_on_a_peer(error, cause):
    assert causes.cause_of(error) == cause


@pytest.mark.parametrize(
    "text",
    ["\U0001f525" * 1500, "x" * 20_000_000, "a line\n" * 100_000, "\x00\udc80" * 9000],
    ids=["emoji", "one line of 20 MB", "many lines", "not text"],
)
def test_any_exception_fits_a_record_with_its_type_and_its_last_frame(text):
    shortened = causes.traceback_of(raised(ValueError(f"{text} the end")))
    assert "in raised" in shortened
    assert "\nValueError: " in shortened
    assert shortened.endswith("the end\n")
    data = records.encode(outcome := Outcome(1, "failed", traceback=shortened))
    assert (len(data) < 2100, records.decode(Outcome, data)) == (True, outcome)
