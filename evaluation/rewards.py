"""GRPO's rewards: finds the functions that a recipe names, calls them on answers, and adds them up."""

import copy
import inspect
import json
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..data.chat.messages import Message
from ..errors import UserError
from ..recipes import GRPORecipe, Recipe
from ..recipes.grpo import REWARD
from ..recipes.mistakes import nearest
from ..recipes.reward_models import NamedRewardModel
from ..recipes.user_code import import_object
from ..store.records import RowScore
from .answers import Answered, final_messages, final_texts, question_of
from .built_in import BUILT_IN
from .metrics import COLUMNS, JUDGE, Metric, RewardModel, load_metrics
from .user_calls import TimedOut, call_in_time

_KEY = "grpo.rewards"
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}
_ADVICE = (
    "Checkpoints are kept. If the cause lies outside its code, run again to resume. An edited reward starts a new run, "
    "which train.resume_from_checkpoint can start from this one's last checkpoint."
)


@dataclass
class Context:
    """What TRL gives a reward beside the rows. Outside training, there is no step and nothing is logged."""

    trainer_state: Any = field(default_factory=lambda: SimpleNamespace(global_step=0, max_steps=1, epoch=0.0))
    log_metric: Callable[[str, float], None] = lambda name, value: None
    log_extra: Callable[[str, list[Any]], None] = lambda column, values: None


class Rewards:
    """All but the judge's part, which `add_grade` adds."""

    def __init__(self, recipe: GRPORecipe, advice: str = _ADVICE) -> None:
        """`advice` ends the message about a reward that failed."""
        self._advice = advice
        self._seconds = recipe.grpo.timeout
        self._has_tools = bool(recipe.grpo.tools)
        self.weights = {reward_name(entry): weight for entry, weight in recipe.grpo.weights.items()}
        self._files = {reward_name(entry): entry.rpartition(":")[0] for entry in recipe.grpo.rewards}
        self._metrics: dict[str, Metric] = {}
        self._of_trl: dict[str, Callable[..., Any]] = {}
        self._want_turns: set[str] = set()
        for entry in recipe.grpo.rewards:
            name = reward_name(entry)
            is_code = ":" in entry and not NamedRewardModel.in_text(entry)
            if is_code and _has_trls_signature(function := import_object(entry, _KEY), entry):
                self._of_trl[name] = function
            elif ":" in entry or entry in BUILT_IN:
                (self._metrics[name],) = load_metrics([entry], key=_KEY)
            if name in self._metrics and self._metrics[name].lower_is_better and self.weights[name] > 0:
                raise UserError(
                    f"{_KEY}: lower is better for {name}. Give it a negative weight in grpo.reward_weights."
                )

    def load_models(self) -> None:
        """Loading a model seeds the random state, so a trainer has it done before its first step."""
        for metric in self._metrics.values():
            if isinstance(metric, RewardModel):
                metric.function()

    def check_rows(self, rows: Any) -> None:
        """Refuse prepared training rows of which none has what the rewards need."""
        if rows.data.column("reference").null_count == len(rows) and all(
            name in self._metrics and self._metrics[name].needs_reference for name in self.weights
        ):
            raise UserError(
                f"{_KEY}: {' and '.join(self.weights)} needs a reference answer, and no row has one. Name its column, "
                "as in data.columns: {completion: answer}, or choose another reward."
            )
        # A row without a column gives None, with which a misspelt name would just make every answer wrong.
        absent = {key: name for name, function in self._of_trl.items() for key in _columns_needed(function)}
        present: set[str] = set()
        for content in rows.data.column("content"):
            present |= json.loads(content.as_py()).get(COLUMNS, {}).keys() - {"prompt"}
            if not (absent := {key: name for key, name in absent.items() if key not in present}):
                return
        for key, name in absent.items():
            raise UserError(
                f'{_KEY}: {name} asks for "{key}", and no row has a value for it.{nearest(key, sorted(present))} '
                "Name the parameter after a column. The dialogue comes as prompts, completions and reference."
            )

    def add_to(self, answers: Sequence[Answered], context: Context | None = None) -> None:
        """Put each reward, and their weighted sum, among the answers' values. None leaves a reward out."""
        complete = True
        for name, metric in self._metrics.items():
            if isinstance(metric, RewardModel):
                for value, (score, _) in zip(metric.scores(answers), answers, strict=True):
                    self._keep(name, value, score)
                continue
            for score, content in answers:
                if score.reference or not metric.needs_reference:
                    self._keep(name, self._as_a_metric(name, score, content), score)
        for name, function in self._of_trl.items() if answers else ():
            # An endpoint's answers come without their tokens.
            if "completion_ids" in _parameters(function) and any(score.answer_ids is None for score, _ in answers):
                complete = False
                continue
            for value, (score, _) in zip(self._as_trl_does(name, answers, context or Context()), answers, strict=True):
                self._keep(name, value, score)
        for score, _ in answers if complete else ():
            parts = [weight * score.values[name] for name, weight in self.weights.items() if name in score.values]
            if parts or JUDGE in self.weights:
                score.values[REWARD] = math.fsum(parts)

    def _as_trl_does(self, name: str, answers: Sequence[Answered], context: Context) -> list[Any]:
        """TRL passes texts where the file's prompts are texts, and lists of turns where they are lists.

        Its users often turn texts into turns in their script, so a function that reads a text as turns gets turns.
        """
        function, scores = self._of_trl[name], [score for score, _ in answers]
        has_texts = not self._has_tools and all("prompt" in content.get(COLUMNS, ()) for _, content in answers)

        def on_either() -> Any:
            if has_texts and name not in self._want_turns:
                try:
                    return call_in_time(self._seconds, function, **_trl_arguments(function, answers, context, False))
                except (TypeError, AttributeError, IndexError):
                    if not self._reads_turns(function, _trl_arguments(function, answers, Context(), False)):
                        raise
                    self._want_turns.add(name)
            return call_in_time(self._seconds, function, **_trl_arguments(function, answers, context, True))

        try:
            values = on_either()
            values = values.tolist() if hasattr(values, "tolist") else values
        except (Exception, SystemExit, TimedOut) as error:
            present = {key for _, row in answers for key in row.get(COLUMNS, ())}
            absent = [key for key in _columns_needed(function) if key not in present]
            hint = f' These rows have no column "{absent[0]}".' if absent else ""
            if self._has_tools and isinstance(error, TypeError | AttributeError):
                hint += " With grpo.tools, each completion is a list of turns."
            raise self._failure(name, scores, self._cause(error, name), hint) from error
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            raise self._failure(name, scores, f"it returned {values!r:.60}", " It must return a value for each answer.")
        return list(values)

    def _reads_turns(self, function: Callable[..., Any], texts: dict[str, Any]) -> bool:
        """With turns, a function that has a fault of its own might raise nothing, and give every answer 0."""
        if "completions" in texts:
            texts["completions"] = [text or " " for text in texts["completions"]]  # or it has no first turn
        try:
            call_in_time(self._seconds, function, **texts)
        except AttributeError as error:
            return isinstance(error.obj, str) and error.name in (*dir(dict), *dir(list))
        except (TypeError, IndexError) as error:
            return str(error).startswith(("string indices", 'can only concatenate str (not "list")'))
        return False

    def _as_a_metric(self, name: str, score: RowScore, content: dict[str, Any]) -> Any:
        metric = self._metrics[name]
        try:
            return call_in_time(self._seconds, metric.call, *metric.arguments(score, content))
        except (Exception, SystemExit, TimedOut) as error:
            raise self._failure(name, [score], self._cause(error, name)) from error

    def _keep(self, name: str, value: Any, score: RowScore) -> None:
        if value is None:
            return
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            hint = " It must return a finite number, or None where it does not apply."
            raise self._failure(name, [score], f"it returned {value!r:.60}", hint)
        score.values[name] = number

    def _cause(self, error: BaseException, name: str) -> str:
        if isinstance(error, TimedOut):
            return f"it gave no result in {self._seconds:g} seconds, which is grpo.timeout"
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._files[name]]
        where = f", in line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
        return f"{type(error).__name__}: {error}{where}"

    def _failure(self, name: str, scores: list[RowScore], cause: str, hint: str = "") -> UserError:
        which = "the answer" if len(scores) == 1 else f"{len(scores):,} answers, such as"
        return UserError(
            f"{_KEY}: {name} failed on {which} {(scores[0].answer or '')[:80]!r} ({cause}).{hint} {self._advice}"
        )


def reward_name(entry: str) -> str:
    """Under which an entry of `grpo.rewards` is scored. The sum and the built-in judge have the plain names."""
    name = entry.rpartition(":")[2]
    return f"own_{name}" if name in (REWARD, JUDGE) and entry != JUDGE else name


def add_grade(recipe: Recipe, score: RowScore, grade: float) -> None:
    """Keep the judge's score, and add its part to the reward."""
    score.values[JUDGE] = grade
    if isinstance(recipe, GRPORecipe) and REWARD in score.values:
        score.values[REWARD] += recipe.grpo.weights.get(JUDGE, 0.0) * grade


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _required(function: Callable[..., Any]) -> list[str]:
    named = (one for one in _parameters(function).values() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))
    return [one.name for one in named if one.default is one.empty]


def _columns_needed(function: Callable[..., Any]) -> list[str]:
    given = (*_TRL_ARGUMENTS, *vars(Context()), "reference", "solution")
    return [name for name in _required(function) if name not in given]


def _has_trls_signature(function: Any, entry: str) -> bool:
    if not callable(function):
        raise UserError(f"{_KEY}: {entry} is no function. Name one.")
    parameters = _parameters(function)
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return bool(_TRL_ARGUMENTS & parameters.keys()) or (takes_any and not _required(function))


def _trl_arguments(
    function: Callable[..., Any], answers: Sequence[Answered], context: Context, as_turns: bool
) -> dict[str, Any]:
    """Copies, so that a function which changes its arguments changes nothing for the next."""
    rows = [content.get(COLUMNS, {}) for _, content in answers]
    references = [final_texts(score)[1] if score.reference else None for score, _ in answers]
    given: dict[str, Any] = {name: [None] * len(rows) for name in _required(function)}
    given |= {"reference": references, "solution": references}  # TRL's own rewards ask for the second
    given |= {key: [row.get(key) for row in rows] for key in {key for row in rows for key in row} - {"prompt"}}
    given["prompts"] = [question_of(content) if as_turns else content[COLUMNS]["prompt"] for _, content in answers]
    given["completions"] = [_turns(score) if as_turns else score.answer for score, _ in answers]
    given["completion_ids"] = [score.answer_ids for score, _ in answers]
    given, parameters = copy.deepcopy(given) | vars(context), _parameters(function)
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in given.items() if takes_any or name in parameters}


def _turns(score: RowScore) -> list[Message]:
    """Reasoning stays in the text, where TRL's own rewards look for it."""
    parsed = final_messages(score)[0]
    last = parsed if "tool_calls" in parsed else {"role": "assistant", "content": score.answer}
    return [*(score.earlier_turns or ()), last]
