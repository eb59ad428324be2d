"""Names runs and scores by all that decides them, and opens the run that a recipe stands for."""

import filecmp
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.user_code import code_identity
from .cache import prepared_files, remembered_hash
from .feed import FeedDigest
from .files import copy_file, file_hash, folder_hash, locked, new_folder, value_hash
from .prepared import PreparedData, PreparedRows, PreparedSet
from .records import Classes, DataSummary, StartingModel
from .runs import Lineage, ReleaseLine, Run, RunInfo

# These change what is written along the way, and never the weights.
_BOOKKEEPING = {"logging_steps", "save_steps", "save_total_limit"}
# Locations count by their content, which the starting model and the training rows hold.
_LOCATIONS = {"name", "revision", "adapter", "tokenizer", "trust_remote_code"}
_TRACKERS = {"wandb", "mlflow", "tensorboard"}
_NO_EFFECT_ON_WEIGHTS = {
    "name",
    "output_dir",
    "data",
    "evaluate",
    "gate",
    "sweep",
    "export",
    "hub",
    "compute",
    *_TRACKERS,
}
# These choose rows, and act on the weights in no other way.
_ROW_CHOICE = {"train", "columns", "validation_fraction", "test_fraction", "max_rows"}
# The keys of `evaluate` that leave a model's answers alone.
_APPLIED_TO_ANSWERS = {"metrics", "slices", "sets", "judge", "validation_rows"}
# Raise the first when the same model would be asked or parsed differently, and the second when a metric changes.
_ANSWERS, _METRICS = 1, 2

# By recipe key, the pinned hash of each further model that takes part in scoring.
ScoringModels = Mapping[str, str]


@dataclass(frozen=True)
class Identity:
    """All that decides a run's weights. A new run's id is a hash of `values`."""

    values: dict[str, Any]
    first_release: dict[str, Any]  # the same in version 0.1.0, which named the data by its files, test files too

    @property
    def stems(self) -> list[str]:
        return [value_hash(values)[:10] for values in (self.values, self.first_release)]

    def names(self, stored: dict[str, Any]) -> bool:
        return stored in (self.values, self.first_release)


def data_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that decide the prepared data, with a template file by its content."""
    identity = recipe.data_identity()
    template = identity["data"].get("chat_template")
    if template and template != "chatml":
        if not Path(template).is_file():
            raise UserError(f"data.chat_template: there is no file {template}. Name a Jinja file, or chatml.")
        identity["data"]["chat_template"] = file_hash(Path(template))
    return identity


def tokenizer_identity(recipe: Recipe, start: StartingModel) -> tuple[list[str], str | None]:
    name = recipe.model.tokenizer.name or ""
    return [start.base.commit, start.tokenizer.commit], code_identity(name) if ":" in name else None


def run_identity(recipe: Recipe, start: StartingModel, data: PreparedData) -> Identity:
    """Defaults are left out, so that a setting which a later version adds does not rename every run."""
    settings = recipe.model_dump(exclude=_NO_EFFECT_ON_WEIGHTS, exclude_defaults=True)
    settings["model"] = {key: value for key, value in settings["model"].items() if key not in _LOCATIONS}
    settings["train"] = {key: value for key, value in settings.get("train", {}).items() if key not in _BOOKKEEPING}
    if start.adapter or recipe.lora.variant == "plain":
        # A starting adapter's commit already says which it is.
        settings.get("lora", {}).pop("variant", None)
    for section, key in (("model", "class"), ("train", "optim")):
        if key in settings[section]:
            settings[section][key] = code_identity(settings[section][key])
    if recipe.train.resume_from_checkpoint:
        files = sorted(path for path in Path(recipe.train.resume_from_checkpoint).glob("*") if path.is_file())
        hashes = {file.name: remembered_hash(file, recipe) for file in files}
        settings["train"]["resume_from_checkpoint"] = value_hash(hashes)
    settings |= recipe.weights_identity()
    for section, _, key in (key.partition(".") for key in recipe.other_models()):
        settings.get(section, {}).pop(key, None)
    settings = {key: value for key, value in settings.items() if value != {}}
    sources = {"base": start.base, "adapter": start.adapter, **start.others}
    commits = {name: source.commit for name, source in sources.items() if source}
    settings |= {"method": recipe.method, "commits": commits}
    encoding = data_settings(recipe)
    encoding["data"] = {key: value for key, value in encoding["data"].items() if key not in _ROW_CHOICE}
    rows = value_hash(data.training_key, encoding | {"seed": None}, tokenizer_identity(recipe, start))
    return Identity(settings | {"data": rows}, settings | {"data": data.inputs_key})


def open_run(
    recipe: Recipe, start: StartingModel, data: PreparedData, fresh: bool = False, lineage: Lineage | None = None
) -> Run:
    """The newest run with this identity, or a new one. A fresh run gets a folder of its own and overwrites nothing."""
    identity, releases = run_identity(recipe, start, data), ReleaseLine.of(recipe)
    with locked(releases.new_run_lock, releases.name):
        releases.forget_if_emptied()
        for run in releases.all_runs():
            if _stem(run) in identity.stems and not RunInfo.stored_in(run.folder):
                # Its id says what it was made from, so its lost record can be written again.
                values = identity.values if _stem(run) == identity.stems[0] else identity.first_release
                if values is identity.values or _same_rows(run, data.inputs_key, recipe, data):
                    _write_info(run, run.id, values, start, data, lineage)
        known = [run for run in releases.runs() if _has_identity(run, identity, recipe, start, data)]
        # The first release made a run for each set of test files. Each of those keeps answering to its own.
        preferred = [run for run in known if run.info().inputs_key == data.inputs_key] or known
        stem = _stem(preferred[-1]) if known else identity.stems[0]
        if known and not fresh:
            run = [run for run in known if _stem(run) == stem][-1]
            if lineage and (info := run.info()).lineage and info.lineage != lineage:
                # The first release named the request by its files too.
                info.model_copy(update={"lineage": lineage}).save_in(run.folder)
            return run
        attempts = (releases.run(stem if number == 1 else f"{stem}-{number}") for number in range(1, 10**6))
        run = next(run for run in attempts if not run.folder.exists())
        with new_folder(run.folder) as folder:
            _write_info(Run(folder), run.id, identity.values, start, data, lineage)
            record_inputs(Run(folder), recipe, start, data)
    return run


def _write_info(
    run: Run, run_id: str, identity: dict[str, Any], start: StartingModel, data: PreparedData, lineage: Lineage | None
) -> None:
    created = datetime.fromtimestamp(run.groups_file.stat().st_mtime, UTC) if run.groups_file.exists() else None
    RunInfo(
        run_id=run_id,
        created=created or datetime.now(UTC),
        identity=identity,
        start=start,
        data=data.summary,
        inputs_key=data.inputs_key,
        prepared_name=data.folder.name,
        lineage=lineage,
        scoring_models=pinned_models(start),
    ).save_in(run.folder)


def record_inputs(run: Run, recipe: Recipe, start: StartingModel, data: PreparedData) -> None:
    """Bring a run up to date with what leaves its weights alone: other test rows or settings, or a moved model."""
    stored, identity = run.info(), run_identity(recipe, start, data).values
    info = stored.model_copy(
        update={
            "identity": identity,
            "start": start,
            "data": data.summary,
            "prepared_name": data.folder.name,
            "inputs_key": data.inputs_key,
            "prompt_defaults": data.prompt_defaults,
            "has_feed": True,
            "scoring_models": scoring_models_of(run),
        }
    )
    run.clear_up()
    for file, own in ((data.files.dropped_rows, run.dropped_rows), (data.files.trained_groups, run.groups_file)):
        if not own.is_file() or not filecmp.cmp(file, own, shallow=False):
            copy_file(file, own)
    # A release's feed is what later ones are compared with, so other test rows do not replace it.
    feed, own_feed = FeedDigest.read(data.folder / FeedDigest.file_name), FeedDigest.stored_in(run.folder)
    if own_feed is None or (own_feed != feed and not run.release_line.registry().has_released(run.id)):
        feed.save_in(run.folder)
    if info != stored:
        info.save_in(run.folder)
    run.save_recipe(recipe)


def _stem(run: Run) -> str:
    """The id without the number that `--fresh` adds."""
    return run.id.partition("-")[0]


def _has_identity(run: Run, identity: Identity, recipe: Recipe, start: StartingModel, data: PreparedData) -> bool:
    info = run.info()
    if info.identity["data"] != info.inputs_key:
        return info.identity == identity.values
    # A run of the first release, which today's code has not opened yet.
    if info.identity | {"data": data.inputs_key} != identity.first_release:
        return False
    same_files = info.inputs_key == data.inputs_key or _only_test_files_differ(run, recipe, start, data)
    return same_files and _counts(info.data) == _counts(data.summary) and _same_rows(run, info.inputs_key, recipe, data)


def _only_test_files_differ(run: Run, recipe: Recipe, start: StartingModel, data: PreparedData) -> bool:
    """False where the run left no record to tell by: of pictures, audio, a template's file or a tokenizer's code."""
    info, files = run.info(), data.training_files
    if not files or list(info.data.files.values())[: len(files)] != files:
        return False
    if info.start.tokenizer.commit != start.tokenizer.commit or tokenizer_identity(recipe, start)[1]:
        return False
    with suppress(UserError):
        return run.recipe().data_identity() == data_settings(recipe)
    return False


def _same_rows(run: Run, inputs_key: str, recipe: Recipe, data: PreparedData) -> bool:
    """A run of the first release read the same files, but a reader may have been corrected since.

    It stored no hash of its rows. They are compared by their groups, and token by token while its cache is there.
    """
    if run.groups_file.is_file() and not data.files.trained_groups.read_bytes().startswith(
        run.groups_file.read_bytes()
    ):
        return False
    theirs = prepared_files(recipe, inputs_key)
    return all(
        not theirs.table(split).is_file() or _same_tokens(theirs.table(split), data.files.table(split))
        for split in ("train", "validation")
    )


def _counts(data: DataSummary) -> tuple[Any, ...]:
    return data.rows.train, data.rows.validation, data.tokens, data.trained_tokens, data.lengths


def _same_tokens(*tables: Path) -> bool:
    import pyarrow as pa

    try:
        old, new = (pa.ipc.open_stream(pa.memory_map(str(table))).read_all() for table in tables)
    except (pa.ArrowException, OSError):
        return True  # a damaged cache is as good as none
    return old.drop_columns(["row", "order"]).equals(new.drop_columns(["row", "order", "slices"]))


def pinned_models(start: StartingModel) -> dict[str, str]:
    return {key: source.commit for key, source in start.others.items()}


def scoring_models_of(run: Run) -> dict[str, str]:
    """An older run's scores are filed under the names in its recipe. It keeps those, wherever the models move."""
    info = run.info()
    if info.scoring_models is not None:
        return info.scoring_models
    with suppress(UserError):
        return run.recipe().other_models() if info.start.others else {}
    return pinned_models(info.start)


def models_named_in_scoring(recipe: Recipe) -> dict[str, str]:
    """Those of the recipe's other models whose names are among the settings of scoring."""
    settings = recipe.scoring_identity()
    return {
        key: name
        for key, name in recipe.other_models().items()
        if key.partition(".")[2] in settings.get(key.partition(".")[0], ())
    }


def _scoring_settings(recipe: Recipe, models: ScoringModels) -> dict[str, Any]:
    settings = recipe.scoring_identity()
    for key in (key for key in models if key in models_named_in_scoring(recipe)):
        section, _, name = key.partition(".")
        settings[section][name] = models[key]
    return settings


def rows_key(recipe: Recipe, rows: PreparedRows, models: ScoringModels) -> str:
    """A hash of the test rows, or a set's, and of what a model is asked on them. No metric is part of it."""
    settings = recipe.evaluate.model_dump(exclude={*_APPLIED_TO_ANSWERS, "max_rows"}, exclude_defaults=True)
    is_set, total = isinstance(rows, PreparedSet), rows.summary.rows.test
    count = total if isinstance(rows, PreparedSet) and rows.whole else min(total, recipe.evaluate.max_rows)
    return value_hash(
        _ANSWERS, recipe.method, rows.test_key, is_set, count, settings, _scoring_settings(recipe, models)
    )


def metrics_key(
    recipe: Recipe, rows: PreparedRows, models: ScoringModels, metrics: Sequence[str], classes: Sequence[Classes | None]
) -> str:
    """A hash of the rows and of all that is applied to their answers, except the judge."""
    known = [one and [one.kind, one.field, sorted(one.counts)] for one in classes]
    code = list(map(code_identity, metrics))
    return value_hash(_METRICS, rows_key(recipe, rows, models), code, rows.slices_key, known)


def validation_key(
    recipe: Recipe, data: PreparedData, models: ScoringModels, metrics: Sequence[str], answers: str
) -> str:
    """A hash of the rows that a sweep's trials are scored on, and of how. The test rows are no part of it."""
    settings = recipe.evaluate.model_dump(exclude=_APPLIED_TO_ANSWERS, exclude_defaults=True)
    asked = [settings, _scoring_settings(recipe, models), list(map(code_identity, metrics)), answers]
    return value_hash(_ANSWERS, _METRICS, recipe.method, data.training_key, asked)


def comparable_key(recipe: Recipe, rows: PreparedRows, models: ScoringModels, metrics: Sequence[str]) -> str:
    """Equal for two runs whose values of the same metric can be compared. Slices and class names change no value."""
    own = sorted(code_identity(metric) for metric in metrics if ":" in metric)
    judge = judge_identity(recipe) if "judge" in metrics else None
    return value_hash(_METRICS, rows_key(recipe, rows, models), own, judge, rows.classes and rows.classes.field)


def first_release_scoring_key(recipe: Recipe, data: PreparedData) -> str:
    """Version 0.1.0 stored answers and metrics as one, under this."""
    settings = recipe.evaluate.model_dump(exclude={"sets"}, exclude_defaults=True)
    settings["metrics"] = [code_identity(metric) for metric in recipe.evaluate.metrics]
    return value_hash(recipe.method, data.test_key, settings, recipe.scoring_identity())


def starting_model_key(recipe: Recipe, start: StartingModel, data: PreparedData) -> str:
    named = {"base": start.base, "adapter": start.adapter, **start.others}
    sources = {name: source.commit for name, source in named.items() if source}
    model = recipe.model.model_dump(exclude={"name", "revision", "adapter", "tokenizer"}, exclude_defaults=True)
    code = code_identity(model.pop("class", ""))
    return value_hash(sources, model, code, recipe.lora.enabled, recipe.seed, folder_hash(data.processor))


def gate_identity(recipe: Recipe) -> list[Any]:
    """The gate's settings, and the code of the metrics that it decides by."""
    evaluate, deciding = recipe.evaluate, (recipe.gate.metric, *recipe.gate.floors)
    code = [code_identity(metric) for metric in evaluate.metrics if metric.rpartition(":")[2] in deciding]
    sets = {
        name: [code_identity(one.metric or ""), one.model_dump(exclude={"data", "metric"})]
        for name, one in evaluate.sets.items()
    }
    judge_decides = "judge" in (*deciding, *(one.metric for one in evaluate.sets.values()))
    later = {"slices": evaluate.slices, "sets": sets, "judge": judge_decides and judge_identity(recipe)}
    # Only where they are set, so that the first release's verdicts keep their keys.
    return [recipe.gate.model_dump(exclude_defaults=True), code, *(item for item in later.items() if item[1])]


def judge_identity(recipe: Recipe) -> dict[str, Any]:
    judge = recipe.evaluate.judge
    return judge.model_dump(exclude={"key_block"}, exclude_defaults=True) if judge else {}
