"""Builds the manifests of a job's etcd: one small pod with no persistent data, its Service and its Secret."""

import copy
from collections.abc import Mapping, Sequence

from elasticjob.api.job import GROUP, RENDEZVOUS, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.etcd import certificates
from elasticjob.controller.objects import common
from elasticjob.controller.settings import Etcd

CONTAINER = "etcd"
PORT = 2379
_USER = 65532
_SERVICE_PORT = {"name": "tls-etcd", "port": PORT}


def name(job: ElasticJob) -> str:
    """Returns the name that the Service, its EndpointSlice and the Secret share."""
    return job.child_name("etcd")


def host(job: ElasticJob) -> str:
    """Returns the Service's DNS name, which etcd's certificate is issued for."""
    return f"{name(job)}.{job.metadata.namespace}.svc"


def secret(job: ElasticJob, files: Mapping[str, str]) -> Json:
    """Builds the Secret with the certificates.

    It is not immutable, or kubelets would stop watching it and go on mounting one that was replaced.
    """
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": common.metadata(job, name(job), RENDEZVOUS),
        "stringData": dict(files),
    }


def certificate_volume(job: ElasticJob, volume: str, files: Sequence[str]) -> Json:
    return {
        "name": volume,
        "secret": {"secretName": name(job), "items": [{"key": f, "path": f} for f in files]},
    }


def service(job: ElasticJob) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": common.metadata(job, name(job), RENDEZVOUS),
        "spec": {"ports": [_SERVICE_PORT]},
    }


def endpoint_slice(job: ElasticJob, address: str) -> Json:
    """Builds the EndpointSlice that points the Service at etcd.

    The Service has no selector, because Kubernetes' own controller can get stuck after an API server restart.
    """
    metadata = common.metadata(job, name(job), RENDEZVOUS)
    metadata["labels"] |= {"kubernetes.io/service-name": name(job), "endpointslice.kubernetes.io/managed-by": GROUP}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": "IPv6" if ":" in address else "IPv4",
        "endpoints": [{"addresses": [address], "conditions": {"ready": True}}],
        "ports": [_SERVICE_PORT],
    }


def command(url: str, listen: str, tls: str, data: str, with_v2: bool) -> list[str]:
    """Returns etcd's command line. The tests start etcd with it too."""
    return [
        "etcd",
        *["--enable-v2"] * with_v2,  # for stock torchrun; etcd 3.6 refuses the flag
        f"--data-dir={data}",
        f"--listen-client-urls={listen}",
        f"--advertise-client-urls={url}",
        "--client-cert-auth",
        f"--trusted-ca-file={tls}/ca.crt",
        f"--cert-file={tls}/server.crt",
        f"--key-file={tls}/server.key",
        "--unsafe-no-fsync",  # the data dies with the pod anyway, and a busy disk must not delay heartbeats
        "--snapshot-count=1000",  # the default keeps 100,000 old states in memory
        "--auto-compaction-mode=periodic",
        "--auto-compaction-retention=1m",
        f"--quota-backend-bytes={128 * 2**20}",  # only a job that abuses its etcd gets there, and it gets a new one
        "--max-wals=2",
        "--max-snapshots=2",
        "--log-level=warn",
    ]


def pod(job: ElasticJob, pod_name: str, settings: Etcd, names_a_user: bool = False) -> Json:
    """Builds the etcd pod.

    `names_a_user` sets runAsUser, for a cluster whose kubelet found that it would run as root.
    """
    is_managed, metadata = job.spec.managed, common.metadata(job, pod_name, RENDEZVOUS)
    metadata["annotations"] = dict(common.SAFE_TO_EVICT) if is_managed else {}  # Torchrun's workers would restart
    common.keep_out_of_meshes(metadata)
    urls = f"https://{host(job)}:{PORT}", f"https://0.0.0.0:{PORT}"
    spec = copy.deepcopy(settings.pod_spec) | {
        "restartPolicy": "Never",  # an etcd that restarted empty must be noticed as a new one
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named etcd would set ETCD_* variables
        "terminationGracePeriodSeconds": 1,
        "containers": [
            {
                "name": CONTAINER,
                "image": settings.image if is_managed else settings.torchrun_image or settings.image,
                "imagePullPolicy": settings.image_pull_policy,
                "command": command(*urls, "/tls", "/data/etcd", with_v2=not is_managed),
                "ports": [{"containerPort": PORT}],
                "resources": settings.resources,
                "securityContext": common.RESTRICTED_CONTAINER | ({"runAsUser": _USER} if names_a_user else {}),
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [
                    {"name": "data", "mountPath": "/data"},
                    {"name": "tls", "mountPath": "/tls", "readOnly": True},
                ],
            }
        ],
        "volumes": [
            {"name": "data", "emptyDir": {}},
            certificate_volume(job, "tls", certificates.SERVER_FILES),
        ],
    }
    common.steer_away_from(job.status.avoided_nodes, spec)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
