"""A script with a loop of its own, through several starts. Each start is a real worker, and the test is its agent."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from elasticjob.agent.in_worker.imports import Imports
from elasticjob.agent.in_worker.reports import ReportReader
from elasticjob.agent.install import install
from elasticjob.agent.processes.warm import ForkServer
from elasticjob.protocol import causes, records
from elasticjob.protocol.environment import REPORTS_VARIABLE
from elasticjob.protocol.records import Activity, Round, Saved
from tests.support.agents import BIN
from tests.support.api import ROOT
from tests.support.waiting import until

SCRIPT = ROOT / "tests/support/own_loop.py"
COMMAND = [str(BIN / "python"), "-u", str(SCRIPT)]
DCP = "import torch.distributed.checkpoint as dcp; "
SAFETENSORS = "from safetensors.torch import load_model, save_model; "
ALONE = (
    "os.environ['GLOO_SOCKET_IFNAME'] = 'lo'; import torch.distributed as dist\n"
    "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
)
SHARD = (
    "from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor; mesh = DeviceMesh('cpu', [0])\n"
    "shards = [nn.Parameter(distribute_tensor(p.detach(), mesh, [Shard(0)])) for p in model.parameters()]\n"
    "for shard in shards: shard.grad = torch.ones_like(shard)\n"
    "torch.optim.SGD(shards).step(); dcp.save({'shards': shards}, checkpoint_id='last')"
)
SGD = "kind=torch.optim.SGD"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has imported what the scripts need, as a job's has after the first step."""
    install(home := tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        (home / "lib/safetensors").symlink_to(Path(os.environ["FRAMEWORKS"], "safetensors"))
        patch.setenv("PYTHONPATH", str(home / "lib"))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setattr(sys, "executable", COMMAND[0])
        server = ForkServer(COMMAND, Imports(["torch.distributed.checkpoint", "safetensors.torch"], {}).encode())
        yield server
        server.close()


class Job:
    """Passes what each start has saved on to the next, as the agent and the operator do."""

    def __init__(self, server, folder):
        self.server, self.folder, self.saved, self.order = server, folder, None, Round(0, mode="Auto")

    def begin(self, code, rank=0, nodes=1):
        saved, members = self.saved or Saved(0), tuple((f"w-{number}", 1, "") for number in range(nodes))
        of_saves = {"saved_paths": saved.paths, "first_weights": saved.first_weights}
        self.order = replace(self.order, number=self.order.number + 1, members=members, **of_saves)
        self.reader = ReportReader(str(self.folder / "w"), records.encode(self.order))
        env = {REPORTS_VARIABLE: self.reader.prefix, "RANK": str(rank), "LOCAL_WORLD_SIZE": "1"}
        (self.folder / "waiting").unlink(missing_ok=True)
        self.process = self.server.fork([*COMMAND, f"os.chdir({str(self.folder)!r})\n{code}"], env, [1, 2])

    def end(self, number=None):
        """Returns the cause of the worker's failure. With a signal's number, it is sent that once it stands still."""
        if number:
            until((self.folder / "waiting").exists, "the script to stand still", 60, interval=0.01)
            os.kill(self.process.pid, number)
        self.exit_code = self.process.wait(60)
        if record := self.reader.saved(self.exit_code, signalled=bool(number)):
            self.saved = records.decode(Saved, record)
        return self.reader.error[0]

    def run(self, code, signal_number=None, **place):
        self.begin(code, **place)
        return self.end(signal_number)

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file() and path.stem != "w"}


@pytest.fixture
def job(server, tmp_path):
    return Job(server, tmp_path)


# Each is the first start, and the second if that differs.
STARTING_OVER = {
    "seeded": ["build(); train(); save()"],
    "unseeded": ["build(None); train(); save()"],
    "without a step count": [f"build(None, {SGD}); train(); torch.save(model.state_dict(), 'last.pt')"],
    "a whole module": ["build(None); train(); torch.save(model, 'last.pt')"],
    "cast and renamed": ["build(); train(); torch.save([p.detach().half() for p in model.parameters()], 'last.pt')"],
    "a single tensor": [
        "w = torch.randn(5, requires_grad=True); w.sum().backward(); torch.optim.SGD([w]).step(); torch.save(w, 'a')"
    ],
    "from pretrained weights, with an unseeded head": [
        "build(1); torch.save(model[0].state_dict(), 'base.pt')\n"
        "build(None); model[0].load_state_dict(torch.load('base.pt')); train(); save()",
        "build(None); model[0].load_state_dict(torch.load('base.pt')); train(); save()",
    ],
    "from an earlier job's checkpoint": [
        "build(None); train(); save('old.pt')",
        "build(None); load('old.pt'); train(); save()",
        "build(None); load('old.pt'); train(); save()",
    ],
    "after loading a cached dataset": [
        "torch.save(torch.ones(9, 3), 'data.pt'); build(None); train(); save()",
        "torch.load('data.pt'); build(None); train(); save()",
    ],
    "with a copy of the model": [
        "build(None); model.load_state_dict(model.state_dict()); train(); save()",
    ],
    "saving before its first step": ["build(None); save(); train(); save()"],
    "saving before it has an optimizer": [
        "torch.manual_seed(0); m = nn.Linear(3, 1); torch.save(m.state_dict(), 'last.pt')\n"
        "m(torch.ones(3)).backward(); torch.optim.SGD(m.parameters()).step(); torch.save(m.state_dict(), 'last.pt')"
    ],
    "opening the file itself before its first step": [
        "build()\nfor _ in range(2):\n  with Path('last.pt').open('wb') as file: save(file)\n  train()"
    ],
    "renaming before its first step": [
        "build()\nfor n in 0, 1: save(f'{n}.tmp'); os.rename(f'{n}.tmp', 'last.pt'); train()"
    ],
    "through a buffer": [
        "import io; build(); train(); save(buffer := io.BytesIO()); Path('last.pt').write_bytes(buffer.getvalue())"
    ],
    "with a rate that begins at 0": [
        "build(); group = optimizer.param_groups[0]; group['lr'] = 0; train(1); group['lr'] = 1; train(); save()"
    ],
    "safetensors": [SAFETENSORS + "build(None); train(); save_model(model, 'last.safetensors')"],
    "distributed checkpoint": [DCP + "build(None); train(); dcp.save(state(), checkpoint_id='last')"],
    "sharded, from pretrained weights": [
        DCP + ALONE + "build()\nif not Path('base.pt').exists(): save('base.pt')\nload('base.pt')\n" + SHARD
    ],
    "asynchronously": [DCP + "build(None); train(); dcp.async_save(state(), checkpoint_id='last').result()"],
    "with only its second optimizer saved": ["build(width=4); train(1); build(None); train(); save()"],
    "catching Exception": ["build()\nfor _ in range(3):\n  try: train()\n  except Exception: pass\n  save()"],
    "catching everything, and saving at the end": [
        "build()\ntry: train()\nexcept BaseException: pass\ntry: save()\nexcept BaseException: sys.exit(0)"
    ],
}


@pytest.mark.parametrize("starts", STARTING_OVER.values(), ids=STARTING_OVER)
def test_a_script_that_has_saved_and_starts_over_is_stopped_before_it_writes_anything(job, starts):
    *earlier, last = starts if len(starts) > 1 else starts * 2
    for code in earlier:
        job.saved = None
        assert job.run(code) == ""
    files = job.files()
    assert (job.run(last), job.exit_code) == (causes.DID_NOT_RESUME, 1)
    assert job.files() == files
    assert "resumeArgs" in job.reader.error[1].splitlines()[-1]


RESUMING = {
    "seeded": ["build(); train(); save()", "build(); load(); save(); train(); save()"],
    "without a step count": [f"build(None, {SGD}); train(); save()", f"build(None, {SGD}); load(); train(); save()"],
    "without its optimizer": ["build(None); train(); save()", "build(None); load(with_optimizer=False); train()"],
    "from a later checkpoint, in place": [
        "build(None); train(); save(); train(); save('later.pt')",
        "build(None)\nfor name, value in torch.load('later.pt')['model'].items():\n"
        "  model.state_dict()[name].copy_(value)\ntrain()",
    ],
    "safetensors": [
        SAFETENSORS + "build(None); train(); save_model(model, 'last.safetensors')",
        "from safetensors import safe_open; build(None); file = safe_open('last.safetensors', 'pt')\n"
        "assert isinstance(file, safe_open)\n"
        "for name in file.keys(): model.state_dict()[name].copy_(file.get_tensor(name))\ntrain()",
    ],
    "distributed checkpoint": [
        DCP + "build(None); train(); dcp.save(state(), checkpoint_id='last')",
        DCP + "from torch.distributed.checkpoint.state_dict import get_state_dict; build(None)\n"
        "dcp.load({'model': get_state_dict(model, optimizer)[0]}, checkpoint_id='last'); train()",
    ],
    "after an empty step": [
        "build(); train(); save()",
        "build()\nfor p in model.parameters(): p.grad = torch.zeros_like(p)\noptimizer.step(); load(); train()",
    ],
    "after saving its first weights aside": [
        "build(); train(); save()",
        "build(); torch.save(model.state_dict(), 'first.pt'); load(); train()",
    ],
    "and then making a new model": ["build(); train(); save()", "build(); load(); train(); build(); train(); save()"],
    "in a later phase": ["build(); train(); save()", "build(width=4); train(); save('head.pt')"],
    "at its next fold": ["build(); train(); save('0.pt'); build(); train()", "build(); train(); save('1.pt')"],
    "beside a model that it never saves": [
        "build(width=4); train(1); build(); train(); save()",
        "build(width=4); train(1); build(); load(); train()",
    ],
}


@pytest.mark.parametrize(("first", "second"), RESUMING.values(), ids=RESUMING)
def test_a_script_that_resumes_is_left_alone(job, first, second):
    assert (job.run(first), bool(job.saved)) == ("", True)
    assert (job.run(second), job.exit_code) == ("", 0)


def test_a_script_that_resumes_its_first_phase_but_not_its_second_is_stopped(job):
    job.run("build(); train(); save()")
    second_phase = "build(width=4); train(); save('head.pt')"
    assert [job.run(second_phase) for _ in range(2)] == ["", causes.DID_NOT_RESUME]


NO_CHECKPOINT = {
    "at step 0": "build(); save(); train()",
    "a cached dataset": "build(); train(); torch.save({'x': torch.ones(8, 3), 'weight': torch.ones(9)}, 'data.pt')",
    "pickled tensors": "import pickle; build(); train(); pickle.dumps(state())",
    "a copy in memory": "import io; build(); train(); torch.save(model.state_dict(), io.BytesIO())",
    "another model": "build(); train(); torch.save(nn.Linear(7, 7).state_dict(), 'teacher.pt')",
    "refused": "build(); train()\ntry: save('no/such/folder.pt')\nexcept RuntimeError: pass",
}
BROKEN_OFF = {
    "in the file": "torch.save([state(), Fatal()], 'last.pt')",
    "in a second file": "torch.save(model.state_dict(), 'model.pt'); torch.save(Fatal(), 'optimizer.pt')",
    "before the rename": "save('last.pt.tmp'); os._exit(1)",
}


@pytest.mark.parametrize("code", NO_CHECKPOINT.values(), ids=NO_CHECKPOINT)
def test_a_save_of_anything_but_trained_weights_does_not_count(job, code):
    assert (job.run(f"{code}\ntrain()"), job.exit_code, job.saved) == ("", 0, None)


@pytest.mark.parametrize("code", BROKEN_OFF.values(), ids=BROKEN_OFF)
def test_a_save_that_is_broken_off_does_not_count(job, code):
    assert (job.run(f"build(); train(); {code}"), job.exit_code, job.saved) == ("", 1, None)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("code", ["save('last.tmp'); stand_still()", "def barrier(): stand_still()\nsave(); barrier()"])
def test_a_save_that_is_killed_before_its_rename_or_the_other_ranks_does_not_count(job, code, number):
    job.run(f"build(); train()\n{code}", number)
    assert job.saved is None


@pytest.mark.parametrize("code", ["save()", "save('last.tmp'); os.rename('last.tmp', 'last.pt')"])
def test_a_whole_save_is_reported_without_waiting_for_another_step(job, code):
    job.begin(f"build(); train(); {code}; stand_still()")
    until(lambda: job.reader.saved(None, signalled=False), "the report", 60, interval=0.01)
    job.end(signal.SIGKILL)


@pytest.mark.parametrize("end", ["os._exit(143)", "signal.signal(15, signal.SIG_DFL); signal.raise_signal(15)"])
def test_a_save_in_a_signal_handler_counts(job, end):
    handler = f"def on_signal(*_): torch.save(model.state_dict(), 'last.pt'); {end}"
    job.run(f"{handler}\nsignal.signal(15, on_signal); build(); train(); stand_still()", signal.SIGTERM)
    assert job.saved.paths == (str(job.folder / "last.pt"),)


def test_another_rank_may_have_its_weights_from_rank_0_but_may_not_overwrite_before_that_one_is_judged(job):
    job.run("build(None); train(); save()", rank=1)
    assert job.run("build(None); train(1); save()", rank=1) == causes.DID_NOT_RESUME
    assert job.run("build(None); train(2); save()", rank=1) == ""


@pytest.mark.parametrize("mode", ["", "Held", "SameRun"])
def test_only_auto_stops_a_script_but_a_save_is_reported_in_any_mode(job, mode):
    job.order = Round(0, mode=mode)
    assert [job.run("build(); train(); save()", nodes=2) for _ in range(2)] == ["", ""]
    assert job.saved.paths


@pytest.mark.parametrize("loop", ["transformers.trainer", "elasticjob.training.session"])
def test_a_step_of_a_framework_or_the_library_is_not_judged(job, loop):
    code = f"build(); exec('train()', {{'__name__': {loop!r}, 'train': train}}); save()"
    assert [job.run(code, nodes=2) for _ in range(2)] == ["", ""]


def test_a_script_on_several_nodes_without_a_group_that_joins_them_fails_at_its_first_step(job):
    for code in ("", ALONE):
        assert (job.run(f"{code}build(); train()", nodes=2), job.reader.steps) == (causes.NO_PROCESS_GROUP, 0)
    assert job.run("import elasticjob; build(); train()", nodes=2) == ""


SPOIL = "model[0].weight.data[0, 0] = float({!r})\n"
SAVES = {
    "torch": "save()",
    "safetensors": f"{SAFETENSORS}save_model(model, 'last.pt')",
    "distributed": f"{DCP}dcp.save(model.state_dict(), checkpoint_id='last')",
}


@pytest.mark.parametrize("number", ["nan", "inf"])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_weights_that_are_not_finite_do_not_replace_a_checkpoint(job, save, number):
    keep = "import shutil; shutil.copytree('.', 'before', ignore=shutil.ignore_patterns('w.*'))"
    assert job.run(f"{ALONE}build(); train(); {save}\n{keep}\n{SPOIL.format(number)}{save}") == causes.NOT_FINITE
    files = {path.relative_to(job.folder): data for path, data in job.files().items()}
    kept = {Path(*path.parts[1:]): data for path, data in files.items() if path.parts[0] == "before"}
    assert kept
    assert kept.items() <= files.items()


@pytest.mark.parametrize(
    "code",
    [
        f"{SPOIL.format('-inf')}save()",
        "torch.save([model.state_dict(), torch.tensor(float('nan'))], 'last.pt')",
        f"good = [p.detach().clone() for p in model.parameters()]; {SPOIL.format('nan')}"
        "torch.save([good, torch.tensor(torch.nan)], 'last.pt')",
        f"model[0].weight.requires_grad_(False); {SPOIL.format('inf')}save()",
    ],
    ids=["a mask", "a metric", "a good copy", "a constant"],
)
def test_other_numbers_that_are_not_finite_are_saved(job, code):
    assert (job.run(f"build(); train()\n{code}"), job.exit_code, (job.folder / "last.pt").exists()) == ("", 0, True)


SCALED = """
model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
optimizer = torch.optim.Adam(model.parameters(), fused={})
for step in range(41):
    optimizer.zero_grad()
    scaler.scale(model(torch.ones(3)).half().float() * {}).backward()
    scaler.step(optimizer)
    scaler.update()
del scaler
{}
torch.save(model.state_dict(), "last.pt")
"""
SCALERS = {
    "NaN": (False, "torch.nan", "", causes.NOT_FINITE),
    "NaN in a fused optimizer": (True, "torch.nan", "", causes.NOT_FINITE),
    "NaN, and then gradients that underflow": (False, "(torch.nan if step < 40 else 0.1)", "", causes.NOT_FINITE),
    "NaN beside an optimizer with no scaler": (
        False,
        "torch.nan",
        "torch.optim.SGD([torch.ones(1)]).step()",
        causes.NOT_FINITE,
    ),
    "overflows until the scale is below 1": (False, "1e7", "", ""),
    "a fallback to float32": (
        False,
        "torch.nan",
        "optimizer.zero_grad(); model.bias.sum().backward(); optimizer.step()",
        "",
    ),
}


@pytest.mark.parametrize(("is_fused", "factor", "then", "cause"), SCALERS.values(), ids=SCALERS)
def test_nothing_is_saved_under_a_scaler_that_has_collapsed(job, is_fused, factor, then, cause):
    assert (job.run(SCALED.format(is_fused, factor, then)), (job.folder / "last.pt").exists()) == (cause, not cause)


def test_what_can_not_be_looked_into_is_saved_and_loaded_all_the_same(job):
    odd = "class Odd(torch.Tensor):\n  shape = property(lambda _: 1 / 0)\nodd = torch.ones(1).as_subclass(Odd)\n"
    job.run("build(None); train(); save()")
    code = "torch.save(odd, 'odd.pt'); torch.load('odd.pt', weights_only=False); build(None); train()"
    assert (job.run(odd + code), job.exit_code) == ("", 0)


TWO_NODES = """
import itertools, json, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
Path(f"arguments{rank}").write_text(json.dumps(sys.argv[2:]))
build(None)
if "--resume" in sys.argv:
    load()
ddp = nn.parallel.DistributedDataParallel(model)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(10**5, 3), 4 + rank)):
    ddp(batch).sum().backward()
    optimizer.step()
    if step == 3 and rank == 1:
        save()
    time.sleep(0.02)
"""


def test_agents_report_a_save_and_their_batches_and_pass_resume_args_on_warm_and_cold(stage):
    def batches():
        found = [stage.read(Activity, records.ACTIVITY + pod) for pod in "ab"]
        return all(activity and activity.batch for activity in found) and [activity.batch for activity in found]

    for pod in "ab":
        stage.launch(pod, "torchrun", SCRIPT, TWO_NODES, warm=pod == "a")
    stage.begin("a", "b", mode="Auto")
    saved = stage.until(lambda: stage.read(Saved, records.SAVED), "the save")
    assert stage.until(batches, "the batches") == [4, 5]
    assert [stage.note(f"arguments{rank}") for rank in (0, 1)] == [[], []]

    stage.stop("abort")
    typed = ("--resume", "pa$$word", "$(HOME)", "${local_rank}", "a 'b'", "")
    stage.begin("a", "b", mode="Auto", resume_args=typed, saved_paths=saved.paths, first_weights=saved.first_weights)
    assert [tuple(stage.note(f"arguments{rank}")) for rank in (0, 1)] == [typed] * 2
    stage.until(lambda: stage.read(records.Progress, records.PROGRESS).resumed_from == 4, "it to resume")
