"""The answers that a teacher writes for a run's rows, and which of them the student is trained on."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from ...data.chat.messages import Message
from ...errors import BadRow, UserError
from ...evaluation.heartbeat import beat
from ...integrations.chat_endpoint import Rejected, Reply
from ...recipes import DistillRecipe
from ...recipes.distill import TEACHER
from ...store.files import value_hash, write_text
from ...store.records import Progress
from ...training.order import StepLoader, total_steps
from ...training.setup import TrainingSetup
from .encoding import DistillEncoder
from .filtering import passes_filter, refuse_filter_of_references
from .replies import Outcome, replies_to
from .teacher import Teacher

logger = logging.getLogger(__name__)

_CUT_OFF, _FILTERED = "cut off at distill.max_new_tokens", "below distill.filter_floor"


def written_answers(setup: TrainingSetup[DistillRecipe], teacher: Teacher) -> dict[str, Message]:
    """By the hash of a record's `content`, for the rows that have one. Every rank calls this before training.

    The run keeps them, so that it resumes with the same answers whatever has become of the cache.
    """
    state, file = PartialState(), setup.run.teacher_answers
    text = file.read_text(encoding="utf-8") if state.is_main_process and file.is_file() else ""
    lines = broadcast_object_list([list(map(json.loads, text.splitlines()))])[0]
    if not lines:
        lines = _ask(setup, teacher)
        if state.is_main_process:
            write_text(file, "".join(json.dumps(line) + "\n" for line in lines))
    return {line["row"]: line["answer"] for line in lines if not line["left_out"]}


def _ask(setup: TrainingSetup[DistillRecipe], teacher: Teacher) -> list[dict[str, Any]]:
    recipe, state = setup.recipe, PartialState()
    trained = dict.fromkeys(_trained_rows(setup))
    held_out = dict.fromkeys(record["content"] for record in setup.validation_rows)
    contents = {text: json.loads(text) for text in trained | held_out}
    if not any("messages" in content for content in contents.values()):
        refuse_filter_of_references(recipe)
    asked = {text: teacher.question(content) for text, content in contents.items()}
    distinct = list({value_hash(one): one for one in asked.values()}.values())
    mine = distinct[state.process_index :: state.num_processes]

    def progress(done: int, total: int) -> None:
        setup.progress(Progress(label="Asking the teacher", done=done, total=total))

    own = zip(map(value_hash, mine), replies_to(recipe, teacher, mine, progress), strict=True)
    replies: dict[str, Outcome] = dict(gather_object(list(own)))
    lines = []
    if state.is_main_process:
        encoder = DistillEncoder(recipe, setup.processor)
        fit = []
        for text, content in contents.items():
            reply = replies[value_hash(asked[text])]
            answer, left_out = reply.message if isinstance(reply, Reply) else None, _unfit(encoder, content, reply)
            lines.append({"row": value_hash(text), **asked[text], "answer": answer, "left_out": left_out})
            fit += [] if left_out else [(lines[-1], content)]
            beat()
        passing = passes_filter(recipe, [(line["answer"], content) for line, content in fit])
        for (line, _), passes in zip(fit, passing, strict=True):
            line["left_out"] = None if passes else _FILTERED
        _say_what_is_left_out(lines[: len(trained)], lines[len(trained) :])
    return broadcast_object_list([lines])[0]


def _trained_rows(setup: TrainingSetup[DistillRecipe]) -> Iterator[str]:
    """A run of less than an epoch does not pay for the rows that it never sees."""
    steps = total_steps(setup.recipe.train, len(setup.train_rows))
    for rows in islice(StepLoader(setup.train_rows, setup.recipe), steps):
        yield from (record["content"] for record in rows)


def _unfit(encoder: DistillEncoder, content: dict[str, Any], reply: Outcome) -> str | None:
    if isinstance(reply, Rejected):
        return f"refused: {str(reply).rstrip('.')}"
    if not reply.stopped:
        return _CUT_OFF
    try:
        encoder.sequence(content, reply.message)
    except BadRow as problem:
        return problem.reason
    return None


def _say_what_is_left_out(trained: list[dict[str, Any]], validation: list[dict[str, Any]]) -> None:
    reasons = Counter(line["left_out"] for line in trained if line["left_out"])
    kept, listing = len(trained) - reasons.total(), ", ".join(f"{n:,} {why}" for why, n in reasons.most_common(3))
    if not kept:
        raise UserError(f"{TEACHER}: none of its answers can be trained on ({listing}). Fix that, and run again.")
    level = logging.WARNING if reasons.keys() - {_FILTERED} or 2 * kept < len(trained) else logging.INFO
    left_out = f" Left out: {listing}. See teacher_answers.jsonl in the run's folder." if reasons else ""
    logger.log(level, "%s", f"Training on {kept:,} of the teacher's {len(trained):,} answers.{left_out}")
    if validation and all(line["left_out"] for line in validation):
        logger.warning("No validation row has an answer, so the last step's weights are kept.")
