"""The judge as a reward, inside the processes that train."""

from collections.abc import Sequence
from functools import partial

from ...evaluation.answers import Answered, full_prompt
from ...evaluation.grading import for_judge
from ...evaluation.heartbeat import beat
from ...evaluation.judge import Ask, case_of, judge_rows
from ...evaluation.rewards import add_grade
from ...integrations.chat_endpoint import ChatClient
from ...recipes import Recipe
from ...store.records import Scores
from ...store.replies import ReplyCache
from ..chat import judges
from ..chat.local_judge import LocalJudge


class Judge:
    """Its replies are cached, so the steps that a crash undid get the same grades again."""

    def __init__(self, recipe: Recipe, budget: int) -> None:
        self._recipe, self._settings = recipe, judges.judge_settings(recipe)
        self._ask: Ask
        if self._settings.base_url:
            client = ChatClient(endpoint := judges.judge_endpoint(self._settings))
            structured = judges.is_structured(client, self._settings.rubric)
            self._ask = partial(judges.ask_endpoint, client, structured, lambda done, total: beat())
            self._replies, self._advice = ReplyCache.of(recipe, endpoint.identity), judges.ENDPOINT_ADVICE
        else:
            model = judges.local_judge(recipe, self._settings, None, weights=True)
            self._ask = LocalJudge(model, budget, recipe.compute.share_prefixes is not False).ask
            self._replies, self._advice = ReplyCache.of(recipe, model.identity), judges.LOCAL_ADVICE

    def add_to(self, answers: Sequence[Answered]) -> None:
        rows = [score.model_copy(update={"full_prompt": full_prompt(content)}) for score, content in answers]
        cases = [case_of(row) for row in for_judge(Scores(metrics={}, rows=rows))]
        grades = judge_rows(cases, self._settings.rubric, self._ask, self._replies, self._advice)
        for (score, _), grade in zip(answers, grades, strict=True):
            add_grade(self._recipe, score, grade)
