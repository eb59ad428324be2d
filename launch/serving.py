"""Starts an existing OpenAI-compatible engine on one run's model."""

import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import TuneyardError, UserError
from ..models.modelfile import stops_in
from ..models.sources import fetched_here
from ..recipes import Recipe
from ..store.exports import GGUFExport, GGUFFolder, checked_gguf, gguf_damage
from ..store.mirror import fetched
from ..store.prompt_defaults import prompt_defaults
from ..store.runs import Run
from ..store.temporary import temporary_folder
from ..worker.jobs import ExportJob, Job
from .commands import plain_command
from .converters import check_programs
from .engine_quirks import LLAMA_CPP, OLLAMA, TRANSFORMERS, Quirks
from .engine_trials import llama_server_options
from .engines import Server, llama_server, ollama_import, ollama_server, program, server
from .gateway import Backend
from .gguf_export import Conversion, export_gguf
from .launcher import launch
from .leases import leased_port

logger = logging.getLogger(__name__)

_SERVED_TASKS = ("text-generation", "image-text-to-text")
# vLLM's name for a way to write tool calls, by a text that only such templates hold. The first match counts.
_VLLM_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|channel|>": "openai",
    "ipython": "llama3_json",
}
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONSAFEPATH": "1",
}


class _Started(NamedTuple):
    server: Server
    model: str
    options: dict[str, Any]
    quirks: Quirks = Quirks()
    stops: Sequence[str] = ()


def _require_chat(recipe: Recipe) -> None:
    if recipe.info.task.pipeline_tag not in _SERVED_TASKS:
        raise UserError(f"A {recipe.method} model does not chat, so it cannot be served. Use `tuneyard predict`.")


def check_engine(engine: str, run: Run) -> None:
    _require_chat(run.recipe())
    if engine == "vllm" and not shutil.which("vllm"):
        raise UserError(
            "The program vllm is not on the PATH. Install it, in an environment of its own, and add its bin/."
        )
    if name := {"llama.cpp": "llama-server", "ollama": "ollama"}.get(engine):
        if checked_gguf(run.folder):
            program(name)
        else:
            check_programs(run.recipe(), "--engine", [name])


@contextmanager
def serving(engine: str, log: Path, run: Run) -> Iterator[tuple[Server, Backend]]:
    recipe = run.recipe()
    run.finished_training()
    _require_chat(recipe)
    start = {"llama.cpp": _llama_cpp, "ollama": _ollama}.get(engine) or partial(_on_merged_model, engine)
    with temporary_folder() as scratch, start(run, scratch, log) as started:
        release = f"{run.release_line.name}:{run.id}"
        needs = started.options, started.quirks, started.stops
        backend = Backend(started.server.url, started.model, release, prompt_defaults(run), *needs)
        # An engine may call itself healthy before it has loaded the model.
        started.server.post("/v1/completions", backend.request_for({"prompt": "Hello", "max_tokens": 1}))
        yield started.server, backend


@contextmanager
def _on_merged_model(engine: str, run: Run, scratch: Path, log: Path) -> Iterator[_Started]:
    """The engine works from a copy, so that pruning or a change of release cannot take its files away."""
    recipe, model = run.recipe(), scratch / "model"
    if (quantization := recipe.model.quantization) != "none":
        logger.warning("It was scored in %s and is served merged, so a few answers may differ.", quantization)
    _run_job(log, ExportJob(recipe=recipe, base=run.info().start.base, model=run.model, out=model))
    with leased_port() as port:
        command = (_vllm_command if engine == "vllm" else _transformers_command)(recipe, model, port)
        with server(engine, command, port, "/health", log, _OFFLINE) as started:
            yield _Started(started, str(model), {}, Quirks() if engine == "vllm" else TRANSFORMERS)


def _transformers_command(recipe: Recipe, model: Path, port: int) -> list[str]:
    python = [sys.executable, "-c", "from transformers.cli.transformers import main; main()"]
    return [*python, "serve", str(model), *_shared_options(recipe, port)]


def _vllm_command(recipe: Recipe, model: Path, port: int) -> list[str]:
    # During a change of release, two models share the GPU.
    command = ["vllm", "serve", str(model), *_shared_options(recipe, port), "--gpu-memory-utilization", "0.45"]
    template = "".join(file.read_text(encoding="utf-8") for file in model.glob("chat_template.jinja"))
    if parser := next((name for mark, name in _VLLM_TOOL_PARSERS.items() if mark in template), None):
        command += ["--enable-auto-tool-choice", "--tool-call-parser", parser]
    return command


def _shared_options(recipe: Recipe, port: int) -> list[str]:
    return ["--host", "127.0.0.1", "--port", str(port), *["--trust-remote-code"] * recipe.model.trust_remote_code]


@contextmanager
def _llama_cpp(run: Run, scratch: Path, log: Path) -> Iterator[_Started]:
    gguf, export = _gguf(run, scratch, log)
    with llama_server(gguf.file, log) as started:
        yield _Started(started, "model", llama_server_options(export.repetition_penalty), LLAMA_CPP)


@contextmanager
def _ollama(run: Run, scratch: Path, log: Path) -> Iterator[_Started]:
    gguf, export = _gguf(run, scratch, log)
    if not gguf.modelfile.is_file():
        raise UserError(" ".join([f"Ollama cannot serve {run.id}.", *export.warnings[:1], "Try --engine llama.cpp."]))
    with ollama_server(scratch / "ollama", log) as started:
        ollama_import(started, "model", gguf.modelfile, log)
        plain = {"model": OLLAMA.plain_model, "from": "model", "template": "{{ .Prompt }}", "stream": False}
        started.post("/api/create", plain)
        yield _Started(started, "model", {}, OLLAMA, stops_in(gguf.modelfile.read_text(encoding="utf-8")))


def _gguf(run: Run, scratch: Path, log: Path) -> tuple[GGUFFolder, GGUFExport]:
    """The file that passed the gate, or else a new one."""
    if gguf := checked_gguf(run.folder):
        return gguf, GGUFExport.read(fetched(gguf.folder) / GGUFExport.file_name)
    # The file that would be made now is no better than one of these types.
    if (own := GGUFExport.stored_in(run.folder)) and own.refusal and own.quantize in ("q8_0", "f16"):
        raise UserError(f"{own.refusal} Serve {run.id} with --engine transformers.")
    recipe, gguf = run.recipe(), GGUFFolder(scratch / "gguf")
    check_programs(recipe, "--engine")
    if damage := gguf_damage(run.folder):
        logger.warning("%s For now, the model is converted to q8_0, and that file's answers are not scored.", damage)
    else:
        logger.warning(
            "%s has no GGUF file, so it is converted to q8_0 now. That file's answers are not scored: "
            "for that, put export.format: gguf in the recipe.",
            run.id,
        )
    conversion = Conversion(
        recipe, fetched_here(run.info().start), run.model, "q8_0", log, partial(_run_job, log), prompt_defaults(run)
    )
    if (export := export_gguf(conversion, gguf.folder)).refusal:
        raise TuneyardError(export.refusal)
    return gguf, export


def _run_job(log: Path, job: Job) -> None:
    launch([job], plain_command(job.recipe), log, {}, lambda progress: None)
