import shlex

import pytest

from elasticjob.api import command
from tests.support.scene import make_job


def spec(words, args=None, resources=None, launcher="Torchrun", **fields):
    return make_job(
        launcher=launcher, container={"command": words, "args": args, "resources": resources}, **fields
    ).spec


@pytest.mark.parametrize(
    ("words", "args", "flag"),
    [
        (["torchrun", "--standalone", "train.py"], None, "--standalone"),
        (["/opt/conda/bin/torchrun"], ["--nproc_per_node", "2", "--nnodes", "4", "train.py"], "--nnodes"),
        (["python", "-m", "torch.distributed.run", "--rdzv_backend=c10d", "-m", "train"], None, "--rdzv-backend"),
        (["torchrun", "-m", "--nnode=2", "train"], None, "--nnodes"),
        (["bash", "-lc"], ["pip install x &&torchrun \\\n  --rdzv-endpoint $HOST:29400 train.py"], "--rdzv-endpoint"),
        (["/usr/bin/env", "A=1", "sh", "-e", "-c", "# don't\nexec torchrun --nnodes=1 t.py"], None, "--nnodes"),
        (["sh", "-c", "bash -c 'cd /app; torchrun \"--rdzv-id\" 1 t.py'"], None, "--rdzv-id"),
        (None, ["--nnodes=1:4", "train.py"], "--nnodes"),
        (None, ["torchrun", "--rdzv-id=1", "train.py"], "--rdzv-id"),
    ],
)
def test_flags_that_would_split_the_job_are_named(words, args, flag):
    assert f"Remove {flag} from" in command.conflict(spec(words, args))


@pytest.mark.parametrize(
    "words",
    [
        ["torchrun", "train.py", "--nnodes=4", "--standalone"],
        ["torchrun", "--no-python", "trainer", "--rdzv-id=1"],
        ["torchrun", "--nproc-per-node=gpu", "--max-restarts", "3", "-r", "3", "train.py"],
        ["bash", "-c", "torchrun --nnodes=${PET_NNODES} train.py; other --standalone"],
        ["bash", "-c", "# torchrun --standalone train.py\ntorchrun train.py"],
        ["bash", "-c", 'echo "unpaired; torchrun train.py'],
        ["bash", "-c", "echo 'was: a; torchrun --nnodes=2'; torchrun train.py"],
        ["python", "train.py", "--nnodes=2"],
    ],
)
def test_other_commands_pass(words):
    assert command.conflict(spec(words)) is None


def test_procs_per_node_must_agree_with_the_commands_own_flag():
    words = ["torchrun", "--nproc", "4", "train.py"]
    assert command.conflict(spec(words, procsPerNode=4)) is None
    assert "procsPerNode is 2" in command.conflict(spec(words, procsPerNode=2))


CLAIMS = {"claims": [{"name": "gpus"}]}


@pytest.mark.parametrize(
    ("flags", "resources", "fields", "counts"),
    [
        ([], CLAIMS, {}, True),
        ([], {"limits": {"gpu.intel.com/xe": 4}}, {}, True),
        (["--nproc-per-node=$(PET_NPROC_PER_NODE)"], CLAIMS, {}, True),
        (["--nproc-per-node=2"], CLAIMS, {}, False),
        ([], CLAIMS, {"procsPerNode": 1}, False),
        ([], {"limits": {"nvidia.com/gpu": 2, "rdma/hca": 1}}, {}, False),
        ([], {"limits": {"cpu": 4}}, {}, False),
    ],
)
def test_who_counts_the_devices(flags, resources, fields, counts):
    assert command.counts_devices(spec(["torchrun", *flags, "t.py"], None, resources, **fields)) == counts


@pytest.mark.parametrize(
    ("flags", "limits", "fields", "expected"),
    [
        ([], {}, {}, 1),
        ([], {"nvidia.com/gpu": 8}, {}, 8),
        ([], {"amd.com/gpu": "4", "cpu": "500m"}, {}, 4),
        ([], {"nvidia.com/gpu": 8}, {"procsPerNode": 2}, 2),
        (["--nproc-per-node=3"], {"nvidia.com/gpu": 8}, {}, 3),
        (["--nproc-per-node=auto"], {"nvidia.com/gpu": 8}, {}, None),
    ],
)
def test_procs_per_node(flags, limits, fields, expected):
    assert command.procs_per_node(spec(["torchrun", *flags, "t.py"], None, {"limits": limits}, **fields)) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("python train.py -x", "python -m torch.distributed.run train.py -x"),
        ("/venv/bin/python3.12 -u -m pkg.train", "/venv/bin/python3.12 -m torch.distributed.run -m pkg.train"),
        ("python -O train.py", "python -m torch.distributed.run --no-python python -O train.py"),
        ("python -u -m torch.distributed.run train.py", None),
        ("python /usr/local/bin/torchrun train.py", None),
        ("python -W ignore -X faulthandler -m torch.distributed.run train.py", None),
        ("python -uWignore -um torch.distributed.run train.py", None),
        ("python -mtorch.distributed.run train.py", None),
        ("python train.py --launcher torchrun", "python -m torch.distributed.run train.py --launcher torchrun"),
        ("python -m train torchrun", "python -m torch.distributed.run -m train torchrun"),
        ("python -W torchrun train.py", "python -m torch.distributed.run --no-python python -W torchrun train.py"),
        ("python -c torchrun", "python -m torch.distributed.run --no-python python -c torchrun"),
        ("python -m accelerate.commands.launch train.py", None),
        ("torchrun train.py", None),
        ("bash run.sh", None),
    ],
)
def test_only_plain_python_is_put_under_torchrun(words, expected):
    program, *args = words.split()
    assert command.under_torchrun(spec([program], args)) == (expected or words).split()


@pytest.mark.parametrize(
    ("words", "launcher"),
    [
        (["accelerate", "launch", "train.py"], "accelerate launch"),
        (["python", "-m", "accelerate.commands.launch", "train.py"], "accelerate launch"),
        (["bash", "-c", "cd /app\n/opt/bin/deepspeed train.py"], "deepspeed"),
        (["bash", "-c", "pip install accelerate deepspeed && torchrun train.py --strategy deepspeed"], None),
    ],
)
def test_other_launchers_are_recognised(words, launcher):
    assert command.other_launcher(spec(words, launcher="Torchrun")) == launcher
    assert command.other_launcher(spec(words, launcher="Managed")) == (launcher if launcher == "deepspeed" else None)


LONG = {
    "blanks at the end": ["sh", "-c", "torchrun --nnodes=2 t.py" + " " * 100_000],
    "blanks before an unpaired quote": ["sh", "-c", "\\\n" * 50_000 + "'; torchrun --nnodes=2 t.py"],
    "unclosed substitutions": ["sh", "-c", "torchrun --nnodes=2 t.py " + "$(" * 60_000],
    "one option over and over": ["sh", *["-c"] * 20_000, "a " * 20_000 + "; torchrun --nnodes=2 t.py"],
    "a long option": ["sh", "-" + "c" * 100_000 + "1", "-c", "torchrun --nnodes=2 t.py"],
    "torchrun as each flag's value": ["torchrun", *["-r", "torchrun"] * 10_000, "--nnodes=2", "t.py"],
    "a long number": ["torchrun", "--nproc-per-node=" + "9" * 100_000, "--nnodes=2", "t.py"],
}


@pytest.mark.timeout(10)  # each takes milliseconds, unless the cost is quadratic
@pytest.mark.parametrize("words", LONG.values(), ids=LONG)
def test_a_long_command_is_read_to_its_end(words):
    assert command.procs_per_node(spec(words)) in (1, None)
    assert "Remove --nnodes" in command.conflict(spec(words))


def test_a_command_is_read_whole_up_to_the_stated_limits():
    def nested(depth):
        return ["sh", "-c", shlex.join(nested(depth - 1))] if depth else ["torchrun", "--nnodes=2", "t.py"]

    assert "Remove --nnodes" in command.conflict(spec(nested(4)))
    assert command.exceeded_limit(spec(nested(4))) is None
    assert "more than 4 shells" in command.exceeded_limit(spec(nested(5)))
    assert command.exceeded_limit(spec(["torchrun"], ["x" * (131_072 - len("torchrun "))])) is None
    assert "the limit is 131,072" in command.exceeded_limit(spec(["torchrun"], [""] * 131_072))
