"""The fixed words of a job's status and Events. Scripts and alerts match on them, so none is ever renamed.

The status's fields stay plain strings, so that an older plugin can read a word that was added later.
"""

from enum import StrEnum


class ConditionType(StrEnum):
    """The conditions that a job can have."""

    ADMITTED = "Admitted"
    RENDEZVOUS_READY = "RendezvousReady"
    RUNNING = "Running"
    PROGRESSING = "Progressing"
    DEGRADED = "Degraded"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    RECONCILING = "Reconciling"
    STALLED = "Stalled"
    CHECKPOINTS_FAILING = "CheckpointsFailing"
    STATE_DIFFERS = "StateDiffers"
    PODS_OUTDATED = "PodsOutdated"


class Verdict(StrEnum):
    """Why a round ended."""

    NODE_JOINED = "NodeJoined"
    SCALED_DOWN = "ScaledDown"
    RESIZED = "Resized"
    QUOTA_RECLAIMED = "QuotaReclaimed"
    POD_LOST = "PodLost"
    NODE_EVICTED = "NodeEvicted"
    NODE_SET_ASIDE = "NodeSetAside"
    LINK_BROKEN = "LinkBroken"
    NODE_SLOW = "NodeSlow"
    WORKER_FAILED = "WorkerFailed"
    FAILURE_IGNORED = "FailureIgnored"
    RENDEZVOUS_LOST = "RendezvousLost"
    SPEC_CHANGED = "SpecChanged"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Reason(StrEnum):
    """The operator's own reasons for a condition or an Event. A pod's problem may have one of Kubernetes' instead."""

    # All is well, or the job is over.
    ACTIVE = "Active"
    ADMITTED = "Admitted"
    READY = "Ready"
    TRAINING = "Training"
    STEPPING = "Stepping"
    BETWEEN_STEPS = "BetweenSteps"
    AT_WANTED_SIZE = "AtWantedSize"
    COMPLETED = "Completed"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    # The job does not train as it should.
    PROVISIONING = "Provisioning"
    NODES_JOINING = "NodesJoining"
    FORMING_ROUND = "FormingRound"
    RESTARTING = "Restarting"
    BELOW_MIN_NODES = "BelowMinNodes"
    UNSCHEDULABLE = "Unschedulable"
    GANG_TIMEOUT = "GangTimeout"
    BACKING_OFF = "BackingOff"
    SUSPENDED = "Suspended"
    QUEUED = "Queued"
    WAITING_FOR_QUOTA = "WaitingForQuota"
    QUEUE_UNAVAILABLE = "QueueUnavailable"
    POD_GROUP_UNAVAILABLE = "PodGroupUnavailable"
    RUNS_AS_ROOT = "RunsAsRoot"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    CREATE_REFUSED = "CreateRefused"
    UNREACHABLE = "Unreachable"
    STATE_UNREADABLE = "StateUnreadable"
    ETCD_FAILED = "EtcdFailed"
    NODE_SET_ASIDE = "NodeSetAside"

    # It trains, but something needs attention.
    HUNG = "Hung"
    SLOW = "Slow"
    FOLDER_UNUSABLE = "CheckpointFolderUnusable"
    STEPS_NOT_SAVED = "StepsNotSaved"
    PARTS_DIFFER = "PartsDifferByRank"
    GRACE_PERIOD_RAISED = "GracePeriodRaised"

    # Why it failed.
    BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
    FAILURE_POLICY_RULE = "FailurePolicyRule"
    STATE_LOST = "StateLost"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    NEVER_JOINED = "NeverJoined"
    CONFLICTING_FLAGS = "ConflictingFlags"
    UNSUPPORTED_LAUNCHER = "UnsupportedLauncher"
    UNSUPPORTED_SCRIPT = "UnsupportedScript"
    TORCH_MISSING = "TorchMissing"
    UNSUPPORTED_TORCH = "UnsupportedTorch"
    UNSUPPORTED_PYTHON = "UnsupportedPython"

    # Only for Events.
    ROUND_STARTED = "RoundStarted"
    QUOTA_RECLAIMED = "QuotaReclaimed"
    ENTRY_POINT_SKIPPED = "EntryPointSkipped"
    SCALED_DOWN = "ScaledDown"
    POD_LOST = "PodLost"
    NODE_EVICTED = "NodeEvicted"
    WORKER_FAILED = "WorkerFailed"
    FAILURE_IGNORED = "FailureIgnored"
    FAILURES_RESET = "FailuresReset"
    NODE_AVOIDED = "NodeAvoided"
    NODES_FORGIVEN = "NodesForgiven"
    SURPLUS_REPLACED = "SurplusReplaced"
    RENDEZVOUS_READY = "RendezvousReady"
    RENDEZVOUS_REPLACED = "RendezvousReplaced"
    RESUMED = "Resumed"
    RESIZED_BY_RESTART = "ResizedByRestart"
    STARTED_OVER = "StartedOver"
    SLOW_NODE_REPLACED = "SlowNodeReplaced"
    NODE_ANSWERS = "NodeAnswers"
    LINK_BROKEN = "LinkBroken"
