"""The step in which a local model replies to a judge's questions."""

from ..methods.chat.local_judge import LocalJudge
from ..models.devices import join_processes
from ..models.memory import scoring_tokens
from ..store.records import Progress
from .jobs import Channel, JudgeJob

_QUESTIONS_AT_ONCE = 32  # a kill loses no more


def run(job: JudgeJob, channel: Channel) -> None:
    state = join_processes()
    judge = LocalJudge(job.model, scoring_tokens(job.recipe), job.recipe.compute.share_prefixes is not False)
    mine = job.questions[state.process_index :: state.num_processes]
    for first in range(0, len(mine), _QUESTIONS_AT_ONCE):
        channel.progress(Progress(label="Judging answers", done=first, total=len(mine)))
        questions = mine[first : first + _QUESTIONS_AT_ONCE]
        for index, reply in judge.ask(questions):
            job.replies.put(questions[index].messages, reply)
    state.wait_for_everyone()
