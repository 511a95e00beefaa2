"""Other operators' manifests, in the shapes that their users write, each with what it must convert to."""

import copy

GPUS = {"limits": {"nvidia.com/gpu": 4}}


def replica(count=None, trainer=None, others=(), **fields):
    container = {"name": "pytorch", "image": "trainer", "command": ["torchrun", "train.py"]} | (trainer or {})
    return {"replicas": count, "template": {"spec": {"containers": [*others, container]}}} | fields


def pytorchjob(worker=None, master=None, metadata=None, **spec):
    types = {"Master": master, "Worker": worker or (None if master else replica(2))}
    body = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "job"} | (metadata or {})}
    return copy.deepcopy(body | {"spec": {"pytorchReplicaSpecs": types} | spec})


def torchelastic(worker=None, **spec):
    body = {"apiVersion": "elastic.pytorch.org/v1alpha1", "kind": "ElasticJob", "metadata": {"name": "job"}}
    return body | {"spec": {"replicaSpecs": {"Worker": worker or replica(2)}} | spec}


def running(command=None, args=None, kind=pytorchjob, **trainer):
    return kind(replica(2, {"command": command, "args": args} | trainer))


def size(low, high, replicas):
    return {"minNodes": low, "maxNodes": high, "replicas": replicas}


def trainer(**fields):
    return {"template": {"spec": {"containers": [fields]}}}


PYTHON = {"command": ["python", "train.py"], "resources": GPUS}

# The old job, a part of the new spec, and words of the warnings, one for each.
CASES = {
    "fixed size": (pytorchjob(replica(3), replica(1)), size(4, 4, 4), []),
    "only a master": (pytorchjob(replica(0), replica()), size(1, 1, 1), []),
    "a master that differs": (pytorchjob(replica(1), replica(1, {"image": "b"})), size(2, 2, 2), ["Master.template"]),
    "elastic": (pytorchjob(elasticPolicy={"minReplicas": 1, "maxReplicas": 8}), size(1, 8, 2), []),
    "only a maximum": (pytorchjob(elasticPolicy={"maxReplicas": 128}), size(2, 128, 2), []),
    "too few": (pytorchjob(elasticPolicy={"minReplicas": 3}), size(3, 3, 3), ["asks for 3"]),
    "processes without torchrun": (
        pytorchjob(replica(2, PYTHON), nprocPerNode="8"),
        {"procsPerNode": 1},
        ["nprocPerNode"],
    ),
    "python that only installs": (
        running(["sh", "-c", "python -m pip install x && ./go.sh"]),
        {"procsPerNode": None},
        ["no torchrun"],
    ),
    "another launcher": (running(["deepspeed", "t.py"]), {}, ["deepspeed"]),
    "accelerate": (running(["python", "-m", "accelerate.commands.launch", "t.py"]), {}, []),
    "comments": (
        running(["bash", "-c", "--"], ["# don't\ntorchrun --nproc_per_node=`a b` --nnodes 2 t.py # it's\n"]),
        trainer(args=["# don't\ntorchrun --nproc_per_node=`a b` t.py # it's\n"]),
        ["--nnodes 2"],
    ),
    "flags out of sight": (running(["sh", "-c", "torchrun $MORE --nnodes=2 t.py"]), {}, ["still has --nnodes=2"]),
    "what only Kubeflow set": (
        running(
            ["sh", "-c", '[ "$PET_NODE_RANK" = 0 ] && a; torchrun t.py tcp://job-master-0:1'],
            env=[{"name": "R", "value": "$(RANK)"}],
        ),
        {},
        ["PET_NODE_RANK", "uses RANK", "job-master-0"],
    ),
    "restarts in a variable": (
        running(["torchrun", "t.py"], env=[{"name": "PET_MAX_RESTARTS", "value": "9"}]),
        {"failurePolicy": {"backoffLimit": 9}},
        ["PET_MAX_RESTARTS"],
    ),
    "a wide range": (torchelastic(maxReplicas=128), size(2, 128, 2) | {"procsPerNode": 1}, []),
    "no bounds": (torchelastic(rdzvEndpoint="etcd:2379"), size(2, 2, 2), ["rdzvEndpoint"]),
    "a rendezvous": (
        pytorchjob(elasticPolicy={"rdzvHost": "h", "rdzvPort": 1, "rdzvId": "i", "rdzvConf": [], "standalone": False}),
        size(2, 2, 2),
        ["rdzvHost", "rdzvPort", "rdzvId", "rdzvConf", "standalone"],
    ),
    "processes": (pytorchjob(nprocPerNode="8"), {"procsPerNode": 8}, []),
    "processes in the command too": (
        pytorchjob(replica(2, {"command": ["torchrun", "--nproc_per_node", "2", "t.py"]}), nprocPerNode="8"),
        {"procsPerNode": None},
        ["nprocPerNode"],
    ),
    "one process with many GPUs": (pytorchjob(replica(2, PYTHON)), {"procsPerNode": 1} | trainer(**PYTHON), []),
    "python behind a shell": (
        running(["sh", "-c", "python t.py --rank $RANK"]),
        trainer(command=["torchrun", "--no-python", "sh", "-c", "python t.py --rank $RANK"]),
        ["now runs under torchrun"],
    ),
    "its own flags": (
        running(
            ["python", "-m", "torchelastic.distributed.launch", "--nnodes"], ["1:4", "--standalone", "t.py", "--nnodes"]
        ),
        trainer(command=["python", "-m", "torch.distributed.run"], args=["t.py", "--nnodes"]),
        ["has replaced", "--nnodes 1:4", "--standalone"],
    ),
    "its own flags in a script": (
        running(
            ["bash", "-lc"], ['a; torchrun \\\n --rdzv_id="a b" --max_restarts 9 \\\n --tee 3 t.py --nnodes 2 | b']
        ),
        trainer(args=["a; torchrun \\\n --tee 3 t.py --nnodes 2 | b"]) | {"failurePolicy": {"backoffLimit": 9}},
        ["--rdzv_id", "--max_restarts", "If that is for torchrun"],
    ),
    "only the launcher's arguments": (
        running(args=["--nproc_per_node=2", "t.py", 3], kind=torchelastic),
        trainer(command=["torchrun"], args=["--nproc_per_node=2", "t.py", "3"]) | {"procsPerNode": None},
        ["entry point"],
    ),
    "the command among the arguments": (running(args=["torchrun", "t.py"]), trainer(command=["torchrun", "t.py"]), []),
    "an unknown entry point": (running(args=["--lr", 0.1]), {"launcher": "Torchrun"}, ["--entrypoint"]),
    "an opaque command": (running(["./run.sh"]), trainer(command=["./run.sh"]), ["shows no torchrun"]),
    "variables": (
        running(
            ["torchrun", "t.py"],
            env=[{"name": "PET_NNODES", "value": "2"}, {"name": "LR", "value": "1e-3"}, {"name": "N", "value": 1}],
        ),
        trainer(env=[{"name": "LR", "value": "1e-3"}, {"name": "N", "value": "1"}]),
        ["PET_NNODES"],
    ),
    "a sidecar first": (
        pytorchjob(replica(2, others=[{"name": "proxy", "image": "proxy"}])),
        {"template": {"spec": {"containers": [{"name": "pytorch"}, {"name": "proxy"}]}}},
        [],
    ),
    "never restarted": (pytorchjob(replica(2, restartPolicy="Never")), {"failurePolicy": {"backoffLimit": 0}}, []),
    "a run policy": (
        pytorchjob(
            runPolicy={
                "suspend": True,
                "activeDeadlineSeconds": 60,
                "ttlSecondsAfterFinished": 0,
                "cleanPodPolicy": "All",
                "managedBy": "another",
                "schedulingPolicy": {
                    "queue": "q",
                    "priorityClass": "high",
                    "minAvailable": 2,
                    "scheduleTimeoutSeconds": 9,
                },
            }
        ),
        {"suspend": True, "activeDeadlineSeconds": 60, "ttlSecondsAfterFinished": 0}
        | {"scheduling": {"gangTimeoutSeconds": 9, "podGroup": "Volcano"}}
        | {
            "template": {
                "metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "q"}},
                "spec": {"priorityClassName": "high"},
            }
        },
        ["cleanPodPolicy", "minAvailable", "managedBy"],
    ),
    "a job that Kueue has suspended": (
        pytorchjob(metadata={"labels": {"kueue.x-k8s.io/queue-name": "q"}}, runPolicy={"suspend": True}),
        {"suspend": None},
        ["suspend"],
    ),
    "queue labels": (
        pytorchjob(metadata={"labels": {"kai.scheduler/queue": "q", "team": "a"}}),
        {"template": {"metadata": {"labels": {"kai.scheduler/queue": "q", "team": None}}}},
        [],
    ),
}
