"""`tuneyard deploy` on a real server, and the jobs that Prefect's own workers make of it. No job is started."""

import asyncio
import json
import re
from types import SimpleNamespace

import pytest
from prefect import get_client
from prefect.blocks.system import Secret
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker

from tuneyard.deployments.form import form_defaults
from tuneyard.deployments.secrets import secrets_of_deployed_run
from tuneyard.recipes import SFTRecipe
from tuneyard.recipes.secrets import step_env

CLUSTER = ("--type", "kubernetes", "--image", "registry.example/tuneyard:1", "--volume", "training:/mnt/training")
ON_THE_CLAIM = ("output_dir=/mnt/training/runs", "data.train=/mnt/training/tickets.csv")
IN_STORAGE = ("output_dir=s3://team/runs", "data.train=s3://team/rows")
DOCKER = ("--type", "docker", "--image", "tuneyard:1")
TOKEN = "hf_" + "a1B2" * 9


@pytest.fixture
def deploy(tuneyard, client, recipe_file, name):
    def run(*arguments):
        return tuneyard("deploy", recipe_file, "--pool", name, *arguments)

    return run


@pytest.fixture
def job(deploy, client, name):
    """job(worker, *arguments) deploys, and returns the job that this class of worker would start for a run."""

    async def resolve(worker, run):
        async with get_client() as api:
            pool = await api.read_work_pool(name)
            return await worker.job_configuration.resolve_for_flow_run(run, client=api, work_pool=pool, worker_name="w")

    def make(worker, *arguments):
        outcome = deploy(*arguments)
        assert outcome.code == 0, outcome.err
        return asyncio.run(resolve(worker, client.create_flow_run_from_deployment(deployment(client, name).id)))

    return make


@pytest.fixture
def pod(job):
    worker = pytest.importorskip("prefect_kubernetes.worker").KubernetesWorker

    def make(*arguments):
        manifest = job(worker, *CLUSTER, *ON_THE_CLAIM, *arguments).job_manifest
        assert "{{" not in json.dumps(manifest)
        spec = manifest["spec"]["template"]["spec"]
        return manifest, spec, spec["containers"][0]

    return make


@pytest.fixture
def container(job):
    """What docker-py would send to the engine."""
    worker = pytest.importorskip("prefect_docker.worker").DockerWorker
    from docker.models.containers import _create_container_args

    def make(*arguments):
        engine = SimpleNamespace(version=lambda: {"Version": "27.0.0"})
        settings = worker._build_container_settings(None, engine, job(worker, *DOCKER, *arguments))
        return _create_container_args({**settings, "version": "1.45"})

    return make


def deployment(client, name, flow="sft"):
    return client.read_deployment_by_name(f"tuneyard-{flow}/{name}")


def test_a_kubernetes_job_asks_for_gpus_memory_a_volume_secrets_and_time_to_save(pod):
    manifest, spec, container = pod(
        *("--gpus", 4, "--cpu", 7.5, "--memory", "64Gi", "--namespace", "ml", "--service-account", "trainer"),
        *("--node-selector", "gpu=h100", "--env", "NCCL_DEBUG=INFO", "--volume", "corpus:/mnt/corpus"),
        *("--secret", "HF_TOKEN=hub", "--secret", "WANDB_API_KEY=tracking/key"),
    )
    assert container["image"] == "registry.example/tuneyard:1"
    assert container["resources"] == {
        "limits": {"nvidia.com/gpu": 4, "memory": "68719476736"},
        "requests": {"cpu": "7.5", "memory": "68719476736"},
    }
    assert spec["nodeSelector"] == {"gpu": "h100"}
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert (manifest["metadata"]["namespace"], spec["serviceAccountName"]) == ("ml", "trainer")

    volumes = {volume.pop("name"): volume for volume in spec["volumes"]}
    assert {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]} == {
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        "/mnt/training": {"persistentVolumeClaim": {"claimName": "training"}},
        "/mnt/corpus": {"persistentVolumeClaim": {"claimName": "corpus"}},
    }
    env = {variable["name"]: variable.get("value") or variable.get("valueFrom") for variable in container["env"]}
    assert env["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "HF_TOKEN"}}
    assert env["WANDB_API_KEY"] == {"secretKeyRef": {"name": "tracking", "key": "key"}}
    assert env["NCCL_DEBUG"] == "INFO"
    assert env["HF_HOME"].startswith("/mnt/training/")

    assert (manifest["spec"]["backoffLimit"], env["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"]) == (0, "reschedule")
    assert spec["terminationGracePeriodSeconds"] > 30


@pytest.mark.parametrize(
    ("arguments", "pods", "gpus"),
    [
        (("--machines", 3), 3, 1),
        (("compute.machines=3", "compute.processes=2"), 3, 2),
        (("--machines", 1, "--gpus", 0), None, 0),
        (("compute.machines=3", "compute.main_address=first.example"), None, 1),
    ],
)
def test_training_and_retraining_get_a_pod_for_each_machine_with_its_gpus_and_releasing_gets_one(
    pod, client, name, arguments, pods, gpus
):
    manifest, spec, container = pod(*arguments, "--cron", "0 2 * * *")
    assert (container["resources"]["limits"], bool(spec["tolerations"])) == ({"nvidia.com/gpu": gpus}, bool(gpus))
    assert (manifest["spec"].get("completions"), manifest["spec"].get("parallelism")) == (pods, pods)
    training, retraining = deployment(client, name), deployment(client, name, "retrain")
    assert retraining.job_variables == training.job_variables
    assert not pods or retraining.parameters["recipe"]["compute"]["machines"] == pods
    for flow in ("promote", "rollback"):
        assert not {"pods", "command"} & deployment(client, name, flow).job_variables.keys()


def test_a_pool_from_before_several_machines_takes_them_and_keeps_its_own_secrets(pod, client, name):
    pod()
    template = client.read_work_pool(name).base_job_template
    for variable in ("pods", "completion_mode", "success_policy"):
        del template["variables"]["properties"][variable]
    for key in ("completions", "parallelism", "completionMode", "successPolicy"):
        del template["job_configuration"]["job_manifest"]["spec"][key]
    secret = {"name": "AWS_SECRET_ACCESS_KEY", "valueFrom": {"secretKeyRef": {"name": "aws", "key": "key"}}}
    template["variables"]["properties"]["secret_env"]["default"] = [secret]
    client.update_work_pool(name, WorkPoolUpdate(base_job_template=template))

    manifest, _, container = pod("--machines", 2, "output_dir=s3://team/runs")
    assert (manifest["spec"]["completionMode"], manifest["spec"]["completions"]) == ("Indexed", 2)
    assert secret in container["env"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert env["TUNEYARD_WORK_DIR"].startswith("/mnt/training/")
    assert env["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"] == "relinquish"


def test_a_joining_pod_reads_the_secrets_of_its_run_from_their_blocks(deploy, client, name):
    Secret(value=TOKEN).save(name)
    settings = ("compute.env.DB_PASS=hunter", f"hub.token_block={name}")
    assert deploy(*CLUSTER, *ON_THE_CLAIM, "--machines", 2, *settings).code == 0
    stored = deployment(client, name)
    assert not re.search(f"hunter|{TOKEN}", stored.model_dump_json())
    run = client.create_flow_run_from_deployment(stored.id)
    renamed = SFTRecipe.model_validate(stored.parameters["recipe"] | {"name": "changed-in-the-form"})
    recipe, secrets = secrets_of_deployed_run(renamed, str(run.id))
    assert (step_env(recipe), secrets) == ({"DB_PASS": "hunter"}, {"HF_TOKEN": TOKEN})


def test_a_docker_job_sees_the_gpus_and_the_recipes_folder(container, client, name, tmp_path):
    created = container("--gpus", 2, "--cpu", 4, "--memory", "32g", "--volume", f"{tmp_path}:/training")
    host = created["host_config"]
    [request] = host["DeviceRequests"]
    assert (request["Driver"], request["Count"], request["Capabilities"]) == ("nvidia", -1, [["gpu"]])
    assert (host["ShmSize"], host["Memory"], host["NanoCpus"]) == (16 * 2**30, 32 * 10**9, 4 * 10**9)
    assert host["Binds"] == [f"{tmp_path}:/training"]
    for variable in ("HF_HOME", "TUNEYARD_LOCK_DIR", "TUNEYARD_RECIPE_DIR"):
        assert created["environment"][variable].startswith("/training")
    recipe = deployment(client, name).parameters["recipe"]
    assert (recipe["data"]["train"], recipe["output_dir"]) == (["/training/tickets.csv"], "/training/runs")
    assert (recipe["model"]["name"], recipe["compute"]["processes"]) == ("owner/model", 2)


def test_with_runs_in_object_storage_no_job_needs_a_volume(job, client, name):
    worker = pytest.importorskip("prefect_kubernetes.worker").KubernetesWorker
    manifest = job(worker, *CLUSTER[:-2], *IN_STORAGE).job_manifest
    assert [mount["mountPath"] for mount in manifest["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]] == [
        "/dev/shm"
    ]
    assert deployment(client, name).parameters["recipe"]["output_dir"] == "s3://team/runs"
    for flow in ("promote", "rollback"):
        assert deployment(client, name, flow).parameters["folder"] == f"s3://team/runs/{name}"


def test_a_docker_job_without_gpus_asks_for_none(container, tmp_path):
    host = container("--gpus", 0, "--volume", ".")["host_config"]
    assert "DeviceRequests" not in host
    assert host["Binds"] == [f"{tmp_path}:{tmp_path}"]


def test_a_secret_block_reaches_the_job_and_is_stored_in_no_deployment(job, client, name):
    Secret(value=TOKEN).save(name)
    assert job(ProcessWorker, "--secret", f"HF_TOKEN={name}").env["HF_TOKEN"] == TOKEN
    assert TOKEN not in deployment(client, name).model_dump_json() + client.read_work_pool(name).model_dump_json()


def test_deploying_again_updates_in_place_and_keeps_what_was_set_in_the_ui(deploy, pod, client, name):
    nightly = ("--cron", "0 2 * * *", "--timezone", "Europe/Oslo", "--start-from", "release")
    pod(*nightly)
    first = deployment(client, name, "retrain")
    client.update_deployment_schedule(first.id, first.schedules[0].id, active=False)
    template = client.read_work_pool(name).base_job_template
    template["variables"]["properties"]["node_selector"]["default"] = {"gpu": "a100"}
    del template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    client.update_work_pool(name, WorkPoolUpdate(base_job_template=template))

    _, spec, _ = pod(*nightly, "train.batch_size=32")
    assert (spec["nodeSelector"], spec["terminationGracePeriodSeconds"]) == ({"gpu": "a100"}, 60)
    second = deployment(client, name, "retrain")
    assert (second.id, second.parameters["start_from"]) == (first.id, "release")
    assert second.parameters["recipe"]["train"]["batch_size"] == 32
    [schedule] = second.schedules
    assert (schedule.schedule.cron, schedule.schedule.timezone, schedule.active) == ("0 2 * * *", "Europe/Oslo", False)
    assert second.global_concurrency_limit is None
    assert [automation.name for automation in client.read_automations()].count("tuneyard-resume-crashed-runs") == 1


def test_promote_and_rollback_see_the_runs_and_wait_for_no_gpu_and_no_other_run(deploy, client, name):
    big = ("--gpus", 8, "--cpu", 64, "--memory", "512Gi", "--node-selector", "gpu=h100", "--secret", "HF_TOKEN=hub")
    assert deploy(*CLUSTER, *ON_THE_CLAIM, *big).code == 0
    kept = ("image", "volumes", "volume_mounts", "secret_env", "node_selector", "env")
    training = deployment(client, name).job_variables
    for flow in ("promote", "rollback"):
        own = deployment(client, name, flow)
        assert own.parameters == {"folder": f"/mnt/training/runs/{name}"}
        assert own.job_variables == {key: training[key] for key in kept} | {"gpus": 0}
        first, usual = (client.read_work_queue_by_name(queue, name) for queue in (own.work_queue_name, "default"))
        assert first.priority < usual.priority


def test_deploying_again_names_the_edits_that_it_undoes_and_no_other_change(deploy, client, name):
    deploy("--cron", "0 2 * * *", "--start-from", "release")
    assert "edited" not in deploy("--cron", "0 3 * * *", "--env", "MODE=a", "seed=7").err
    own, nightly = deployment(client, name), deployment(client, name, "retrain")
    # The UI saves every field of the form.
    parameters = form_defaults(own.parameter_openapi_schema)
    parameters["recipe"]["train"] |= {"batch_size": 12, "learning_rate": 0.5}
    variables = {"env": own.job_variables["env"] | {"KEY": TOKEN}}
    client.update_deployment(own.id, DeploymentUpdate(parameters=parameters, job_variables=variables))
    client.update_deployment_schedule(nightly.id, nightly.schedules[0].id, schedule=CronSchedule(cron="0 5 * * *"))

    warnings = deploy("--cron", "0 3 * * *", "train.learning_rate=0.5").err
    assert re.findall(r"(\S+) was edited.* undone: (.*)\. To keep", warnings) == [
        (f"tuneyard-sft/{name}", "job_variables.env.KEY, train.batch_size = 12"),
        (f"tuneyard-retrain/{name}", "schedule"),
    ]


def test_each_recipe_gets_a_sweep_whose_choices_name_files_as_the_job_sees_them(deploy, client, name, tmp_path):
    docker = ("--type", "docker", "--image", "tuneyard", "--volume", f"{tmp_path}:/work")
    assert deploy(*docker, "sweep.space.data.train=[tickets.csv, more.csv]").code == 0
    training, sweep = deployment(client, name), deployment(client, name, "sweep")
    assert (sweep.job_variables, sweep.tags) == (training.job_variables, training.tags)
    assert sweep.parameters["recipe"]["sweep"]["space"] == {"data.train": ["/work/tickets.csv", "/work/more.csv"]}


def test_deploying_without_cron_ends_the_schedule_and_says_so(deploy, client, name):
    deploy("--cron", "0 2 * * *")
    assert "no longer retrained" in deploy("train.batch_size=32").err
    retraining = deployment(client, name, "retrain")
    assert (retraining.schedules, retraining.parameters["recipe"]["train"]["batch_size"]) == ([], 32)


def test_a_pool_of_another_type_or_maker_is_left_alone(deploy, client, name):
    template = pytest.importorskip("prefect_kubernetes.worker").KubernetesWorker.get_default_base_job_template()
    client.create_work_pool(WorkPoolCreate(name=name, type="kubernetes", base_job_template=template))
    assert "is of type kubernetes, not process" in deploy("--type", "process").err
    assert "does not take volume_mounts, volumes" in deploy(*CLUSTER, *ON_THE_CLAIM).err
    assert client.read_work_pool(name).base_job_template == template


def test_a_missing_input_is_only_a_warning_since_the_worker_may_have_it(deploy):
    outcome = deploy("data.test=absent.csv")
    assert outcome.code == 0
    assert "data.test" in outcome.err
    assert "data.train" not in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (CLUSTER, "data.train: the job cannot see"),
        ((*CLUSTER, "data.train=s3://bucket/rows"), "output_dir: the job cannot see"),
        ((*CLUSTER, *ON_THE_CLAIM, "data.test=/mnt/training-2/test.csv"), "data.test: the job cannot see"),
        ((*CLUSTER, *ON_THE_CLAIM, "data.test=file:///srv/test.csv"), "cannot see /srv/test.csv"),
        ((*DOCKER, "--volume", ".", "evaluate.metrics=/srv/score.py:f1"), "evaluate.metrics: the job cannot see"),
        (DOCKER, "needs a volume"),
        (("--type", "docker"), "needs --image"),
        ((*CLUSTER, "--volume", "/srv:/srv"), "CLAIM:FOLDER"),
        ((*CLUSTER, "--memory", "64"), "like 64Gi"),
        (("--image", "tuneyard:1"), "--image does nothing on a process pool"),
        (("--gpus", 2, "compute.processes=4"), "compute.processes: 4"),
        (("--machines", 2), "--machines needs a kubernetes pool"),
        ((*CLUSTER, *ON_THE_CLAIM, "--machines", 0), "1 or more"),
        ((*CLUSTER, *ON_THE_CLAIM, "--machines", 2, "compute.machines=4"), "compute.machines: 4"),
        ((*CLUSTER, *ON_THE_CLAIM, "--machines", 2, "compute.main_address=a"), "Leave out compute.main_address"),
        ((*CLUSTER[:-2], *IN_STORAGE, "--machines", 2), "ReadWriteMany"),
        ((*CLUSTER, *IN_STORAGE, "--machines", 2, "--env", "TUNEYARD_WORK_DIR=/scratch"), "must share it"),
        (("--env", "WANDB_API_KEY=abc"), "--secret WANDB_API_KEY=NAME"),
        (("--env", f"HUB={TOKEN}"), "--env HUB is a secret"),
        (("--secret", f"HF_TOKEN={TOKEN}"), "never the value"),
        ((*CLUSTER, "--secret", f"WANDB_API_KEY={'a1' * 20}"), "never the value"),
        (("--secret", "HF_TOKEN=absent"), "no Secret block"),
        (("--cron", "nightly"), "is not a schedule"),
        (("--cron", "0 2 * * *", "--timezone", "Europe/Olso"), "Did you mean Europe/Oslo?"),
        (("--start-from", "release"), "belong to a schedule"),
        (("train.lr=1",), "train.learning_rate"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(deploy, client, name, arguments, message):
    outcome = deploy(*arguments)
    assert outcome.code == 2
    assert message in outcome.err
    assert TOKEN not in outcome.err
    with pytest.raises(ObjectNotFound):
        client.read_work_pool(name)


def test_two_recipes_of_one_name_are_refused(deploy, recipe_file):
    copy = recipe_file.with_name("copy.yaml")
    copy.write_text(recipe_file.read_text())
    assert "are both named same" in deploy(copy, "name=same").err
