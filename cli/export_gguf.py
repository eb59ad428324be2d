"""`tuneyard export --format gguf`: finds the test rows, converts, and shows the file's scores beside the model's."""

import logging
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from ..data.inputs import data_files, prepared_folder, steady_inputs
from ..errors import TuneyardError, UserError
from ..launch.converters import check_architecture, check_programs
from ..launch.gguf_export import Conversion, export_gguf
from ..methods import row_format
from ..models.sources import fetched_here
from ..recipes import Recipe
from ..reports.tables import export_table
from ..reports.wording import count
from ..store.exports import GGUFExport, GGUFFolder, checked_gguf
from ..store.locations import address
from ..store.mirror import fetched
from ..store.prepared import PreparedData
from ..store.prompt_defaults import prompt_defaults
from ..store.records import StartingModel
from ..store.runs import Run
from ..store.temporary import keep_log, temporary_log
from ..worker.__main__ import run_job
from ..worker.jobs import PrepareJob, SilentChannel
from .summary import rich_table
from .terminal import log_plainly, print_json

logger = logging.getLogger(__name__)

_FLAG = "--format gguf"


def export_and_show(
    recipe: Recipe, start: StartingModel, model: Path, run: Run | None, quantize: str, out: Path, as_json: bool
) -> None:
    if run and checked_gguf(run.folder) == GGUFFolder(out):
        # The stable path, a server and the Hub may all have this file.
        logger.info("The run has this file already, and it has passed its checks. To convert again, name a folder.")
        export = GGUFExport.read(fetched(out) / GGUFExport.file_name)
    else:
        export = _convert(recipe, start, model, run, quantize, out)
    for warning in export.warnings:
        logger.warning("%s", warning)
    if export.engines and not as_json:
        console = Console(stderr=True, highlight=False)
        console.print(f"On {count(export.engines[0].rows, 'test row')}:", rich_table(export_table(export), console))
    if export.refusal:
        raise TuneyardError(f"{export.refusal} Nothing was written.")
    if as_json:
        print_json({"model_dir": out, "file": GGUFFolder(out).file, "agreement": export.agreement})
    else:
        print(address(GGUFFolder(out).file))


def _convert(
    recipe: Recipe, start: StartingModel, model: Path, run: Run | None, quantize: str, out: Path
) -> GGUFExport:
    check_programs(recipe, _FLAG)
    start = fetched_here(start)
    check_architecture(start.base, _FLAG)
    with temporary_log() as log:
        conversion = Conversion(recipe, start, model, quantize, log, lambda job: run_job(job, SilentChannel()))
        export = export_gguf(_with_test_rows(conversion, run) if run else conversion, out)
        if any(str(log) in warning for warning in export.warnings):
            keep_log(log)
    return export


def _with_test_rows(conversion: Conversion, run: Run) -> Conversion:
    # The run may have moved, and its cache with it.
    recipe = conversion.recipe.model_copy(update={"output_dir": address(run.release_line.folder.parent)})
    data = PreparedData.find(prepared_folder(recipe, run.info().inputs_key)) or _prepared_again(recipe, run)
    conversion = replace(conversion, recipe=recipe, defaults=prompt_defaults(run))
    if data is None or not data.summary.rows.test:
        return conversion
    scores = run.scores(run.evaluation().after)
    is_current = conversion.model == run.model and scores and scores.test_tokens == data.test_tokens
    if recipe.evaluate.judge:
        from ..tasks.judge import apply_judge

        log_plainly()  # importing Prefect sets logging up in its own way
        conversion = replace(conversion, judge=apply_judge)
    return replace(conversion, data=data, scores=scores if is_current else None)


def _prepared_again(recipe: Recipe, run: Run) -> PreparedData | None:
    """Older runs lose their prepared rows, as does an upgrade. Today's test rows serve as well."""
    from ..worker import prepare

    try:
        start = fetched_here(run.info().start)
        with steady_inputs(recipe, start, data_files(recipe), row_format(recipe.method)) as (files, key):
            return prepare.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), SilentChannel())
    except UserError as error:
        logger.warning("The test rows cannot be read: %s", error)
        return None
