from elasticjob.api.status import Worker
from elasticjob.controller.failures import causes
from elasticjob.controller.planning.snapshot import Exit

WORKERS = [Worker(name=f"w{rank}", node_name=f"n{rank}", rank=rank) for rank in range(3)]


def log(second, error, code=1, local_rank=0):
    lines = [
        "step 1",
        "[rank5]: Traceback (most recent call last):",
        f"[rank5]: {error}",
        "W0101 00:00:01.000 1 api.py:1] Sending process 7 closing signal SIGTERM",
        f"E0101 00:00:02.000 1 api.py:2] failed (exitcode: {code}) local_rank: {local_rank} (pid: 6) of binary: python",
        "step 1",
    ]
    return "\n".join(f"2030-01-01T00:00:0{second}.000000000Z {line}" for line in lines)


def test_a_process_that_only_lost_its_peer_is_not_the_cause_even_if_noticed_first():
    logs = {
        "w0": log(1, "RuntimeError: Connection closed by peer [10.0.0.2]"),
        "w1": log(3, "KeyError: later"),
        "w2": log(2, "ValueError: NaN", local_rank=1),
    }
    failure = causes.of_round(WORKERS, logs, procs_per_node=4)
    assert (failure.pod_name, failure.node_name, failure.rank, failure.exit_code) == ("w2", "n2", 9, 1)
    assert failure.message.splitlines()[0] == "exit code 1: ValueError: NaN"
    assert failure.message.endswith("[rank5]: ValueError: NaN")


def test_the_rank_comes_from_the_traceback_if_the_process_count_is_unknown():
    assert causes.of_round(WORKERS, {"w1": log(1, "ValueError")}, procs_per_node=None).rank == 5


def test_a_signal_is_named_and_old_output_is_not_blamed():
    failure = causes.of_round(WORKERS, {"w1": log(1, "ValueError", code=-9)}, 1)
    assert (failure.exit_code, failure.message) == (137, "exit code 137 (signal 9)")


def test_without_logs_no_pod_is_blamed():
    assert causes.of_round(WORKERS, {}, 1).pod_name is None


def test_what_a_pod_printed_is_bounded_and_has_no_escapes():
    message = causes.of_container(WORKERS[0], Exit(1, "Error", ("\x1b[2J" + "x" * 9999 + "\n") * 999)).failure.message
    assert len(message) < 4500
    assert "\x1b" not in message
