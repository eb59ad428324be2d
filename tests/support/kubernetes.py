"""A real Kubernetes API server and Job controller on loopback. Pods are created, and no node runs them."""

import json
import secrets
import shutil
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from .servers import unused_port

_MISSING = [name for name in ("etcd", "kube-apiserver", "kube-controller-manager") if not shutil.which(name)]

needs_kubernetes = pytest.mark.skipif(bool(_MISSING), reason=f"{', '.join(_MISSING)} not installed")


@dataclass
class Cluster:
    api: httpx.Client
    kubeconfig: Path

    def job(self, flow_run_id):
        """The newest of that run."""
        selector = {"labelSelector": f"prefect.io/flow-run-id={flow_run_id}"}
        jobs = self.api.get("/apis/batch/v1/jobs", params=selector).json()["items"]
        return max(jobs, key=lambda job: job["metadata"]["creationTimestamp"], default=None)

    def pods(self, job):
        selector = {"labelSelector": f"job-name={job['metadata']['name']}"}
        pods = self.api.get("/api/v1/pods", params=selector).json()["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def set_phase(self, pod, phase):
        """As its node would report it."""
        path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}/status"
        headers = {"Content-Type": "application/merge-patch+json"}
        self.api.patch(path, json={"status": {"phase": phase}}, headers=headers).raise_for_status()


def container_env(pod, address="127.0.0.1"):
    """The variables that a node would give the pod's container, but for Secrets."""
    fields = {"status.podIP": address}
    for kind in ("labels", "annotations"):
        fields |= {f"metadata.{kind}['{key}']": value for key, value in pod["metadata"].get(kind, {}).items()}
    env = {}
    for variable in pod["spec"]["containers"][0]["env"]:
        if "valueFrom" not in variable:
            env[variable["name"]] = variable.get("value", "")
        elif field := variable["valueFrom"].get("fieldRef"):
            env[variable["name"]] = fields[field["fieldPath"]]
    return env


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.2)
    return found


@contextmanager
def cluster_in(folder):
    store, peers, port = f"http://127.0.0.1:{unused_port()}", f"http://127.0.0.1:{unused_port()}", unused_port()
    url, token, certificate = f"https://127.0.0.1:{port}", secrets.token_hex(), folder / "apiserver.crt"
    (folder / "tokens.csv").write_text(f"{token},tester,tester,system:masters\n")
    key, pem = folder / "accounts.key", (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
    key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*pem, serialization.NoEncryption()))
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    with ExitStack() as running:

        def start(program, *flags):
            log = running.enter_context((folder / f"{program}.log").open("w"))
            process = running.enter_context(subprocess.Popen([program, *flags], stdout=log, stderr=log))
            running.callback(process.kill)
            return process

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
            with suppress(OSError, httpx.TransportError), client() as api:
                return api.get("/readyz").is_success and api.get("/api/v1/namespaces/default").is_success
            return False

        def client():
            trust, headers = ssl.create_default_context(cafile=certificate), {"Authorization": f"Bearer {token}"}
            return httpx.Client(base_url=url, verify=trust, headers=headers, trust_env=False, timeout=60)

        start(
            *("etcd", f"--data-dir={folder / 'etcd'}", f"--listen-client-urls={store}"),
            *(f"--advertise-client-urls={store}", f"--listen-peer-urls={peers}"),
            *(f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}"),
        )
        server = start(
            *("kube-apiserver", f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", f"--cert-dir={folder}"),
            *(f"--token-auth-file={folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={url}", "--service-cluster-ip-range=10.0.0.0/24"),
        )
        eventually(is_ready)
        start(
            *("kube-controller-manager", f"--kubeconfig={folder / 'kubeconfig'}", "--controllers=job,serviceaccount"),
            *("--leader-elect=false", "--secure-port=0"),
        )
        yield Cluster(running.enter_context(client()), folder / "kubeconfig")
