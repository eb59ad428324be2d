"""`tuneyard export`: a model that needs no adapter, or a checked GGUF file, from a run or from any checkpoint."""

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple, get_args

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.export import Quantization
from ..recipes.loading import build_recipe
from ..recipes.methods import recipe_class
from ..store.disk import naming_a_full_disk
from ..store.exports import GGUFFolder
from ..store.files import scratch_folder
from ..store.locations import address
from ..store.mirror import fetched
from ..store.records import ModelSource, StartingModel
from ..store.runs import Run, find_run, folder_at, run_holding, writing
from .adapter_method import method_of
from .run_reference import require_run
from .terminal import log_plainly, print_json, quiet_libraries


class Source(NamedTuple):
    recipe: Recipe
    start: StartingModel
    folder: Path
    run: Run | None = None

    def default_out(self, quantize: str | None) -> Path:
        if self.run and self.folder == self.run.model:
            return GGUFFolder.in_run(self.run.folder, quantize).folder if quantize else self.run.merged_model
        name = f"{self.folder.name}-{f'gguf-{quantize}' if quantize else 'merged'}"
        if self.run:
            return self.run.folder / name
        names = (name if number == 1 else f"{name}-{number}" for number in range(1, 10**6))
        return next(path for path in map(self.folder.with_name, names) if not path.exists())


def command(arguments: Namespace) -> None:
    log_plainly()
    quiet_libraries()
    if arguments.quantize and arguments.format != "gguf":
        raise UserError("--quantize needs --format gguf.")
    asked, kinds = (arguments.quantize or "").lower(), get_args(Quantization)
    if asked and asked not in kinds:
        raise UserError(f'--quantize: there is no type "{asked}". Choose from {", ".join(kinds)}.')
    source = _source(arguments.run)
    quantize = (asked or source.recipe.export.quantize) if arguments.format == "gguf" else None
    out = Path(arguments.out).expanduser().absolute() if arguments.out else source.default_out(quantize)
    if arguments.out:
        _require_new_folder(out, arguments.out)
    with naming_a_full_disk(out), writing(out):
        if quantize:
            from .export_gguf import export_and_show

            return export_and_show(*source, quantize, out, arguments.json)
        from ..worker.export import export

        export(source.recipe, source.start.base, source.folder, out, prompted_as=source.run)
    if arguments.json:
        print_json({"model_dir": out})
    else:
        print(address(out))


def _require_new_folder(out: Path, as_given: str) -> None:
    try:
        if out.is_symlink():
            raise UserError(f"{as_given} is a link. Name a new folder.")
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{as_given} is not empty. Name a new folder.")
        with naming_a_full_disk(out), scratch_folder(out):
            pass
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"{as_given} cannot be made: {cause}. Name another folder.") from None


def _source(reference: str) -> Source:
    from ..models.sources import ADAPTER_CONFIG, adapter_config, download

    folder = folder_at(reference)
    if (run := run_holding(folder)) and folder != run.model and fetched(folder).is_dir():
        return Source(run.recipe(), run.info().start, folder, run)
    if find_run(reference) or not (folder / ADAPTER_CONFIG).is_file():
        run = require_run(reference)
        return Source(run.recipe(), run.info().start, run.model, run)
    config = adapter_config(ModelSource(path=folder, commit=""))
    name = config.get("base_model_name_or_path") or ""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"{folder / ADAPTER_CONFIG} names the base model {name}, which is not here. Fix that entry.")
    key = "the adapter's base model"
    base = (
        ModelSource(path=Path(name), commit="")
        if name and Path(name).is_dir()
        else download(key, name, config.get("revision"), None)
    )
    values = {"model": {"name": name}, "data": {"train": "none"}}
    recipe = build_recipe(recipe_class(method_of(folder, config, base.path)), values)
    return Source(recipe, StartingModel(base=base, tokenizer=base), folder)
