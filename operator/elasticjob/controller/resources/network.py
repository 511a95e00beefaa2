"""A job's NetworkPolicy. It lasts as long as the job, because pods that are on their way out still checkpoint."""

from elasticjob.api.job import JOB_NAME_LABEL, RENDEZVOUS, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.resources import common, etcd


def policy(job: ElasticJob, operator_peer: Json) -> Json:
    """Admits only the job's pods, and the operator to etcd. What goes out is free: its data may be anywhere."""
    own_pods = {"podSelector": {"matchLabels": {JOB_NAME_LABEL: job.metadata.name}}}
    # On the host's network, workers have their machines' addresses, which no selector matches. etcd still has its TLS.
    callers = {} if job.spec.on_host_network else {"from": [operator_peer]}
    ingress = [{"from": [own_pods]}, callers | {"ports": [{"port": etcd.PORT, "protocol": "TCP"}]}]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": common.metadata(job, job.child_name("pods"), RENDEZVOUS),
        "spec": own_pods | {"policyTypes": ["Ingress"], "ingress": ingress},
    }
