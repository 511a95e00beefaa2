"""Builds a job's NetworkPolicy. It lasts as long as the job, because terminating pods still write checkpoints."""

import hashlib
import json

from elasticjob.api.job import GROUP, JOB_NAME_LABEL, RENDEZVOUS, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.objects import common

_DIGEST = f"{GROUP}/spec-digest"


def policy(job: ElasticJob, operator_peer: Json) -> Json:
    """Builds the policy, which admits only the job's own pods, and the operator to etcd.

    Egress is not restricted, because the job's data may be anywhere.
    """
    own_pods = {"podSelector": {"matchLabels": {JOB_NAME_LABEL: job.metadata.name}}}
    # On the host's network, workers have their machines' addresses, which no selector matches. etcd still has its TLS.
    callers = {} if job.spec.on_host_network else {"from": [operator_peer]}
    ingress = [{"from": [own_pods]}, callers | {"ports": [{"port": etcd.PORT, "protocol": "TCP"}]}]
    spec = own_pods | {"policyTypes": ["Ingress"], "ingress": ingress}
    annotations = {_DIGEST: hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:16]}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": common.metadata(job, job.child_name("pods"), RENDEZVOUS) | {"annotations": annotations},
        "spec": spec,
    }


def is_current(job: ElasticJob, operator_peer: Json, found: Json) -> bool:
    """Whether that is the policy which the job needs. An older one would shut out an operator that has moved.

    It compares digests, so that the operator does not fight a webhook or an administrator who edits the policy.
    """
    wanted = policy(job, operator_peer)["metadata"]["annotations"][_DIGEST]
    return bool(found["metadata"].get("annotations", {}).get(_DIGEST) == wanted)
