"""The troubleshooting page, written from the advice that `kubectl elasticjob status` gives."""

from elasticjob.cli import advice

_PAGE = """\
# Troubleshooting

Start with `kubectl elasticjob status NAME`, which gives the reason why a job is not training, and what to do about it.
Without the plugin, `kubectl describe ej NAME` shows the conditions and the Events. This page uses the terms of
[Concepts](concepts.md).

## The status gives a reason

| Reason | What to do |
|---|---|
{reasons}
| Any other | {other} |

## The status gives no reason

**There is no status, or `observedGeneration` stays behind.** The operator has not seen the job.
{no_operator}

**The job is `Running`, but its step stands still.** Under `Managed`, set `failurePolicy.progressTimeoutSeconds`. Every
process then logs its stack when that time has passed, and the round is restarted.

**Healthy nodes are evicted.** Their agents are starved of processor time, or the network drops out. Suspend the job,
raise `heartbeatTimeoutSeconds`, and resume it.

**The script starts from step 0 in each round.** It has to resume from a checkpoint on shared storage, as the
[recipes](recipes.md) do.

## Conditions

`Reconciling` and `Stalled` have the meanings that tools such as Flux expect. The short stall between two rounds does
not make a job `Stalled`.

| Condition | True when |
|---|---|
| `RendezvousReady` | The operator can read the job's etcd |
| `Running` | A round is training |
| `Degraded` | Fewer nodes train than are wanted. Its message says why |
| `Suspended` | `spec.suspend` is set |
| `Succeeded`, `Failed` | The job has ended, for good. They are absent until then |
| `CheckpointsFailing` | The library's checkpoints can't be relied on. This and the next two are absent unless true |
| `StateDiffers` | A part of the library's `State` has differed between ranks |
| `PodsOutdated` | Some pods have less time to leave than `checkpointGraceSeconds` now gives |
| `Reconciling` | It is not training, and may get there by itself |
| `Stalled` | It is not training and needs a person, or it has failed |
"""


def page() -> str:
    rows = (f"| {', '.join(f'`{name}`' for name in reasons)} | {text} |" for reasons, text in advice.ADVICE.items())
    return _PAGE.format(reasons="\n".join(rows), other=advice.ANY_OTHER, no_operator=advice.NO_OPERATOR)
