"""A judge that is a model in this process."""

from collections.abc import Iterator, Sequence

from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import token_ids
from ...errors import UserError
from ...evaluation.judge import Question
from ...models.cpu.layers import speed_up_layers
from ...models.generation import generate
from ...models.references import LocalModel
from ..loading import local_model

_GRADE_TOKENS = 8  # enough to tell "4 out of 5" from "4 out of 10"


class LocalJudge:
    def __init__(self, model: LocalModel, budget: int, share_prefixes: bool = True) -> None:
        self._shares = share_prefixes
        self._model, self._tokenizer = local_model(model)
        self._template, self._budget = ChatTemplate(self._tokenizer), budget
        speed_up_layers(self._model)

    def ask(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        """The reply is begun for the model, up to the grade: a small one would not keep to the form."""
        template, tokenizer, prompts = self._template, self._tokenizer, []
        no_thinking = dict.fromkeys(template.arguments_read & {"enable_thinking", "thinking"}, False)
        for question in questions:
            dialogue = template.dialogue(list(question.messages), {"chat_template_kwargs": no_thinking})
            prompts.append(token_ids(tokenizer, template.prompt(dialogue)[0] + question.reply_opening))
        if (longest := max(map(len, prompts))) + _GRADE_TOKENS > tokenizer.model_max_length:
            raise UserError(
                f"evaluate.judge.model takes {tokenizer.model_max_length:,} tokens, and a row with its answer and the "
                f"rubric has {longest:,}. Choose a judge with a longer context. The work so far is kept."
            )
        answers = generate(self._model, tokenizer, prompts, _GRADE_TOKENS, self._budget, self._shares)
        return enumerate(one.reply_opening + answer.text for one, answer in zip(questions, answers, strict=True))
