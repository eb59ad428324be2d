"""The arguments of `tuneyard ui`, `tuneyard deploy` and `tuneyard together`."""

from argparse import ArgumentParser
from typing import Any


def ui_arguments(parser: ArgumentParser) -> None:
    _recipes_and_schedule(parser)
    parser.add_argument("--port", type=int, metavar="N", help="the port of the server that it starts (default: 4200)")


def deploy_arguments(parser: ArgumentParser) -> None:
    _recipes_and_schedule(parser)
    parser.add_argument("--pool", required=True, metavar="NAME", help="the work pool, created if it is not there")
    parser.add_argument(
        "--type", choices=("process", "docker", "kubernetes"), help="the pool's type (default: as it is, or process)"
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    job = parser.add_argument_group("each run's job")
    job.add_argument("--gpus", type=int, metavar="N", help="GPUs (default: every free one; on Kubernetes, 1)")
    job.add_argument("--env", **repeated, metavar="VARIABLE=VALUE", help="an environment variable; repeatable")
    job.add_argument(
        "--secret",
        **repeated,
        metavar="VARIABLE=NAME",
        help="a variable read from the Prefect Secret block NAME, or on Kubernetes from that Secret; repeatable",
    )
    container = parser.add_argument_group("on Docker and Kubernetes")
    container.add_argument("--image", metavar="IMAGE", help="an image with Tuneyard installed")
    container.add_argument(
        "--volume",
        **repeated,
        metavar="SOURCE:FOLDER",
        help="a host folder, Docker volume or volume claim, and where the job sees it; repeatable",
    )
    container.add_argument("--cpu", type=float, metavar="N", help="CPU cores")
    container.add_argument("--memory", metavar="SIZE", help="memory, such as 64Gi")
    cluster = parser.add_argument_group("on Kubernetes")
    cluster.add_argument(
        "--machines", type=int, metavar="N", help="pods that train together, each with --gpus (default: the recipe's)"
    )
    cluster.add_argument("--namespace", metavar="NAME", help="the jobs' namespace")
    cluster.add_argument("--service-account", metavar="NAME", help="the jobs' service account")
    cluster.add_argument("--node-selector", **repeated, metavar="LABEL=VALUE", help="a label of the nodes; repeatable")


def together_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="where the machines meet; all have it at the same path")
    parser.add_argument("words", nargs="+", metavar="COMMAND", help="after --, such as: tuneyard run recipe.yaml")


def _recipes_and_schedule(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipes", nargs="+", metavar="RECIPE", help="YAML recipes, and any key=value settings for all of them"
    )
    schedule = parser.add_argument_group("scheduled retraining")
    schedule.add_argument("--cron", metavar="CRON", help='when to retrain, such as "0 2 * * *" for 02:00 every night')
    schedule.add_argument("--timezone", metavar="ZONE", help="the schedule's zone, such as Europe/Oslo (default: UTC)")
    schedule.add_argument(
        "--start-from", choices=("base", "release"), help="retrain from the base model (default) or the current release"
    )
