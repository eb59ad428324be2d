"""Makes a GGUF file with programs of the user's: llama.cpp's script or else Ollama, and then `llama-quantize`."""

import json
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..errors import TuneyardError, UserError
from ..recipes import Recipe
from ..recipes.chat import TEXT_GENERATION
from ..store.exports import Expected
from ..store.records import ModelSource
from ..store.temporary import temporary_folder
from .engines import not_installed, ollama_create, ollama_server, program, run_program, threads

SCRIPT = "convert_hf_to_gguf.py"
_GET_THE_SCRIPT = f"put the folder of llama.cpp's {SCRIPT} on the PATH"


def converter() -> str:
    return SCRIPT if shutil.which(SCRIPT) else "ollama"


def check_programs(recipe: Recipe, key: str = "export.format", also: Sequence[str] = ()) -> None:
    """Whether a model of this method can be converted here. `key` asked for it, and needs the programs `also`."""
    if recipe.info.task != TEXT_GENERATION or recipe.model.class_:
        what = "a model.class of your own" if recipe.model.class_ else f"a model of the method {recipe.method}"
        raise UserError(f"{key}: GGUF is for text generation models, and {what} cannot be converted. Leave it out.")
    needed = dict.fromkeys(["llama-quantize", "llama-server", converter(), *also])
    faults = []
    if missing := [name for name in needed if not shutil.which(name)]:
        faults.append(not_installed(missing))
    if "ollama" in missing and "ollama" not in also:
        faults.append(f"Ollama is the converter; in its place, you can {_GET_THE_SCRIPT}.")
    # The script imports it only once it has read the weights, and also for models that have no such vocabulary.
    if converter() == SCRIPT and not find_spec("sentencepiece"):
        faults.append(f"{SCRIPT} needs a package that is not here. Run `pip install sentencepiece`.")
    if faults:
        raise UserError(f"{key}: {' '.join(faults)}")


def check_architecture(base: ModelSource, key: str = "export.format") -> None:
    """Asks the converter, since each of its versions knows more architectures."""
    config = json.loads((base.path / "config.json").read_bytes()) if base.path else {}
    if not (name := next(iter(config.get("architectures") or ()), None)):
        return
    with temporary_folder() as scratch:
        knows = _script_knows if converter() == SCRIPT else _ollama_knows
        if not knows(name, scratch):
            fix = "Update llama.cpp" if converter() == SCRIPT else f"Update Ollama, or {_GET_THE_SCRIPT}"
            raise UserError(f"{key}: {converter()} cannot convert a {name} to GGUF. {fix}, or choose another model.")


def _script_knows(architecture: str, scratch: Path) -> bool:
    try:
        _run_script(["--print-supported-models"], scratch / "log")
    except TuneyardError:
        said = (scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"{shutil.which(SCRIPT)} does not run in this Python: {said}. Install what it needs.") from None
    return architecture in (scratch / "log").read_text(errors="replace").split()


def _ollama_knows(architecture: str, scratch: Path) -> bool:
    """It looks at the architecture first, so a model without weights is enough to ask with."""
    (scratch / "model").mkdir()
    (scratch / "model" / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    (scratch / "model" / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    (scratch / "Modelfile").write_text("FROM ./model\n")
    with ollama_server(scratch / "ollama", scratch / "log") as ollama, suppress(TuneyardError):
        ollama_create(ollama, "probe", scratch / "Modelfile", scratch / "log")
    return "unsupported architecture" not in (scratch / "log").read_text(errors="replace")


def convert(model: Path, file: Path, log: Path) -> None:
    """To 16-bit weights. The folder of `file` is scratch space."""
    if converter() == SCRIPT:
        return _run_script([str(model), "--outtype", "f16", "--outfile", str(file)], log)
    modelfile, home = model.with_name("Modelfile"), file.with_name("converter")
    modelfile.write_text(f"FROM ./{model.name}\n")
    with ollama_server(home, log) as ollama:
        ollama_create(ollama, "model", modelfile, log)
        shown = ollama.post("/api/show", {"model": "model"})["modelfile"]
    Path(re.findall(r"^FROM (.+)", shown, re.MULTILINE)[0]).rename(file)
    shutil.rmtree(home)


def quantise(source: Path, file: Path, kind: str, expected: Expected, log: Path) -> None:
    """It also corrects what the converter wrote about the tokenizer."""
    values = {"add_bos_token": f"bool:{json.dumps(bool(expected.bos))}", "add_eos_token": "bool:false"}
    if expected.pre_tokenizer and converter() != SCRIPT:
        values["pre"] = f"str:{expected.pre_tokenizer}"
    options = [part for key, value in values.items() for part in ("--override-kv", f"tokenizer.ggml.{key}={value}")]
    run_program(
        "llama-quantize", [program("llama-quantize"), *options, str(source), str(file), kind, str(threads())], log
    )


def _run_script(arguments: list[str], log: Path) -> None:
    # It needs torch and transformers, which our Python has. Resolved, it finds the packages beside it.
    script = Path(shutil.which(SCRIPT) or SCRIPT).resolve()
    run_program(SCRIPT, [sys.executable, str(script), *arguments], log, {"PYTHONSAFEPATH": "", "HF_HUB_OFFLINE": "1"})
