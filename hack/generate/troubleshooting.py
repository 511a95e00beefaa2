"""The troubleshooting page, written from the advice that `kubectl elasticjob status` gives."""

from textwrap import fill

from elasticjob.cli import advice

_PAGE = """\
# Troubleshooting

Start with `kubectl elasticjob status NAME`, which says what is wrong and what to do about it. Without the plugin,
`kubectl describe ej NAME` shows the conditions and the Events. This page uses the terms of [Concepts](concepts.md).

## What you see

**The job is `Running`, but its step stands still.** Within a minute, the condition `Progressing` says whether it is
evaluating or [hangs](failures.md#hangs), and `status.suspects` names the rank and its line. `kubectl elasticjob stacks
NAME` shows every rank at once.

**The job is slower than it should be.** Look for a suspect that is [slow](failures.md#slow-ranks). If there is none,
`kubectl elasticjob report NAME -o run.html` shows whether the ranks compute, load data or wait.

**Its goodput is low.** The same report gives each fault's cost. Long stalls are the script's own start-up, and repeated
steps call for more frequent checkpoints. A job that [resizes in place](frameworks.md) has neither.

**The script starts from step 0 in each round,** and there is an Event `StartedOver`. It has to resume from a checkpoint
on shared storage, as the [recipes](restarts.md) do.

**There is an Event `GlobalBatchChanged`.** The script's [batch](restarts.md#the-global-batch) depends on its number of
nodes. Divide a fixed global batch by the world size, or set `minNodes` to `maxNodes`.

**The loss is NaN, or there is an Event `StepRepeated`.** The job has undone a step with [bad
gradients](failures.md#gradients-that-are-nan-or-infinite), and is finding out whether a machine or a batch is the
cause. It leaves a faulty machine by itself, and names it in `status.faultyNodes`. For a batch, see `NotFinite` below.

**There is an Event `RanksDrifted`.** One rank's weights had [come to differ](failures.md#ranks-that-drift-apart) from
the others', and it has taken theirs. Have the machine in `status.drifts` checked.

**A new pod is replaced before it has trained,** with the Event `NodeFaulty` or `NodeCheckFailed`. Its machine has
failed [the node check](failures.md#the-node-check), and the Event says how. Have that machine checked.

**Healthy nodes are evicted.** Their agents are starved of processor time, or the network drops out. Suspend the job,
raise `heartbeatTimeoutSeconds`, and resume it.

**`status.observedGeneration` is -1, or stays behind.** The operator has not seen the job.
{no_operator}

**The job is `Pending`, `Recovering` or `Failed`, or has fewer nodes than it wants.** Look its reason up below.

## Reasons

| Reason | What to do |
|---|---|
{reasons}
| Any other | {other} |

## Conditions

`Reconciling` and `Stalled` have the meanings that tools such as Flux expect. The short stall between two rounds does
not make a job `Stalled`.

| Condition | True when |
|---|---|
| `RendezvousReady` | The operator can read the job's etcd |
| `Running` | A round is training |
| `Progressing` | The round steps, or works between two steps. It is False in a hang, and absent before a first step |
| `Degraded` | Fewer nodes train than are wanted. Its message says why |
| `Resizable` | A Trainer or Lightning job gives the same run at any size. It is False while the job is held |
| `Suspended` | `spec.suspend` is set |
| `Succeeded`, `Failed` | The job has ended, for good. They are absent until then |
| `CheckpointsFailing` | The job's checkpoints can't be relied on. This and the next four are absent unless true |
| `SettingsChanged` | The script has [other settings](checkpoints.md) than its checkpoint, so the job waits |
| `StateDiffers` | A part of the library's `State` differs between ranks. A forced change of nodes then fails the job |
| `PodsOutdated` | Some pods have less time to leave than `checkpointGraceSeconds` now gives |
| `AgentOutdated` | The job's agents speak another protocol, so it is not resized. The message says what to do |
| `Reconciling` | It is not training, and may get there by itself |
| `Stalled` | It is not training and needs a person, or it has failed |
"""


def page() -> str:
    rows = (f"| {', '.join(f'`{name}`' for name in reasons)} | {text} |" for reasons, text in advice.ADVICE.items())
    return _PAGE.format(reasons="\n".join(rows), other=advice.ANY_OTHER, no_operator=fill(advice.NO_OPERATOR, 120))
