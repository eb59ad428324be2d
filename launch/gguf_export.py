"""Converts a model to GGUF, tries the file in llama-server and Ollama, and keeps it only if it passes."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import TransientError, TuneyardError
from ..evaluation.answers import answered_row, final_messages
from ..evaluation.export_checks import conversion_check, engine_result, metric_checks, token_check, weak_evidence
from ..evaluation.grading import for_judge, needs_own_process, with_grades
from ..evaluation.metrics import JUDGE
from ..recipes import Recipe
from ..store.exports import Expected, GGUFExport, GGUFFolder, Prompt
from ..store.files import file_sizes, move_into_place, scratch_folder
from ..store.prepared import PreparedData
from ..store.records import PromptDefaults, RowScore, Scores, StartingModel
from ..store.samples import SampleRow, read_sample
from ..worker import export_metrics
from ..worker.jobs import ExportMetricsJob, GGUFSourceJob, Job
from .converters import convert, converter, quantise
from .engine_trials import LlamaServerTrial, OllamaTrial, llama_server_trial, next_tokens, ollama_trial

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    """What to convert. Without `data`, the file is checked on probes and is not scored."""

    recipe: Recipe
    start: StartingModel
    model: Path
    quantize: str
    log: Path
    run_job: Callable[[Job], None]
    defaults: PromptDefaults = field(default_factory=PromptDefaults)
    data: PreparedData | None = None
    scores: Scores | None = None  # the model's own on `data`, where they are stored
    judge: Callable[[Recipe, list[RowScore]], object] | None = None
    key: str = ""


def export_gguf(conversion: Conversion, out: Path) -> GGUFExport:
    """`out` is written only if the result has no `refusal`."""
    export = GGUFExport(key=conversion.key, quantize=conversion.quantize, converter=converter())
    export.defaults = conversion.defaults
    with scratch_folder(out) as scratch:
        gguf = GGUFFolder(scratch / "gguf")
        expected = _convert(conversion, export, gguf, scratch)
        if not export.refusal:
            _try_in_engines(conversion, export, expected, gguf, scratch)
        if not export.refusal:
            export.files = file_sizes(gguf.folder)
            export.save_in(gguf.folder)
            move_into_place(gguf.folder, out)
    return export


def _convert(conversion: Conversion, export: GGUFExport, gguf: GGUFFolder, scratch: Path) -> Expected:
    merged, unquantised, log = scratch / "model", scratch / "f16.gguf", conversion.log
    logger.info("Converting the model to GGUF with %s.", export.converter)
    job = GGUFSourceJob(
        recipe=conversion.recipe,
        start=conversion.start,
        model=conversion.model,
        out=merged,
        defaults=conversion.defaults,
        data=conversion.data,
        needs_answers=conversion.scores is None,
    )
    conversion.run_job(job)
    expected = Expected.read(scratch / Expected.file_name)
    export.repetition_penalty = expected.repetition_penalty
    convert(merged, unquantised, log)
    shutil.rmtree(merged)
    export.checks.append(conversion_check(expected, next_tokens(unquantised, expected, log)))
    if not export.refusal:
        gguf.folder.mkdir()
        quantise(unquantised, gguf.file, conversion.quantize, expected, log)
    unquantised.unlink()
    return expected


def _try_in_engines(
    conversion: Conversion, export: GGUFExport, expected: Expected, gguf: GGUFFolder, scratch: Path
) -> None:
    rows = read_sample(conversion.data, conversion.recipe.evaluate.max_rows) if conversion.data else []
    stored = conversion.scores or expected.answers or Scores(metrics={})
    answered = {row.index: row for row in stored.rows if row.answer is not None}
    asked = {prompt.index: prompt for prompt in expected.prompts if prompt.index in answered}
    answers: dict[str, Scores] = {}

    def attempt(trial: LlamaServerTrial | OllamaTrial) -> None:
        engine = trial.server.name
        logger.info("Trying the %s file in %s.", conversion.quantize, engine)
        export.checks.append(token_check(engine, [*map(trial.reading, expected.prompts)], expected.bos))
        if asked and not export.refusal:
            answers[engine] = _answers(trial, list(asked.values()), rows)

    with llama_server_trial(gguf, expected, conversion.log) as trial:
        attempt(trial)
    if export.refusal:
        return
    if expected.modelfile is None:
        export.warnings.append(f"No Modelfile is written: {expected.why_no_modelfile}. Use llama-server.")
    elif shutil.which("ollama") is None:
        gguf.modelfile.write_text(expected.modelfile, encoding="utf-8")
        export.warnings.append("Ollama is not installed, so the Modelfile was not tried in it.")
    else:
        gguf.modelfile.write_text(expected.modelfile, encoding="utf-8")
        try:
            with ollama_trial(gguf, expected, scratch / "ollama", conversion.log) as other:
                attempt(other)
        except TransientError:
            raise
        except TuneyardError as error:
            # Ollama runs fewer architectures than llama.cpp does.
            gguf.modelfile.unlink()
            export.warnings.append(f"No Modelfile is written, since Ollama cannot run the file: {error}")
    if not asked:
        export.warnings.append("There are no test dialogues, so the file's answers were not scored.")
    if answers:
        # Ours go through the same reading as an engine's, so that only the answers differ.
        own = [answered[index] for index in answered if index in asked]
        as_replies = [
            answered_row(row.index, rows[row.index], final_messages(row)[0], bool(row.values["stop_rate"]))
            for row in own
        ]
        ours, *theirs = _with_metrics(conversion, [Scores(metrics={}, rows=as_replies), *answers.values()], scratch)
        answers = dict(zip(answers, theirs, strict=True))
        export.metrics = ours.metrics
        export.engines = [engine_result(engine, scores, ours) for engine, scores in answers.items()]
        export.checks += metric_checks(conversion.recipe.gate, answers, ours)
        export.warnings += weak_evidence(ours)


def _answers(trial: LlamaServerTrial | OllamaTrial, prompts: Sequence[Prompt], rows: Sequence[SampleRow]) -> Scores:
    indices = [prompt.index for prompt in prompts if prompt.index is not None]
    replies = zip(indices, trial.answers(prompts), strict=True)
    return Scores(metrics={}, rows=[answered_row(at, rows[at], one.message, one.stopped) for at, one in replies])


def _with_metrics(conversion: Conversion, answers: Sequence[Scores], scratch: Path) -> list[Scores]:
    assert conversion.data
    recipe, files = conversion.recipe, [scratch / f"answers-{number}.json" for number in range(len(answers))]
    for scores, file in zip(answers, files, strict=True):
        scores.write(file)
    job = ExportMetricsJob(recipe=recipe, data=conversion.data, files=files)
    conversion.run_job(job) if needs_own_process(recipe) else export_metrics.run(job)
    scored = [Scores.read(file) for file in files]
    if conversion.judge is None or JUDGE not in recipe.evaluate.metrics:
        return scored
    graded = [for_judge(scores) for scores in scored]
    conversion.judge(recipe, [row for rows in graded for row in rows])
    return [with_grades(*both) for both in zip(scored, graded, strict=True)]
