"""Defines the operator's settings, which come from the Helm chart's values."""

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from elasticjob.api.model import Json, Model


class Etcd(Model):
    """How each job's etcd pod is made."""

    model_config = ConfigDict(extra="forbid")

    image: str = "registry.k8s.io/etcd:3.5.24-0"
    torchrun_image: str | None = None  # if `image` is 3.6 or later, which has no v2 API
    image_pull_policy: str = "IfNotPresent"
    resources: Json = Field(
        default={"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
    )
    pod_spec: Json = Field(default_factory=dict)  # placement and pull secrets


class AgentSettings(Model):
    """The init container that copies the agent from the operator's image into a worker pod."""

    model_config = ConfigDict(extra="forbid")

    image: str = "localhost/elasticjob:0.2.0"
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[Json] = Field(default_factory=list)


class ApiLimit(Model):
    """The operator's own limit on its writes, so that hundreds of starting jobs don't flood the API server."""

    model_config = ConfigDict(extra="forbid")

    writes_per_second: float = Field(50, gt=0)
    burst: int = Field(100, ge=1)


class Timeouts(Model):
    """The operator's own time limits, in seconds. The chart leaves them as they are, and tests may shorten them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    lease: PositiveInt = 10  # of the leader
    missing_kind: PositiveFloat = 5  # until it looks again for Workloads or PodGroups that it could not list
    # Kubernetes goes on binding pods to a dead node for nearly a minute, and leaves them there for five.
    kubelet: PositiveFloat = 30  # for a bound pod to be started
    etcd_restart: PositiveFloat = 30  # avoids a hot loop if etcd can't start, and leaves time to read its log
    first_pod_retry: PositiveFloat = 10  # after a pod has failed to start. It doubles with each failure
    newcomers: PositiveFloat = 10  # the longest that a ready node waits for others that are still starting
    slow_node: PositiveFloat = 60  # until a node that stays slow is replaced


class Settings(Model):
    """All of the settings, as `--settings` takes them in JSON."""

    model_config = ConfigDict(extra="forbid")

    agent: AgentSettings = Field(default_factory=AgentSettings)
    etcd: Etcd = Field(default_factory=Etcd)
    api_limit: ApiLimit = Field(default_factory=ApiLimit)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    removal_taints: tuple[str, ...] = (
        "ToBeDeletedByClusterAutoscaler",
        "karpenter.sh/disrupted",
        "cloud.google.com/impending-node-termination",
        "aws-node-termination-handler/spot-itn",
        "aws-node-termination-handler/asg-lifecycle-termination",
        "aws-node-termination-handler/scheduled-maintenance",
    )
    fault_conditions: tuple[str, ...] = ()  # of a Node. The chart has the defaults
    topology_labels: tuple[str, ...] = ()  # likewise
    machine_start_seconds: int = Field(0, ge=0)
    operator_peer: Json | None = None  # a NetworkPolicy peer for the operator's pods; if set, each job gets a policy
