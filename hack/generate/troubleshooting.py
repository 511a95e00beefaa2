"""The troubleshooting page, written from the advice that `kubectl elasticjob status` gives."""

from elasticjob.cli import advice

_PAGE = """\
# Troubleshooting

Start with `kubectl elasticjob status NAME`, which gives the reason and what to do. Without the plugin,
`kubectl describe ej NAME` shows the conditions and the Events.

## By reason

| Reason | What to do |
|---|---|
{reasons}
| Any other | {other} |

## Without a reason

| Sign | What to do |
|---|---|
| There is no status, or `observedGeneration` stays behind | {no_operator} |
| It is `Running`, and the step stands still | Under `Managed`, set `failurePolicy.progressTimeoutSeconds`. Each \
worker's stack is then logged, and the round restarts |
| Healthy nodes are evicted | Their agents are starved of processor time, or the network drops out. Suspend \
the job, raise `heartbeatTimeoutSeconds`, and resume it |
| It starts from step 0 in each round | The script must resume from a checkpoint on shared storage, as the \
[recipes](recipes.md) do |

## Conditions

| Condition | True when |
|---|---|
| `RendezvousReady` | The operator can read the job's etcd |
| `Running` | A round is training |
| `Degraded` | Fewer nodes train than are wanted. Its message says why |
| `Suspended` | `spec.suspend` is set |
| `Succeeded`, `Failed` | The job has ended, for good. They are absent until then |
| `Reconciling` | It is not training, and may get there by itself |
| `Stalled` | It is not training and needs a person, or it has failed |
"""


def page() -> str:
    rows = (f"| {', '.join(f'`{name}`' for name in reasons)} | {text} |" for reasons, text in advice.ADVICE.items())
    return _PAGE.format(reasons="\n".join(rows), other=advice.ANY_OTHER, no_operator=advice.NO_OPERATOR)
