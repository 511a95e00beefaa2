"""TrainJobs and their runtimes, each with what it must convert to or why it must be refused."""

import copy

from tests.support.old_jobs import size, trainer

API = "trainer.kubeflow.org/v1alpha1"
TORCHRUN = ["torchrun", "t.py"]
CLAIM = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
MOUNT = {"name": "data", "mountPath": "/data"}
GPUS = {"limits": {"nvidia.com/gpu": 4}}
HOSTFILE = ["--hostfile", "/etc/mpi/hostfile"]
LOST_VARIABLES = "no longer gets PET_NODE_RANK"  # every torch job's warning


def step(name="node", role="trainer", container=None, pod=None, job=None, **fields):
    own = {"name": role if "initializer" in str(role) else "node", "image": "base"} | (container or {})
    metadata = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": role}} if role else {}
    spec = {"template": {"spec": {"containers": [own]} | (pod or {})}} | (job or {})
    return {"name": name, "template": {"metadata": metadata, "spec": spec}} | fields


def initializer(kind="dataset", container=None, **fields):
    name = f"{kind}-initializer"
    return step(name, name, {"volumeMounts": [MOUNT]} | (container or {}), **{"pod": {"volumes": [CLAIM]}} | fields)


def runtime(*steps, kind="ClusterTrainingRuntime", metadata=None, job_set=None, **spec):
    template = {"spec": {"replicatedJobs": list(steps) or [step()]} | (job_set or {})}
    body = {"apiVersion": API, "kind": kind, "metadata": {"name": "base"} | (metadata or {})}
    return copy.deepcopy(body | {"spec": {"mlPolicy": {"numNodes": 1, "torch": {}}, "template": template} | spec})


def deepspeed(node=None, framework="deepspeed", **mpi):
    sshd = step(role=None, container={"command": ["sshd"], "readinessProbe": {"tcpSocket": {"port": 22}}}, pod=node)
    return runtime(
        sshd,
        step("launcher", dependsOn=[{"name": "node", "status": "Ready"}]),
        metadata={"labels": {"trainer.kubeflow.org/framework": framework}},
        mlPolicy={"mpi": {"runLauncherAsNode": True, "mpiImplementation": "OpenMPI"} | mpi},
        job_set={"successPolicy": {"operator": "All", "targetReplicatedJobs": ["launcher"]}},
    )


def trainjob(command=TORCHRUN, spec=None, metadata=None, **settings):
    own = {"runtimeRef": {"name": "base"}, "trainer": {"command": command, "numNodes": 2} | settings} | (spec or {})
    return copy.deepcopy(
        {"apiVersion": API, "kind": "TrainJob", "metadata": {"name": "job"} | (metadata or {}), "spec": own}
    )


def patch(pod, job="node", manager="example.com/a", **template):
    jobs = [{"name": job, "template": {"spec": {"template": {"spec": pod}}}}]
    return {"manager": manager, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}} | template}}


def patched(*patches):
    return trainjob(spec={"runtimePatches": list(patches)})


def shipping(code, launcher="torchrun"):
    """Returns a command of the form that Kubeflow's SDK gives a Python function."""
    return [
        "bash",
        "-c",
        f'read -r -d \'\' SCRIPT << EOM\n{code}\nEOM\nprintf %s "$SCRIPT" > "f.py"\n{launcher} "f.py"',
    ]


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def reading(path):
    return [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": path}}}]


def pod(**fields):
    return {"template": {"spec": fields}}


TRICKY_CODE = "'''A 5\" disk\ntorchrun --nnodes 7 x\ndeepspeed x'''\nprint(f'{RANK}')"
SHARING = step(container={"volumeMounts": [MOUNT]}, pod={"volumes": [CLAIM]})
SCRATCH = {"volumes": [{"name": "data", "emptyDir": {}}]}
CLAIMED = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
CLAIMS = {"volumeClaimPolicies": [{"templates": [{"metadata": {"name": "data"}, "spec": CLAIMED}]}]}
PRINTS_ITS_RANK = ["python3", "-c", "import os; print('node', os.getenv('PET_NODE_RANK'), os.getenv('PET_NNODES'))"]

# The TrainJob, its runtime, a part of the new spec, and words of the warnings, one for each.
CASES = {
    "plain": (trainjob(), runtime(), size(2, 2, 2) | {"procsPerNode": 1} | trainer(image="base", command=TORCHRUN), []),
    "the runtime's size": (
        trainjob(numNodes=None),
        runtime(mlPolicy={"numNodes": 3, "torch": {"numProcPerNode": 2, "elasticPolicy": {"maxNodes": 9}}}),
        size(3, 3, 3) | {"procsPerNode": 2},
        ["elasticPolicy"],
    ),
    "a process for each GPU": (trainjob(resourcesPerNode=GPUS), runtime(), {"procsPerNode": 4}, []),
    "the runtime's GPUs": (trainjob(), runtime(step(container={"resources": GPUS})), {"procsPerNode": 4}, []),
    "a given count": (trainjob(resourcesPerNode=GPUS, numProcPerNode=2), runtime(), {"procsPerNode": 2}, []),
    "a process for each CPU": (
        trainjob(resourcesPerNode={"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}),
        runtime(),
        {"procsPerNode": 3},
        ["limit of 8"],
    ),
    "resources that are merged, but not for the count": (
        trainjob(resourcesPerNode={"limits": {"cpu": 2}}),
        runtime(step(container={"resources": GPUS})),
        {"procsPerNode": 2} | trainer(resources={"limits": {"cpu": 2, "nvidia.com/gpu": 4}}),
        ["keeps the runtime's nvidia.com/gpu"],
    ),
    "the command's own count": (
        trainjob(["torchrun", "--nproc_per_node=3", "t.py"], numProcPerNode=2),
        runtime(),
        {"procsPerNode": None},
        [],
    ),
    "flags out of sight": (
        trainjob(["sh", "-c", "torchrun $FLAGS t.py"], numProcPerNode=2),
        runtime(step(container={"env": env(PET_NPROC_PER_NODE="7")})),
        {"procsPerNode": None} | trainer(env=env(PET_NPROC_PER_NODE="2")),
        ["loses PET_NPROC_PER_NODE"],
    ),
    "accelerate": (trainjob(["accelerate", "launch", "t.py"]), runtime(), {"procsPerNode": None}, ["joins all"]),
    "no command": (trainjob(None), runtime(), {"launcher": "Torchrun"}, ["--entrypoint"]),
    "Kubeflow's variables as flags": (
        trainjob(["torchrun", "--nnodes=$(PET_NNODES)", "--node_rank=$(PET_NODE_RANK)", "t.py"]),
        runtime(),
        trainer(command=TORCHRUN),
        ["--nnodes", "--node_rank"],
    ),
    "settings over the runtime's": (
        trainjob(image="mine", env=env(C="3", A="2")),
        runtime(
            step(container={"command": ["x"], "args": ["--lr=1"], "env": [*reading("spec.nodeName"), *env(B="1")]})
        ),
        trainer(
            image="mine", command=TORCHRUN, args=["--lr=1"], env=[{"value": "2", "valueFrom": None}, *env(B="1", C="3")]
        ),
        [],
    ),
    "a function from the SDK": (
        trainjob(shipping(TRICKY_CODE)),
        runtime(),
        {"procsPerNode": 1} | trainer(command=shipping(TRICKY_CODE)),
        [],
    ),
    "one plain process": (trainjob(["python", "t.py"], numNodes=1), runtime(), {"procsPerNode": 1}, ["no torchrun"]),
    "plain code that reads its rank": (trainjob(PRINTS_ITS_RANK), runtime(), {"procsPerNode": 1}, ["no torchrun"]),
    "the job's name": (
        trainjob(env=reading("metadata.labels['jobset.sigs.k8s.io/jobset-name']")),
        runtime(),
        trainer(env=reading("metadata.labels['elasticjob.dev/job-name']")),
        [],
    ),
    "patches": (
        patched(
            patch({"nodeSelector": {"a": "1"}, "tolerations": [{"key": "new"}], "volumes": [CLAIM]}),
            patch(
                {
                    "nodeSelector": {"a": "2"},
                    "tolerations": [],
                    "containers": [{"name": "node", "volumeMounts": [MOUNT]}],
                }
            ),
            patch({"initContainers": [{"name": "b", "env": env(B="2")}]}),
            patch({"nodeSelector": {"flavor": "spot"}}, manager="kueue.x-k8s.io/manager"),
        ),
        runtime(
            step(
                container={"volumeMounts": [{"name": "old", "mountPath": "/data"}]},
                pod={
                    "nodeSelector": {"b": "1"},
                    "tolerations": [{"key": "old"}],
                    "initContainers": [{"name": name, "image": "i", "env": env(A="1")} for name in "abc"],
                },
            )
        ),
        pod(
            nodeSelector={"a": "2", "b": "1", "flavor": None},
            tolerations=[{"key": "new"}],
            volumes=[CLAIM],
            containers=[{"image": "base", "volumeMounts": [MOUNT]}],
            initContainers=[{"name": "a"}, {"name": "b", "env": env(B="2", A="1")}, {"name": "c"}],
        ),
        ["Kueue wrote it"],
    ),
    "the overrides of 2.0": (
        trainjob(spec={"podSpecOverrides": [{"targetJobs": [{"name": "node"}], "serviceAccountName": "a"}]}),
        runtime(),
        pod(serviceAccountName="a"),
        [],
    ),
    "the overrides of 2.1": (
        trainjob(
            spec={"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "metadata": {"labels": {"env": "a"}}}]}
        ),
        runtime(),
        {"template": {"metadata": {"labels": {"env": "a"}}}},
        [],
    ),
    "initializers": (
        trainjob(
            spec={"initializer": {"model": {"storageUri": "s3://m", "env": env(A="1"), "secretRef": {"name": "s"}}}}
        ),
        runtime(
            initializer(pod={"volumes": [CLAIM], "serviceAccountName": "a", "imagePullSecrets": [{"name": "p"}]}),
            initializer("model", {"env": env(STORAGE_URI="hf://old")}),
            SHARING,
        ),
        pod(
            initContainers=[
                {"name": "dataset-initializer", "volumeMounts": [MOUNT]},
                {"env": env(STORAGE_URI="s3://m", A="1"), "envFrom": [{"secretRef": {"name": "s"}}]},
            ],
            volumes=[CLAIM],
            imagePullSecrets=[{"name": "p"}],
        ),
        ["several pods at once", "serviceAccountName", "several pods at once"],
    ),
    "volumes that only share a name": (
        trainjob(),
        runtime(initializer(pod=SCRATCH), step(container={"volumeMounts": [MOUNT]}, pod=SCRATCH)),
        pod(
            initContainers=[{"volumeMounts": [{"name": "dataset-initializer-data"}]}],
            volumes=[{"name": "data"}, {"name": "dataset-initializer-data"}],
        ),
        ["shares no volume"],
    ),
    "a claim of JobSet's": (
        trainjob(),
        runtime(initializer(pod=None), step(container={"volumeMounts": [MOUNT]}), job_set=CLAIMS),
        pod(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "job-data"}}]),
        ["new claim job-data", "several pods at once"],
    ),
    "policies": (
        trainjob(spec={"suspend": True, "activeDeadlineSeconds": 60, "managedBy": "kueue.x-k8s.io/multikueue"}),
        runtime(
            step(job={"backoffLimit": 1}),
            job_set={"failurePolicy": {"maxRestarts": 3}, "network": {"subdomain": "a"}},
            podGroupPolicy={"coscheduling": {}},
        ),
        {"suspend": True, "activeDeadlineSeconds": 60, "failurePolicy": {"backoffLimit": 3}}
        | {"scheduling": {"podGroup": "SchedulerPlugins", "gangTimeoutSeconds": 60}},
        ["one budget of 3", "network", "managedBy"],
    ),
    "Volcano": (
        patched(patch({}, metadata={"annotations": {"scheduling.volcano.sh/queue-name": "q"}})),
        runtime(podGroupPolicy={"volcano": {"networkTopology": {"mode": "hard"}}}),
        {"scheduling": {"podGroup": "Volcano"}}
        | {"template": {"metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "q"}}}},
        ["networkTopology"],
    ),
    "Kueue": (
        trainjob(spec={"suspend": True}, metadata={"labels": {"kueue.x-k8s.io/queue-name": "q"}}),
        runtime(),
        {"suspend": None},
        ["spec.suspend"],
    ),
    "mpirun": (
        trainjob(
            ["mpirun", "-np", "8", "-x", "A=1", "--mca", "a", "b", "python"], args=["t.py"], resourcesPerNode=GPUS
        ),
        deepspeed(),
        size(2, 2, 2) | {"procsPerNode": 4} | trainer(command=TORCHRUN, args=None, env=env(A="1"), readinessProbe=None),
        ["torchrun in place of mpirun"],
    ),
    "mpirun from the SDK": (
        trainjob(["mpirun", *HOSTFILE, *shipping("import deepspeed", "python")], numNodes=1),
        deepspeed({"nodeSelector": {"a": "b"}}, numProcPerNode=3),
        size(2, 2, 2)
        | {"procsPerNode": 3}
        | trainer(command=["torchrun", "--no-python", *shipping("import deepspeed", "python")]),
        ["nodeSelector", "hostfile had 2 nodes", "in place of mpirun"],
    ),
    "deepspeed": (
        trainjob(["deepspeed", *HOSTFILE, "--num_gpus=2", "t.py", "--deepspeed"], resourcesPerNode=GPUS),
        deepspeed(),
        {"procsPerNode": 2} | trainer(command=[*TORCHRUN, "--local_rank=${local_rank}", "--deepspeed"]),
        ["in place of deepspeed"],
    ),
    "torchrun under MPI": (trainjob(), deepspeed(), trainer(command=TORCHRUN), ["now runs on all 2 nodes"]),
}

# Words of the error, the TrainJob and its runtime.
REFUSED = {
    "must have torch, or mpi": (trainjob(), deepspeed(framework="mlx")),
    "mlPolicy must have torch": (trainjob(), runtime(mlPolicy={"jax": {}})),
    "runtimeRef.name must be the name": (trainjob(spec={"runtimeRef": {"name": "--all"}}), runtime()),
    "trainer.numNode is unknown": (trainjob(numNode=4), runtime()),
    "numNodes must be at least 1": (trainjob(numNodes=0), runtime()),
    "numProcPerNode must be a count": (trainjob(numProcPerNode="gpu"), runtime()),
    "does not tell how many GPUs": (trainjob(resourcesPerNode={"limits": {"a.io/gpu-memory": 9}}), runtime()),
    "image has the unexpanded variable": (trainjob(), runtime(step(container={"image": "$IMAGE"}))),
    "add `trainer: {}`": (trainjob(spec={"trainer": None}), runtime(mlPolicy={"numNodes": 2, "torch": {}})),
    "envInjection": (trainjob(), runtime(mlPolicy={"torch": {"envInjection": {"targets": [{"jobName": "node"}]}}})),
    "has export, which is neither": (trainjob(), runtime(step(), step("export", None))),
    "none that is named node": (trainjob(), runtime(step(container={"name": "other"}))),
    "2 copies that nothing joined": (trainjob(["python", "t.py"]), runtime()),
    "copies that nothing joined": (trainjob(["python", "-c", "import transformers"]), runtime()),
    "one process for 4 GPUs": (trainjob(["python", "t.py"], numNodes=1, resourcesPerNode=GPUS), runtime()),
    "nodes trained apart": (trainjob(["torchrun", "--standalone", "t.py"]), runtime()),
    "--nnodes=1, but the job has 2": (trainjob(["sh", "-c", "torchrun --nnodes 1 t.py"]), runtime()),
    "torchtune": (trainjob(["tune", "run"]), runtime()),
    "read GROUP_RANK": (trainjob(shipping("shard = os.getenv('PET_NODE_RANK', 0)")), runtime()),
    "old job's hosts": (trainjob(env=env(HOST="job-node-0-0.job")), runtime()),
    "job-completion-index": (
        trainjob(env=reading("metadata.labels['batch.kubernetes.io/job-completion-index']")),
        runtime(),
    ),
    "is nod, which is not among": (patched(patch({}, job="nod")), runtime()),
    "image is not a field that a TrainJob can patch": (patched(patch({"containers": [{"image": "i"}]})), runtime()),
    "targetJobs must name": (trainjob(spec={"podSpecOverrides": [{"targetJobs": [{"name": "a"}]}]}), runtime()),
    "has no model-initializer": (trainjob(spec={"initializer": {"model": {"storageUri": "hf://m"}}}), runtime()),
    "data cache": (
        trainjob(spec={"initializer": {"dataset": {"storageUri": "cache://a/b"}}}),
        runtime(initializer(), SHARING),
    ),
    "runs before the trainer": (trainjob(), runtime(SHARING, initializer(dependsOn=[{"name": "node"}]))),
    "runLauncherAsNode must be true": (trainjob(), deepspeed(runLauncherAsNode=False)),
    "launcher's in volumes": (trainjob(), deepspeed({"volumes": [CLAIM]})),
    "must begin with mpirun": (trainjob(["python", "t.py"]), deepspeed()),
    "not as its first word": (trainjob(["sh", "-c", "cd /a && mpirun python t.py"]), deepspeed()),
    "-np 3, but the job has 2 nodes of 1": (trainjob(["mpirun", "-np", "3", "python", "t.py"]), deepspeed()),
    "--wdir, which torchrun lacks": (trainjob(["mpirun", "--wdir", "/a", "python", "t.py"]), deepspeed()),
    "deepspeed without a hostfile": (trainjob(["deepspeed", "t.py"]), deepspeed()),
    "imports mpi4py": (trainjob(["mpirun", *shipping("from mpi4py import MPI", "python")]), deepspeed()),
}
