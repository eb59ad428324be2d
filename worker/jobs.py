"""What the flow and a heavy step's subprocess tell each other, through files in a folder of their own."""

from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import BeforeValidator, Field, PlainSerializer

from ..data.inputs import Files
from ..evaluation.judge import Question
from ..evaluation.plan import Role, RowsPlan, ScoringPlan
from ..evaluation.ranking import answer_metrics_for, answers_for
from ..models.references import LocalModel
from ..recipes import Recipe
from ..recipes.user_code import import_object
from ..store.files import value_hash
from ..store.identity import scoring_models_of, starting_model_key, validation_key
from ..store.prepared import PreparedData, PreparedRows, PreparedSet
from ..store.records import ModelSource, Progress, PromptDefaults, Record, Scores, StartingModel, StoredRecord, Training
from ..store.replies import ReplyCache
from ..store.runs import Run
from .entrants import Entrant, Part

JOB = "job.json"  # written by the flow
STOP = "stop"  # made by the flow to ask for a save and a stop
EVENTS = "events.jsonl"  # appended to by the main process
ALIVE = "alive"  # touched by any process as it finishes a unit of slow work
DONE = "done"  # made by the main process when the first job has succeeded
FAILURES = "failure-*.json"  # written by each process that fails
PARENT = "TUNEYARD_PARENT_PID"  # the variable that names the process which the step must not outlive


def _with_class(recipe: Recipe) -> list[Any]:
    return [f"{type(recipe).__module__}:{type(recipe).__name__}", recipe.model_dump()]


def _from_class(value: Any) -> Any:
    """Importing the class registers its method in this process too."""
    return import_object(value[0], "method").model_validate(value[1]) if isinstance(value, list) else value


class _Job(Record):
    recipe: Annotated[Recipe, PlainSerializer(_with_class), BeforeValidator(_from_class)]


class PrepareJob(_Job):
    kind: Literal["prepare"] = "prepare"
    start: StartingModel
    files: Files
    inputs_key: str


class SetsJob(_Job):
    kind: Literal["sets"] = "sets"
    processor: Path
    files: Files  # by the name of each set to prepare; an lm-eval task has none
    keys: dict[str, str]


class RunJob(_Job):
    """Work for a run, which is tried again on smaller micro-batches when it runs out of memory."""

    run: Run
    start: StartingModel
    data: PreparedData
    out_of_memory: int = 0  # how often it has


class TrainJob(RunJob):
    kind: Literal["train"] = "train"
    pause_after: float | None = None  # a share of the steps


class ValidateJob(RunJob):
    """Scores a sweep's trial on the validation rows, once it has taken `share` of its steps."""

    kind: Literal["validate"] = "validate"
    metric: str
    share: float

    @property
    def starting_key(self) -> str:
        rows = validation_key(self.recipe, self.data, scoring_models_of(self.run), [], "none")
        return value_hash(rows, starting_model_key(self.recipe, self.start, self.data))

    @property
    def paused_key(self) -> str:
        return value_hash(self._rows_key(), self.share)

    def final_key(self, training: Training) -> str:
        return value_hash(self._rows_key(), training.model_hash)

    def _rows_key(self) -> str:
        asked = answer_metrics_for(self.recipe, self.metric), answers_for(self.recipe, self.metric)
        return validation_key(self.recipe, self.data, scoring_models_of(self.run), *asked)


class ScoringJob(RunJob):
    """Work on the files of a plan: for each model and each part, the answers and then the scores."""

    plan: ScoringPlan
    sets: dict[str, PreparedSet] = Field(default_factory=dict)

    def owner(self, role: Role) -> Run | None:
        """The run whose model has this role; None for the starting model."""
        ids = {"trained model": self.run.id, "current release": self.plan.release_id, "best release": self.plan.best_id}
        return self.run.release_line.run(run_id) if (run_id := ids.get(role)) else None

    def rows(self, part: RowsPlan) -> PreparedRows:
        return self.data if part.set_name is None else self.sets[part.set_name]

    def key(self, stage_key: str, role: Role) -> str:
        owner = self.owner(role)
        return self.plan.key(stage_key, owner.finished_training().model_hash if owner else None)

    def answers(self, part: RowsPlan, role: Role) -> Scores | None:
        keys = (self.key(key, role) for key in part.answers_keys)
        return self.run.scores(next((key for key in keys if self._obtain(key, part)), None))

    def without_metrics(self) -> list[tuple[RowsPlan, Role]]:
        """By model, in the order of scoring."""
        cells = [(part, role) for role in self.plan.roles for part in self.plan.parts]
        return [(part, role) for part, role in cells if not self._obtain(self.key(part.metrics_key, role), part)]

    def unanswered(self) -> dict[Role, list[RowsPlan]]:
        """What each model must be loaded for."""
        missing: dict[Role, list[RowsPlan]] = {role: [] for role in self.plan.roles}
        for part, role in self.without_metrics():
            if self.answers(part, role) is None:
                # Some methods measure a model against the starting model.
                if part not in missing["starting model"] and self.answers(part, "starting model") is None:
                    missing["starting model"].append(part)
                missing[role] += [] if part in missing[role] else [part]
        return {role: parts for role, parts in missing.items() if parts}

    def _obtain(self, key: str, part: RowsPlan) -> bool:
        return self.run.obtain_scores(key, self.rows(part).test_tokens)


class EvaluateJob(ScoringJob):
    kind: Literal["evaluate"] = "evaluate"


class MetricsJob(ScoringJob):
    kind: Literal["metrics"] = "metrics"


class FitJob(_Job):
    kind: Literal["fit"] = "fit"
    start: StartingModel  # its weights need not be here
    processes: int  # on each machine
    machines: int
    sharded: bool  # as asked for
    out: Path


class Fit(StoredRecord):
    """What a FitJob finds."""

    sharded: bool
    shortage: str | None  # why the model cannot be trained here
    on_gpu: bool | None = None  # which kind of device was measured, if any was


class ExportJob(_Job):
    kind: Literal["export"] = "export"
    base: ModelSource
    model: Path
    out: Path


class GGUFSourceJob(_Job):
    kind: Literal["gguf_source"] = "gguf_source"
    start: StartingModel
    model: Path
    out: Path  # for the merged model; what is expected of the file goes beside it
    defaults: PromptDefaults
    data: PreparedData | None
    needs_answers: bool


class ExportMetricsJob(_Job):
    kind: Literal["export_metrics"] = "export_metrics"
    data: PreparedData
    files: list[Path]  # of answers, which gain their metrics in place


class JudgeJob(_Job):
    kind: Literal["judge"] = "judge"
    model: LocalModel
    questions: list[Question]
    replies: ReplyCache  # where they go


class AskJob(_Job):
    kind: Literal["ask"] = "ask"
    entrant: Entrant
    parts: list[Part]


class ComparisonMetricsJob(_Job):
    kind: Literal["comparison_metrics"] = "comparison_metrics"
    entrants: list[Entrant]
    parts: list[Part]


# The module that does a job has the name of its kind.
Job = Annotated[
    PrepareJob
    | SetsJob
    | FitJob
    | TrainJob
    | ValidateJob
    | EvaluateJob
    | JudgeJob
    | AskJob
    | ComparisonMetricsJob
    | ExportJob
    | GGUFSourceJob
    | ExportMetricsJob
    | MetricsJob,
    Field(discriminator="kind"),
]


class Assignment(Record):
    """Later jobs save the imports of a new process. If one of them fails, the first has still succeeded."""

    jobs: list[Job]
    processes: int = 1


class Channel(Protocol):
    """A job's connection to whoever started it."""

    def progress(self, progress: Progress) -> None: ...

    def stop_requested(self) -> bool: ...


class SilentChannel:
    """For a job that runs in the command's own process."""

    def progress(self, progress: Progress) -> None:
        pass

    def stop_requested(self) -> bool:
        return False


class Event(Record):
    """A line for the log, or progress."""

    level: int = 0
    message: str = ""
    progress: Progress | None = None


class Failure(Record):
    kind: str  # the name of a class in errors.py
    message: str
