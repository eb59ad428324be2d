"""The command line. Each command's module is imported only when it runs, so that --help answers at once."""

import argparse
import errno
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from ..errors import TuneyardError, UserError
from ..reports.control_characters import spelled_out
from .deploy_options import deploy_arguments, together_arguments, ui_arguments

_RUN_HELP = "a run's folder, URL or id, or the name of a recipe in runs/ for its current release"
_MODEL_HELP = "a run, a model's folder, a Hub id, a GGUF file, or a chat endpoint as NAME@URL"
# The arguments that name a local path, and what a message calls each.
_LOCAL_PATHS = {"out": "The output", "image": "--image"}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="tuneyard",
        description="Fine-tune a Hugging Face model from one recipe: checked data, an honest evaluation, a release.",
        epilog="Start with `tuneyard init sft --data FILE`. `tuneyard COMMAND --help` tells more.",
    )
    parser.add_argument("--version", action="version", version=f"tuneyard {version('tuneyard')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_arguments, summary) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv or ["--help"])
    # Intermixed, so that overrides may stand on either side of a flag.
    arguments, unknown = commands.choices[argv[0]].parse_known_intermixed_args(argv[1:])
    if unknown:
        hint = ". Settings are given as key=value, such as train.num_train_epochs=3" if "overrides" in arguments else ""
        commands.choices[argv[0]].error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    _execute(argv[0], arguments)


def flow_main(method: str) -> NoReturn:
    """The command line of `python flows/METHOD_flow.py`."""
    parser = argparse.ArgumentParser(description=f"Run the {method} flow on a recipe, or without one on its example.")
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML recipe")
    _run_options(parser)
    _execute("run", parser.parse_intermixed_args(namespace=argparse.Namespace(flow=method)))


def retrain_main() -> NoReturn:
    """The command line of `python flows/retrain_flow.py`."""
    parser = argparse.ArgumentParser(description="Train a recipe of any method if its data or settings are new.")
    _retrain(parser)
    _execute("retrain", parser.parse_intermixed_args())


def sweep_main() -> NoReturn:
    """The command line of `python flows/sweep_flow.py`."""
    parser = argparse.ArgumentParser(description="Search for better settings of a recipe of any method.")
    _sweep(parser)
    _execute("sweep", parser.parse_intermixed_args())


def eval_main() -> NoReturn:
    """The command line of `python flows/eval_flow.py`."""
    parser = argparse.ArgumentParser(description="Score models side by side.")
    _eval(parser)
    _execute("eval", parser.parse_intermixed_args())


def _execute(command: str, arguments: argparse.Namespace) -> NoReturn:
    # At Python's default, the collector takes a quarter of the time that the libraries need to load.
    gc.set_threshold(100_000)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        _refuse_urls(arguments)
        import_module(f".{command}", __package__).command(arguments)
        sys.stdout.flush()
    except TuneyardError as error:
        _fail(str(error), 2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        again = "The same command without --fresh" if getattr(arguments, "fresh", False) else "The same command"
        _fail(f"Stopped. {again} goes on from here." if command in ("run", "retrain", "sweep") else "Stopped.", 130)
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would complain again as it closes the stream.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        wrong_path = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, *wrong_path):
            raise
        _fail(f"{error.filename or 'A file'} cannot be written or read: {error.strerror}.", 1)
    sys.exit(0)


def _refuse_urls(arguments: argparse.Namespace) -> None:
    from ..recipes.fields import is_url

    for name, what in _LOCAL_PATHS.items():
        given = getattr(arguments, name, None) or []
        if any(map(is_url, [given] if isinstance(given, str) else given)):
            raise UserError(f"{what} is a URL, and only a local path will do. Name a path on this machine.")


def _fail(message: str, code: int) -> NoReturn:
    print(spelled_out(message if code == 130 else f"Error: {message}"), file=sys.stderr)
    sys.exit(code)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def _overrides(parser: argparse.ArgumentParser, example: str = "train.learning_rate=1e-3") -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=f"settings, such as {example}")


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _run_options(parser: argparse.ArgumentParser) -> None:
    _overrides(parser)
    parser.add_argument("--fresh", action="store_true", help="train again from the start, in a new run folder")
    _json(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML recipe")
    parser.set_defaults(flow=None)
    _run_options(parser)


def _init(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", metavar="METHOD", help="the training method, such as sft")
    parser.add_argument("--data", metavar="FILE", help="the training data; its columns are looked at")
    parser.add_argument("--out", metavar="FILE", help="the recipe to write (default: METHOD.yaml; - prints it)")


def _recipe_and_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML recipe")
    _overrides(parser)


def _retrain(parser: argparse.ArgumentParser) -> None:
    _recipe_and_overrides(parser)
    parser.add_argument(
        "--start-from", choices=("base", "release"), default="base", help="the recipe's model, or the current release"
    )
    _json(parser)


def _sweep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML recipe")
    _overrides(parser, "sweep.trials=16")
    _json(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    _recipe_and_overrides(parser)
    parser.add_argument("--show", type=_count, default=2, metavar="N", help="show the first N kept rows (default: 2)")
    parser.add_argument("--time", action="store_true", help="load the model and time a few steps, to predict the rest")
    parser.add_argument(
        "--gpu", metavar="GPU", help="plan for GPUs that are not here, such as H100, 8xA100-40GB or 2x24GB"
    )
    _json(parser)


def _rows(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="anything that data.train takes, or a recipe")
    _overrides(parser, "data.columns.prompt=text")
    parser.add_argument("--method", default="sft", metavar="M", help="the method that reads it (default: sft)")


def _predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="text, or a WAV file for speech; default: read from input"
    )
    parser.add_argument("--file", metavar="FILE", help="answer each row of a data file; prints JSON Lines")
    parser.add_argument("--answer", metavar="TEXT", help="the answer to PROMPT that a reward model scores")
    parser.add_argument("--system", metavar="TEXT", help="the system turn (default: as in training; '' for none)")
    parser.add_argument("--tools", metavar="FILE", help="the tools, as JSON (default: as in training; '' for none)")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture for the prompt (vlm)")
    parser.add_argument("--out", metavar="FOLDER", help="where to write the files that a speech model makes")
    parser.add_argument("--max-new-tokens", type=_count, metavar="N", help="the longest answer (default: 256)")
    _json(parser)


def _eval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{_MODEL_HELP}; the first is the baseline")
    _overrides(parser, "evaluate.metrics=json_match")
    parser.add_argument("--data", metavar="FILE", help="the rows (default: the recipe's test rows and sets)")
    parser.add_argument("--recipe", metavar="RECIPE", help="how to score (default: the first run's recipe)")
    parser.add_argument("--fresh", action="store_true", help="ask the models again, even if their answers are cached")
    _json(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"{_RUN_HELP}; or any checkpoint or adapter folder")
    parser.add_argument("out", nargs="?", metavar="FOLDER", help="where to write it (default: a folder in RUN)")
    parser.add_argument("--format", choices=["safetensors", "gguf"], help="gguf: for llama.cpp and Ollama")
    parser.add_argument("--quantize", metavar="Q", help="the GGUF file's type (default: the recipe's, or q8_0)")
    _json(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a recipe file, its name in runs/, or its folder of runs")
    engines = ("transformers", "llama.cpp", "ollama", "vllm")
    parser.add_argument("--engine", choices=engines, default=engines[0], help="what runs it (default: transformers)")
    parser.add_argument("--host", default="127.0.0.1", help="default: loopback; others need TUNEYARD_SERVE_API_KEY")
    parser.add_argument("--port", type=_count, default=8000, metavar="N", help="default: 8000; 0 takes a free one")


def _push(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN_HELP)
    _overrides(parser, "hub.repo_id=you/model")
    _json(parser)


def _promote(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder or id")
    _json(parser)


def _runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="a recipe's name or a folder to list (default: runs/), or runs to compare",
    )
    _json(parser)


def _rollback(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a recipe file, its name in runs/, or its folder of runs")
    parser.add_argument("--to", metavar="RUN", help="the release to restore (default: the one before the current)")
    _json(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only these, such as nccl or race")
    _json(parser)


COMMANDS: dict[str, tuple[Callable[[argparse.ArgumentParser], Any], str]] = {
    "init": (_init, "write a short commented recipe"),
    "rows": (_rows, "print a data file as it is read, as JSON Lines"),
    "check": (_check, "show what a recipe would train on, and what it would take"),
    "run": (_run, "train, evaluate and release; running again resumes or reuses"),
    "sweep": (_sweep, "try settings on the validation rows; only the winner is tested and released"),
    "retrain": (_retrain, "run if the data or settings are new, and clear up after older runs"),
    "predict": (_predict, "try a trained model, or any other"),
    "eval": (_eval, "score runs, folders, Hub models and chat endpoints side by side"),
    "export": (_export, "merge an adapter into its base model, or write a checked GGUF file"),
    "serve": (_serve, "serve the current release to OpenAI clients, and follow each new one"),
    "runs": (_runs, "list runs, or compare them"),
    "promote": (_promote, "release a run that waits or was refused"),
    "rollback": (_rollback, "restore the previous release, on the Hub too"),
    "push": (_push, "publish a released run to the Hub"),
    "ui": (ui_arguments, "put recipes in the Prefect UI, and run them in this process"),
    "deploy": (deploy_arguments, "put recipes on a Prefect work pool"),
    "join": (_recipe_and_overrides, "lend this machine to a run that trains on several"),
    "doctor": (_doctor, "check that this host trains correctly, and race stock TRL on it"),
    "together": (together_arguments, "train on all the machines of a Slurm or Kubernetes job"),
}

if __name__ == "__main__":
    main()
