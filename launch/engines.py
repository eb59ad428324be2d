"""Starts `llama-server` and `ollama serve` on loopback, waits until they answer, and leaves neither behind."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from ..data.cores import usable_cores
from ..errors import TuneyardError, UserError
from ..models.modelfile import corrected_parameters
from .leases import leased_port
from .processes import ProcessTree

_LLAMA_CPP = "Install llama.cpp: `brew install llama.cpp`, or `conda install -c conda-forge llama.cpp`."
_INSTALL = {
    "llama-server": _LLAMA_CPP,
    "llama-quantize": _LLAMA_CPP,
    "ollama": "Install Ollama from ollama.com, or from conda-forge in an environment apart from llama.cpp.",
}
# The user's own settings for these programs would change the port, the template, the key, the log or the models.
_THEIR_VARIABLES = ("LLAMA_", "OLLAMA_", "VLLM_API_KEY")
# No engine needs the network, and Ollama would log a proxy's password.
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
# The program's input is a pipe that only we hold. It closes however we end, and the watcher then kills the group.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_LOAD_SECONDS = 1800


@dataclass(frozen=True)
class Server:
    name: str
    url: str  # its OpenAI-compatible routes are under /v1
    processes: ProcessTree
    env: Mapping[str, str]

    def is_running(self) -> bool:
        return self.processes.launcher.poll() is None

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        try:
            response = httpx.post(self.url + path, json=body, timeout=_LOAD_SECONDS, trust_env=False)
        except httpx.TransportError as error:
            raise TuneyardError(f"{self.name} stopped answering ({type(error).__name__}).") from None
        if response.is_error:
            raise TuneyardError(f"{self.name} answered {response.status_code}: {response.text.strip()[:300]}")
        return response.json()


def program(name: str) -> str:
    """The path of one of llama.cpp's or Ollama's programs."""
    if (path := shutil.which(name)) is None:
        raise UserError(not_installed([name]))
    return path


def not_installed(names: Sequence[str]) -> str:
    """Says that these programs are missing, and how to install them."""
    *others, last = names
    which = f"programs {', '.join(others)} and {last} are" if others else f"program {last} is"
    return " ".join([f"The {which} not on the PATH.", *dict.fromkeys(_INSTALL[name] for name in names)])


def threads() -> int:
    """Left alone, both engines count the host's cores, of which a container may have few."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else usable_cores()


@contextmanager
def llama_server(file: Path, log: Path, context: int = 0, options: Sequence[str] = ()) -> Iterator[Server]:
    """Serves a GGUF file with the chat template that it holds. Without `context`, it takes as much as fits."""
    with leased_port() as port:
        command = [program("llama-server"), "--model", str(file), "--host", "127.0.0.1", "--port", str(port)]
        command += ["--jinja", "--offline", "--threads", str(threads())]
        # Given 0, it insists on the model's whole context, whose cache can be larger than the GPU.
        command += ["--ctx-size", str(context)] if context else []
        # The flag for this is being renamed, and an unknown flag is an error.
        no_web_page = {"LLAMA_ARG_WEBUI": "0", "LLAMA_ARG_UI": "0"}
        with server("llama-server", [*command, *options], port, "/health", log, no_web_page) as started:
            yield started


@contextmanager
def ollama_server(home: Path, log: Path) -> Iterator[Server]:
    """An Ollama of our own, with no cloud features. Its models and its key are in `home`."""
    home.mkdir(parents=True, exist_ok=True)
    with leased_port() as port:
        env = {
            "HOME": str(home.absolute()),
            "OLLAMA_MODELS": str(home.absolute() / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        with server("Ollama", [program("ollama"), "serve"], port, "/api/version", log, env) as started:
            yield started


def ollama_create(ollama: Server, name: str, modelfile: Path, log: Path) -> None:
    run_program("ollama create", [program("ollama"), "create", name, "--file", str(modelfile)], log, ollama.env)


def ollama_import(ollama: Server, name: str, modelfile: Path, log: Path) -> None:
    """As a user would, and then with a number of threads, which its OpenAI routes do not take."""
    ollama_create(ollama, "as-written", modelfile, log)
    parameters = {"num_thread": threads()} | corrected_parameters(modelfile.read_text(encoding="utf-8"))
    ollama.post("/api/create", {"model": name, "from": "as-written", "parameters": parameters, "stream": False})


@contextmanager
def server(
    name: str, command: Sequence[str], port: int, health: str, log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Runs `command`, which listens on this loopback port, from when the route `health` answers to the block's end."""
    url, start = f"http://127.0.0.1:{port}", _size(log)
    with _running(command, log, env or {}) as processes, httpx.Client(trust_env=False, timeout=5) as client:
        for _ in range(_LOAD_SECONDS * 20):
            if processes.wait(0.05):
                raise TuneyardError(f"{name} did not start: {_last_words(log, start)}")
            with suppress(httpx.TransportError):
                if client.get(url + health).is_success:
                    break
        else:
            raise TuneyardError(f"{name} did not load the model in {_LOAD_SECONDS // 60} minutes. See {log}.")
        yield Server(name, url, processes, env or {})


def run_program(name: str, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
    """Runs `command` to its end. Its output is appended to `log`."""
    start = _size(log)
    with _running(command, log, env or {}) as processes:
        if processes.launcher.wait():
            raise TuneyardError(f"{name} failed: {_last_words(log, start)}")


@contextmanager
def _running(command: Sequence[str], log: Path, env: Mapping[str, str]) -> Iterator[ProcessTree]:
    left_out = (*_THEIR_VARIABLES, *_PROXIES)
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(left_out)}
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command],
            env=inherited | dict(env),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with process:
        processes = ProcessTree(process)
        try:
            yield processes
        finally:
            processes.kill()


def _size(log: Path) -> int:
    return log.stat().st_size if log.is_file() else 0


def _last_words(log: Path, start: int) -> str:
    """The first line of a program's output that names an error, which is the cause; or else its last line."""
    with log.open("rb") as file:
        file.seek(start)
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    # Ollama draws progress with escape codes, and its message follows the last of them.
    lines = [line.rpartition("\x1b[?25h")[2] for line in lines]
    said = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "it said nothing")
    return f"{said[:300].rstrip('.')}. See {log}."
