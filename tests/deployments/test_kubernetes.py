"""Prefect's Kubernetes worker, a real API server and the Job controller, on the jobs of `tuneyard deploy`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from prefect.states import Running

from support.kubernetes import cluster_in, container_env, eventually, needs_kubernetes
from tuneyard.cli import main as cli
from tuneyard.launch.allocation import enter_allocation

pytestmark = needs_kubernetes

CLUSTER = ("--type", "kubernetes", "--image", "registry.example/tuneyard:1", "--volume", "training:/mnt/training")
ON_THE_CLAIM = ("output_dir=/mnt/training/runs", "data.train=/mnt/training/tickets.csv")


@pytest.fixture
def cluster(tmp_path_factory):
    pytest.importorskip("prefect_kubernetes")
    with cluster_in(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def start_worker(cluster, name, tmp_path):
    workers = []

    def start():
        # Inside a cluster, the worker would prefer that one to the kubeconfig.
        env = {key: value for key, value in os.environ.items() if not key.startswith("KUBERNETES_")}
        env |= {"KUBECONFIG": str(cluster.kubeconfig), "PREFECT_WORKER_QUERY_SECONDS": "1"}
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", name]
        workers.append(subprocess.Popen(command, env=env, cwd=tmp_path))

    yield start
    for worker in workers:
        worker.kill()
        worker.wait()


def test_a_cluster_accepts_jobs_of_one_and_two_machines_and_ends_their_pods_together(
    cluster, start_worker, tuneyard, client, recipe_file, name, monkeypatch
):
    def submit(recipe_name, runs, *flags):
        words = (*CLUSTER, *ON_THE_CLAIM, f"name={recipe_name}", "--gpus", 8, "--secret", "HF_TOKEN=hub", *flags)
        assert tuneyard("deploy", recipe_file, "--pool", name, *words).code == 0
        deployment = client.read_deployment_by_name(f"tuneyard-sft/{recipe_name}")
        # A pod's host name is made of the run's name, and takes no dot and 63 characters.
        return [client.create_flow_run_from_deployment(deployment.id, name="Qwen3.5 " * 9).id for _ in range(runs)]

    def pods_of(run, count):
        job = eventually(lambda: cluster.job(run))
        eventually(lambda: len(cluster.pods(job)) == count)
        return cluster.pods(job)

    def place_of(pod):
        """What `tuneyard together` makes of the pod's own arguments and variables."""
        program, *words = pod["spec"]["containers"][0]["args"]
        parsed = {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", container_env(pod, "10.1.2.3"))
            patch.setattr(cli, "_execute", lambda command, arguments: parsed.update(vars(arguments), command=command))
            cli.main(words)
            assert (program, parsed["command"], parsed["words"]) == ("tuneyard", "together", usual_command)
            return enter_allocation(Path(parsed["folder"]))

    [alone], [ending, failing] = submit(f"{name}-1", 1), submit(f"{name}-2", 2, "--machines", 2)
    start_worker()

    [pod] = pods_of(alone, 1)
    usual_command = pod["spec"]["containers"][0]["args"]
    assert usual_command == ["prefect", "flow-run", "execute"]

    pods = [*pods_of(ending, 2), *pods_of(failing, 2)]
    places = [place_of(pod) for pod in pods]
    assert [(place.rank, place.machines, place.address) for place in places] == [(n, 2, "10.1.2.3") for n in (0, 1)] * 2
    assert places[0].folder == places[1].folder != places[2].folder == places[3].folder
    assert places[0].folder.is_relative_to("/mnt/training")
    for container in (pod["spec"]["containers"][0] for pod in pods):
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
        assert {"/dev/shm", "/mnt/training"} <= {mount["mountPath"] for mount in container["volumeMounts"]}
        assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "HF_TOKEN"}}} in container[
            "env"
        ]

    def phases(run):
        return [pod["status"]["phase"] for pod in cluster.pods(cluster.job(run))]

    # The flow has ended, and the other pod never found a node.
    cluster.set_phase(pods[0], "Succeeded")
    # The other pod dies during training.
    client.set_flow_run_state(failing, Running(), force=True)
    cluster.set_phase(pods[2], "Running")
    cluster.set_phase(pods[3], "Failed")
    first_attempt = cluster.job(failing)
    eventually(lambda: phases(ending) == ["Succeeded"])
    eventually(lambda: [pod["status"]["phase"] for pod in cluster.pods(first_attempt)] == ["Failed"])
    eventually(lambda: any(state.is_crashed() for state in client.read_flow_run_states(failing)))
