"""What to do about each reason of a condition. `status` prints it, and the troubleshooting page is made from it."""

NO_OPERATOR = (
    "If this lasts, check that the operator's pods run, that one of them leads, and that the chart's "
    "`watchNamespaces` is empty or has this namespace."
)
ANY_OTHER = "The reason is Kubernetes' own. `kubectl describe pod` on the pod that is named tells more."
_EDIT = "suspend the job, edit it and resume it"

ADVICE = {
    ("Provisioning", "RunsAsRoot", "NodesJoining", "FormingRound", "Restarting"): (
        "Wait. If this lasts, `kubectl describe pod` shows whether an image is still being pulled."
    ),
    ("BelowMinNodes", "Unschedulable"): (
        "The job grows by itself when pods start. If the scheduler has no room, add machines, or lower `minNodes`, "
        "or check the template's requests, selectors and tolerations."
    ),
    ("Queued", "WaitingForQuota"): (
        "It starts or grows by itself when there is quota. `kubectl describe workloads` gives Kueue's reasons. If "
        "Kueue never answers, check that it runs, and that the job's namespace has that LocalQueue."
    ),
    ("QueueUnavailable", "PodGroupUnavailable"): (
        "Install that system, or grant the right or create the class that the message names. The job then goes on by "
        "itself. To do without, remove the queue's label or `scheduling.podGroup` while the job is suspended."
    ),
    ("SchedulingGated",): "A queue such as Kueue has not admitted the pod. Check that queue's quota.",
    ("GangTimeout",): (
        "Another job may hold the rest of the room. This one retries by itself; lower `minNodes` if it recurs."
    ),
    ("BackingOff",): "It retries by itself. `status.lastFailure` or `status.failedStarts` has the cause.",
    ("Suspended",): "Run `kubectl elasticjob resume` on it.",
    ("ImagePullFailed",): f"Push the image, or provide its pull secret. To correct its name, {_EDIT}.",
    ("CreateContainerConfigError", "FailedMount"): (
        f"Create the Secret, ConfigMap or volume that is named. To correct its name, {_EDIT}."
    ),
    ("CreateRefused",): (
        f"A pod was refused, and the operator retries. Raise the quota, or create what is missing; or {_EDIT}."
    ),
    ("Unreachable",): (
        "The operator replaces an etcd that has stopped answering. If it never answered, let the operator reach "
        "port 2379 of the job's pods, as the chart's `networkPolicy.enabled` does."
    ),
    ("StateUnreadable",): (
        "Something in the job wrote garbage to its etcd, or filled it. Nothing was executed, and the operator "
        "replaces that etcd. If it recurs, find what else uses the job's certificates."
    ),
    ("EtcdFailed",): (
        "Check the chart's `etcd.image` and its memory limit. A `Torchrun` job needs etcd 3.5, which "
        "`etcd.torchrunImage` can name."
    ),
    ("NodeSetAside",): (
        "The pod rejoins if its peers reach it again, and is replaced if they don't. If this recurs, check that "
        "machine's load and the network between the pods that are named."
    ),
    ("Hung",): (
        "`kubectl elasticjob stacks` shows where every rank is. Delete the suspect's pod to go on without it, or set "
        "`failurePolicy.progressTimeoutSeconds` to have that done."
    ),
    ("Slow",): (
        "Check that machine, or its storage if the time goes to loading data. `failurePolicy.slowNodes: Replace` moves "
        "a node that stays slow."
    ),
    ("CheckpointFolderUnusable", "StepsNotSaved"): (
        "Make the checkpoints' folder writable, with free space, on a volume that all nodes share. For a bucket, "
        "check its server and the credentials. Until then, a suspension or the loss of every node loses the steps "
        "since the last checkpoint."
    ),
    ("NotUploaded",): (
        "`checkpointUrl` serves Trainer, Lightning and the library, unless `resizePolicy` is `Restart`. Have any other "
        "script save to a volume that all nodes share, or to the bucket by itself."
    ),
    ("SettingsChanged",): (
        "Resuming would ignore the setting that is named, or repeat and skip samples. Take that edit back, and a job "
        "that has trained goes on by itself. To train with the new setting, create a job with another folder."
    ),
    ("PartsDifferByRank",): (
        "Set that part of the `State` to the same value on every rank, or keep it out of the `State`. Until then, the "
        "job can't go on through a change of nodes."
    ),
    ("GracePeriodRaised",): "To give every pod the longer time now, suspend the job and resume it.",
    ("OtherProtocol",): (
        "Suspend the job and resume it, which gives it this operator's agent. If it can't save a checkpoint, let it "
        "train to its end instead."
    ),
    ("BackoffLimitExceeded", "FailurePolicyRule"): (
        "Read `status.lastFailure`, and the log of the pod that it names. Fix the cause, then delete the job and "
        "create it again."
    ),
    ("StateLost",): (
        "No rank held the state, and there was no checkpoint. Give `State` a `checkpoint_dir` that all nodes share."
    ),
    ("StateDiffers",): (
        "A change of nodes would have lost one rank's value of the part that is named. Give that part of the `State` "
        "the same value on every rank, or keep it out of the `State`, and create the job again."
    ),
    ("DidNotResume",): (
        "The script was stopped before it could overwrite its checkpoint. Have it load the newest one at each start, "
        "from storage that all nodes share. If it resumes only with a flag, put that in `resumeArgs`. A new job does "
        "not know that this one has saved, so to go on from that checkpoint, put the flag in its command."
    ),
    ("NoProcessGroup",): (
        "Each node would have trained a model of its own. Call `torch.distributed.init_process_group()` and wrap the "
        "model in `DistributedDataParallel`, or set `maxNodes` to 1, and create the job again."
    ),
    ("NotFinite",): (
        "The gradients or the weights became NaN or infinite, and no such weights were saved. If the message names a "
        "rank, look at its batch in that step, or set `failurePolicy.onNotFinite: SkipStep`. Otherwise look for a "
        "learning rate that is too high or, under float16, for a faulty machine. Then create the job again, and have "
        "it resume from its last whole checkpoint by that path, since a refused one may have left a folder."
    ),
    ("RanksDrifted",): (
        "The ranks' weights came to differ, and those of that step were not saved. If no majority could decide, have "
        "the job's machines checked. If one rank is named, look for code that changes weights on that rank alone. Then "
        "create the job again, and have it resume from its last checkpoint."
    ),
    ("DeadlineExceeded",): "Create the job again, with a longer `activeDeadlineSeconds` or none.",
    ("NeverJoined",): (
        "Make the command run torchrun, as in `torchrun train.py`. If it does, check that its pods can reach the job's "
        "etcd on port 2379, or raise `joinTimeoutSeconds` for a long set-up."
    ),
    ("CommandTooLong",): "Put the script in a file, have the command run that, and create the job again.",
    ("ConflictingFlags", "UnsupportedLauncher"): (
        "The command would train separately in each pod. Change it as the message says, and create the job again."
    ),
    ("UnsupportedScript",): (
        "`resizePolicy: InPlace` fails a script that can't be resized as the same run. Change what the message names, "
        "or leave `resizePolicy` unset, and create the job again."
    ),
    ("Held",): (
        "The job trains correctly, but only when it has all its nodes. To let it be resized, change what the message "
        "names, and create the job again."
    ),
    ("LoadsAtFullSize",): (
        "The job can be resized once it has taken a step on all its nodes. To let it start on fewer, prepare the data "
        "before the job, or within `main_process_first()` or `prepare_data()`, and give all ranks the same seed."
    ),
    ("TorchMissing",): "Create the job again, with an image that has torchrun on its PATH.",
    ("UnsupportedTorch", "UnsupportedPython"): (
        "Create the job again, with an image that has Python 3.10 or later and torch 2.4 or later. An older one may "
        "work with `launcher: Torchrun`, if it has python-etcd."
    ),
}


def for_reason(reason: str) -> str:
    """Returns the advice for a condition with that reason."""
    return next((text for reasons, text in ADVICE.items() if reason in reasons), ANY_OTHER)
