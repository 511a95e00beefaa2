"""Real servers on loopback ports, for the tests that need no nodes."""

import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import pytest
import urllib3
import yaml

from elasticjob.api.job import API_VERSION
from elasticjob.controller.etcd import certificates
from elasticjob.controller.etcd import manifests as etcd
from tests.support.api import ROOT, Api
from tests.support.waiting import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, log, **options):
    if not shutil.which(command[0]):
        pytest.fail(f"{command[0]} is not on the PATH; `make integration` fetches it", pytrace=False)
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def write_certificates(folder):
    files = certificates.issue("localhost", datetime.now(UTC))
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return files


def _peer_flags():
    peer = f"http://127.0.0.1:{free_port()}"
    return [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]


@contextmanager
def job_etcd(folder, port, with_v2=False):
    """As a job's pod runs it, with the certificates in that folder. It always starts empty."""
    shutil.rmtree(folder / "data", ignore_errors=True)
    command = etcd.command(f"https://localhost:{port}", f"https://127.0.0.1:{port}", folder, folder / "data", with_v2)
    with running([*command, *_peer_flags()], folder / "etcd.log") as process:
        until(lambda: is_listening(port), "etcd to listen", explain=(folder / "etcd.log").read_text)
        yield process


@contextmanager
def control_plane(folder):
    """An API server with the CRD, but no nodes and no controllers: pods can be created, and stay Pending."""
    store, port = f"http://127.0.0.1:{free_port()}", free_port()
    write_certificates(folder)
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://localhost:{port}", "certificate-authority": str(folder / "ca.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    storage = [f"--data-dir={folder}/data", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server = [
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=192.0.2.1",  # reserved for documentation, and never dialled
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/16",
        f"--tls-cert-file={folder}/server.crt",
        f"--tls-private-key-file={folder}/server.key",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={folder}/client.crt",
        f"--service-account-signing-key-file={folder}/client.key",
        "--service-account-issuer=https://kubernetes.default.svc",
    ]
    api = Api(folder / "kubeconfig")

    def ready():
        with suppress(urllib3.exceptions.HTTPError, AssertionError):
            return api.get("/api/v1/namespaces/default")

    with (
        running(["etcd", "--unsafe-no-fsync", *storage, *_peer_flags()], folder / "etcd.log"),
        running(["kube-apiserver", *server], folder / "apiserver.log"),
    ):
        until(ready, "the API server", explain=(folder / "apiserver.log").read_text)
        api.kubectl("apply", "-f", ROOT / "crds")
        until(lambda: api.get(f"/apis/{API_VERSION}/elasticjobs") and api.get(f"/apis/{API_VERSION}"), "the CRD")
        yield api
