"""The agent, as a script and the operator see it. `make compat` runs these on other releases of torch."""

import json
import signal
import subprocess

import pytest

from elasticjob.agent.processes.warm import script_obstacle
from elasticjob.protocol import records
from elasticjob.protocol.records import Outcome, Progress
from tests.support.agents import BIN
from tests.support.waiting import holds

NOTE = """
import json, os
def note(name, value):
    with open(f"{name}{os.environ['RANK']}", "w") as file:
        json.dump(value, file)
"""
NOTES_ITS_ENVIRONMENT = NOTE + "import sys; note('env', dict(os.environ, args=sys.argv[1:])); print('hello')"


def test_ranks_roles_variables_and_log_options_are_as_under_torchrun(stage):
    stage.write("train.py", NOTES_ITS_ENVIRONMENT)
    flags = ["--nproc-per-node=2", "--role=trainer", "--tee=3", "--log-dir=logs", "train.py", "${local_rank}"]
    stage.launch("b", "torchrun", "--role=reader", "--nnodes=9", "--standalone", "train.py")
    stage.launch("a", "torchrun", *flags)
    env = {"PATH": f"{BIN}:/usr/bin:/bin"}
    stock = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *flags]
    subprocess.run(stock, cwd=stage.folder, env=env, check=True, capture_output=True)
    expected = stage.note("env1")
    stage.note("env0")

    order = stage.begin("b", "a", restarts=2, max_restarts=6)
    reader, _, trainer = (stage.note(f"env{rank}") for rank in range(3))
    assert expected.keys() - trainer.keys() == set()
    assert {name: trainer[name] for name in expected if trainer[name] != expected[name]}.items() <= {
        "RANK": "2",
        "GROUP_RANK": "1",
        "WORLD_SIZE": "3",
        "GROUP_WORLD_SIZE": "2",
        "MASTER_ADDR": order.host,
        "MASTER_PORT": str(order.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": "run",
        "TORCHELASTIC_RESTART_COUNT": "2",
        "TORCHELASTIC_MAX_RESTARTS": "6",
        "TORCHELASTIC_ERROR_FILE": trainer["TORCHELASTIC_ERROR_FILE"],
        "PATH": f"{stage.folder}/a.home/bin:{env['PATH']}",
    }.items()
    assert [trainer[name] for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")] == ["2", "3", "2"]
    assert [reader[name] for name in ("RANK", "ROLE_RANK", "ROLE_WORLD_SIZE")] == ["0", "0", "1"]

    assert [stage.outcome(pod).result for pod in "ab"] == ["succeeded"] * 2
    stage.stop("exit")
    assert [agent.wait(30) for agent in stage.agents.values()] == [0, 0]
    assert "[trainer1]:hello" in stage.log("a")
    assert len(list(stage.folder.glob("logs/run_*/attempt_2/*/stdout.log"))) == 2


def test_every_spelling_joins_one_job_keeps_the_images_settings_and_gets_its_signals(stage):
    waits = """
import signal, sys, time, images_own, sitecustomize
signal.signal(signal.SIGTERM, lambda *_: (note("signalled", True), sys.exit(0)))
note("env", [sitecustomize.MARK, os.environ.get("FROM_BASH_ENV")])
time.sleep(600)
"""
    stage.write("train.py", NOTE + waits)
    stage.write("image/images_own.py", "")
    stage.write("image/sitecustomize.py", "MARK = 'theirs'")
    image = {"PYTHONPATH": f"{stage.folder}/image", "BASH_ENV": str(stage.write("rc", "export FROM_BASH_ENV=yes"))}
    commands = {
        "absolute": [BIN / "torchrun", "train.py"],
        "module": ["bash", "-c", "python -m torch.distributed.run train.py; touch module-went-on"],
        "overwritten": ["bash", "-c", "PYTHONPATH=image torchrun train.py && touch overwritten-went-on"],
    }
    for pod, command in commands.items():
        stage.launch(pod, *command, **image)
    stage.begin(*commands, grace=60)
    assert [stage.note(f"env{rank}") for rank in range(3)] == [["theirs", None], ["theirs", "yes"], ["theirs", "yes"]]

    for agent in stage.agents.values():
        agent.terminate()
    assert [stage.note(f"signalled{rank}") for rank in range(3)] == [True] * 3
    assert [stage.outcome(pod).result for pod in commands] == ["left"] * 3
    assert [agent.wait(30) for agent in stage.agents.values()] == [143, 0, 143]
    assert [path.name for path in stage.folder.glob("*-went-on")] == ["module-went-on"]


FINGERPRINT = """
import atexit, random, signal, sys, threading
warm = "torch" in sys.modules
import numpy, torch
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * index
def fail():
    raise KeyError("bad batch")

if __name__ == "__main__":
    def load(method):
        loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=method)
        return [int(batch) for batch in loader]
    varying = ("ELASTICJOB_", "TORCHELASTIC_ERROR_FILE", "PATH", "PYTHONPATH", "RANK", "GROUP_RANK", "ROLE_RANK")
    note("same", {
        "main": [sorted(set(vars(sys.modules["__main__"]))), __file__, repr(__spec__), type(__loader__).__name__],
        "argv": sys.argv,
        "path": [entry for entry in sys.path if ".home" not in entry],
        "flags": list(sys.flags),
        "env": {k: v for k, v in os.environ.items() if not k.startswith(varying) and k != "TORCHINDUCTOR_CACHE_DIR"},
        "handlers": [str(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "session leader": os.getsid(0) == os.getpid(),
        "parent is the agent": os.getppid() == int(open(os.environ["ELASTICJOB_HOME"] + "/run/agent.pid").read()),
        "threads": [threading.active_count(), torch.get_num_threads()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "stack depth": len(__import__("inspect").stack()),
        "data": load("fork"),
    })
    note("own", [warm, random.random(), numpy.random.rand(), torch.rand(1).item()])
    if os.path.exists("exit"):
        atexit.register(note, "atexit", True)
        if os.environ["LOCAL_RANK"] == "0":
            assert load("spawn") == [0, 1, 4, 9]
            fail()
    else:
        signal.pause()
"""


def test_a_forked_worker_cannot_be_told_from_an_executed_one(stage):
    stage.write("train.py", NOTE + FINGERPRINT)
    command = ["nohup", "torchrun", "--nproc-per-node=2", "train.py", "-x", "${local_rank}"]
    for pod in ("warm", "cold"):
        stage.launch(pod, *command, warm=pod == "warm")
    stage.begin("warm", "cold")
    same, own = ([stage.note(f"{name}{rank}") for rank in range(4)] for name in ("same", "own"))
    for forked, executed in zip(same[:2], same[2:], strict=True):
        for name in forked:
            assert forked[name] == executed[name], name
    assert (same[1]["argv"], same[1]["parent is the agent"]) == (["train.py", "-x", "1"], True)
    assert [facts[0] for facts in own] == [True, True, False, False]

    stage.stop("abort")
    stage.write("exit", "")
    stage.begin("warm", "cold")
    own += [stage.note(f"own{rank}") for rank in (0, 2)]
    assert [len({facts[generator] for facts in own}) for generator in (1, 2, 3)] == [6, 6, 6]
    warm, cold = stage.outcome("warm"), stage.outcome("cold")
    assert (warm.result, warm.rank, warm.exit_code, warm.traceback) == ("failed", 0, 1, cold.traceback)
    assert warm.traceback.endswith("KeyError: 'bad batch'\n")
    assert stage.note("atexit0")


TRAINS = """
import signal, sys, time, torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
def save(*_):
    note("saving", os.getpid())
    wait_for("saved")
    sys.exit(0)
def stuck_here():
    dist.barrier()
@record
def main():
    signal.signal(signal.SIGTERM, save)
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group())
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    for _ in range(3):
        optimizer.step()
    note("world", int(total))
    wait_for(f"go{dist.get_rank()}")
    exec(open(f"go{dist.get_rank()}").read())
main()
"""


def test_rounds_end_as_ordered_and_the_agent_reports_truthfully(stage):
    stage.write("train.py", NOTE + TRAINS)
    for pod in "ab":
        stage.launch(pod, "torchrun", "train.py", warm=True, TORCHELASTIC_ERROR_FILE=f"{pod}.error")

    def train(*pods, **fields):
        for leftover in [*stage.folder.glob("go?"), *stage.folder.glob("saved")]:
            leftover.unlink()
        order = stage.begin(*pods, **fields)
        assert [stage.note(f"world{rank}") for rank in range(len(pods))] == [len(pods)] * len(pods)
        return order

    def go(rank, code):
        stage.write("next", code).rename(stage.folder / f"go{rank}")

    # A drain waits for the checkpoint, and an exit with 0 is then no success.
    first = train("a", "b", steps=100)
    stage.until(lambda: stage.read(Progress, records.PROGRESS) == Progress(1, 103), "rank 0's steps")
    stage.stop("drain")
    assert stage.note("saving0") != stage.note("saving1")
    assert stage.registration("a").running
    stage.write("saved", "")
    assert [stage.outcome(pod).result for pod in "ab"] == ["stopped"] * 2

    # It waits no longer than the grace period, and not at all once it is hardened.
    assert train("a", "b").port != first.port
    stage.stop("drain", grace=1)
    assert [stage.outcome(pod).result for pod in "ab"] == ["stopped"] * 2
    train("a")
    stage.stop("drain", grace=600)
    stage.note("saving0")
    stage.stop("abort")
    assert stage.outcome("a").result == "stopped"

    # A dump shows where each worker is.
    train("a", "b")
    go(0, "note('stuck', True); stuck_here()")
    stage.note("stuck0")
    stage.stop("dump")
    assert [stage.outcome(pod).result for pod in "ab"] == ["hung"] * 2
    assert "in stuck_here" in stage.log("a")
    assert "in wait_for" in stage.log("b")

    # The first member freezes as the round forms, and the other goes on to the next.
    stage.begin("a", "b", before=lambda: stage.signal("a", signal.SIGSTOP))
    stage.until(lambda: stage.registration("b").unreachable == ("a",), "b to have lost a")
    stage.until(lambda: stage.registration("a") is None, "a's lease to expire")
    stage.stop("abort")
    train("b")
    stage.signal("a", signal.SIGCONT)
    assert not stage.until(lambda: stage.registration("a"), "a to come back").running

    # Exit codes, signals and exceptions each come through.
    go(0, "sys.exit(42)")
    assert stage.outcome("b") == Outcome(6, "failed", 0, 42, cause="own")
    stage.stop("abort")
    train("a", "b")
    go(0, "os.kill(os.getpid(), signal.SIGKILL)")
    go(1, "raise ValueError('NaN')")
    assert stage.outcome("a") == Outcome(7, "failed", 0, 137, cause="own")
    assert stage.outcome("b").traceback.endswith("ValueError: NaN\n")

    stage.agents["b"].terminate()
    assert stage.agents["b"].wait(30) == 1
    assert "ChildFailedError" in stage.log("b")
    assert json.loads((stage.folder / "b.error").read_text())["message"]["message"] == "ValueError: NaN"


def test_errors_keep_their_cause_and_a_script_past_its_training_is_left_to_finish(stage):
    stage.write("train.py", NOTE + TRAINS)
    agent = stage.launch("a", "torchrun", "train.py", warm=True, ELASTICJOB_POD_GRACE="2")

    def run(code):
        stage.write("go0", code)
        stage.begin("a", grace=600)
        stage.note("world0")

    for error in ("ValueError(chr(0x1F525) * 1500)", "ValueError('x' * 20_000_000)", "ConnectionResetError(104, 'R')"):
        run(f"sys.stderr = None; raise {error}")
        outcome = stage.outcome("a")
        assert (outcome.cause, "in main" in outcome.traceback) == ("own", True)
        assert outcome.traceback.splitlines()[-1].startswith(error.partition("(")[0])

    for code in ("dist.destroy_process_group(); wait_for('end')", "Thread(target=wait_for, args=['end']).start()"):
        run(f"from threading import Thread; {code}")
        stage.until(lambda: stage.registration("a").finishing, "it to be past its training")
        stage.stop("drain", grace=600)
        holds(lambda: not (stage.folder / "saving0").exists(), "no signal", 0.5)
        end = stage.write("end", "")
        assert stage.outcome("a").result == "succeeded"
        end.unlink()

    # The order's grace period is longer than the pod's own, which is the one to plan for.
    run("wait_for('never')")
    agent.terminate()
    assert (stage.outcome("a").result, agent.wait(30)) == ("left", 143)


def test_events_and_metrics_reach_torchelastics_handlers(stage):
    stage.write("train.py", "")
    stage.write(
        "launch.py",
        """
        import logging, sys
        from torch.distributed import run
        from torch.distributed.elastic import events, metrics
        events.handlers._log_handlers["null"] = logging.StreamHandler(sys.stdout)
        metrics.configure(metrics.ConsoleMetricHandler(), "torchelastic")
        run.main(["--run-path", "train.py"]) if __name__ == "__main__" else None
        """,
    )
    agent = stage.launch("a", "python", "-u", "launch.py", LOGLEVEL="INFO")
    stage.begin("a")
    assert stage.outcome("a").result == "succeeded"
    stage.stop("exit")
    assert agent.wait(30) == 0
    assert stage.log("a").count('"name": "torchelastic.worker.status.SUCCEEDED"') == 2  # the worker and the agent
    assert "workers.default.run_success_no_retries=1" in stage.log("a")


@pytest.mark.parametrize(
    ("pretence", "complaint"),
    [
        ("torch.__version__ = '2.3.1+cu121'", "UnsupportedTorch: The image has torch 2.3.1+cu121"),
        ("sys.version_info = (3, 9, 0)", "UnsupportedPython: The image has Python 3.9"),
    ],
)
def test_an_old_torch_or_python_is_named(stage, pretence, complaint):
    script = f"import sys, torch.distributed.run; {pretence}; torch.distributed.run.main(['train.py'])"
    assert stage.launch("a", "python", "-c", script).wait(60) == 78
    assert f"elasticjob: {complaint}" in stage.log("a")


def test_deepspeeds_launcher_is_stopped_with_the_command_to_use(stage):
    stage.write("deepspeed", "#!/usr/bin/env python\nopen('ran', 'w')").chmod(0o755)
    assert stage.launch("a", "sh", "-c", "./deepspeed train.py").wait(60) == 78
    assert "Use `torchrun train.py ARGS`" in stage.log("a")
    assert not (stage.folder / "ran").exists()


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"train.py": "import os\nos.environ['OMP_NUM_THREADS'] = '3'\nimport numpy, torch"}, "sets a variable"),
        ({"train.py": "import torch, os\nos.environ.setdefault('TORCHDYNAMO_DISABLE', '1')"}, "sets a variable"),
        ({"train.py": "", "queue.py": ""}, "its own 'queue'"),
        ({"train.py": "import torch, os\nos.environ['TORCH_HOME'] = '/cache'", "model.py": ""}, None),
    ],
)
def test_a_script_that_would_notice_a_warm_start_is_recognised(tmp_path, files, why):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    obstacle = script_obstacle(["python", "-u", str(tmp_path / "train.py")], loaded=["queue", "torch"])
    assert why in obstacle if why else obstacle is None


def test_workers_start_cold_when_importing_torch_leaves_a_thread(stage):
    stage.write("train.py", NOTE + "import sys; note('warm', 'torch' in sys.modules)")
    stage.write("image/sitecustomize.py", "import _thread, time; _thread.start_new_thread(time.sleep, (600,))")
    stage.launch("a", "torchrun", "train.py", warm=True, PYTHONPATH="image")
    stage.begin("a")
    assert stage.note("warm0") is False
    assert "Workers will start cold: importing torch started threads" in stage.log("a")


PACKAGES = {
    "harmless": "",
    "reads_the_rank": "import os; RANK = os.environ.get('RANK')",
    "reads_a_setting": "import os; SETTING = os.getenv('SETTING')",
    "has_a_thread": "import _thread, time; _thread.start_new_thread(time.sleep, (600,))",
    "project": "",  # installed from a folder
    "own": "",
}


def test_a_restart_has_the_scripts_safe_packages_imported_ahead_and_so_has_a_new_node(stage):
    for name, source in PACKAGES.items():
        stage.write(f"{name}.py" if name == "own" else f"installed/{name}.py", source)
    stage.write("installed/project-1.dist-info/RECORD", "project.py,,")
    stage.write("installed/project-1.dist-info/direct_url.json", "{}")
    script = f"""
import os, sys, time, torch
ahead = [name for name in {list(PACKAGES)} if name in sys.modules]
os.environ["SETTING"] = "the script's"
import {", ".join(PACKAGES)}
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
note("found", [ahead, reads_the_rank.RANK, reads_a_setting.SETTING])
time.sleep(600)
"""
    stage.write("train.py", NOTE + script)
    stage.launch("a", "torchrun", "train.py", warm=True, PYTHONPATH=str(stage.folder / "installed"))
    stage.begin("a")
    assert stage.note("found0") == [[], "0", "the script's"]
    stage.until(lambda: "packages are imported ahead" in stage.log("a"), "the next fork server")
    for cause in ("reads_the_rank is not imported ahead, because it reads RANK", "SETTING, which", "starts threads"):
        assert cause in stage.log("a")

    stage.stop("drain")
    stage.launch("b", "torchrun", "train.py", warm=True, PYTHONPATH=str(stage.folder / "installed"))
    stage.begin("b", "a")
    assert [stage.note(f"found{rank}") for rank in "01"] == [[["harmless"], rank, "the script's"] for rank in "01"]


def test_workers_may_open_more_files_than_a_low_soft_limit_allows(stage):
    stage.write("train.py", NOTE + "import resource; note('limits', resource.getrlimit(resource.RLIMIT_NOFILE))")
    stage.launch("a", "bash", "-c", "ulimit -Sn 1024; ulimit -Hn 2000; torchrun train.py")
    stage.begin("a")
    assert stage.note("limits0") == [2000, 2000]
