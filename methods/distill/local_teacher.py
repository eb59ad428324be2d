"""A teacher that is a model in this process."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import token_ids
from ...evaluation.heartbeat import beat
from ...integrations.chat_endpoint import Rejected, Reply
from ...models.cpu.layers import speed_up_layers
from ...models.devices import compute_dtype, current_device
from ...models.generation import generate
from ...models.loading import META
from ...models.references import LocalModel
from ...models.sharding import shard_count
from ...recipes import DistillRecipe
from .. import encoding
from ..chat.prompt_encoding import as_context
from ..loading import base_model, local_model


class LocalTeacher:
    """Its tokenizer is read at once, and its weights when they are first needed."""

    def __init__(self, recipe: DistillRecipe, source: LocalModel) -> None:
        self._recipe, self._source, own = recipe, source, source.recipe
        if source.trained:
            self.tokenizer = encoding(own.method).load_processor(source.trained, own)
        else:
            # A dialogue among the rows is what has the chat template set up.
            rows = [{"prompt": [{"role": "user", "content": "Hello"}]}]
            self.tokenizer, _ = encoding(own.method).build_processor(own, source.start, lambda: iter(rows))
        self.template = ChatTemplate(self.tokenizer)

    @cached_property
    def model(self) -> Any:
        """Under FSDP, every rank must ask for it."""
        # A run may come from another kind of device.
        how = {"dtype": compute_dtype(self._recipe.model, current_device()), "attention": None}
        model, _ = local_model(self._source, [{"prompt": []}], sharded=shard_count() > 1, **how)
        speed_up_layers(model.requires_grad_(False))
        return model

    def without_weights(self) -> tuple[Any, str]:
        """Its shapes, and its quantisation."""
        own = self._source.recipe
        model = base_model(own, self._source.start.base.path, self.tokenizer, device=META)
        return model.requires_grad_(False), own.model.quantization

    def mismatch(self, student: Any) -> str | None:
        """Why a student with this tokenizer cannot learn the teacher's distribution."""
        if self.tokenizer.get_vocab() != student.get_vocab():
            return "has another vocabulary"
        if self.template.endings.answer != ChatTemplate(student).endings.answer:
            return "ends its answers with another token"
        return None

    def prompt_ids(self, question: dict[str, Any]) -> list[int]:
        return token_ids(self.tokenizer, self._prompt(question))

    def answer(self, questions: Sequence[dict[str, Any]], budget: int) -> list[Reply | Rejected]:
        """Greedy answers, as an endpoint gives them. Under FSDP, the caller keeps the ranks in lockstep."""
        prompts, context = list(map(self._prompt, questions)), self.tokenizer.model_max_length
        fitting = {at: ids for at, text in enumerate(prompts) if len(ids := token_ids(self.tokenizer, text)) < context}
        limit, shares = self._recipe.distill.max_new_tokens, self._recipe.compute.share_prefixes is not False
        answers = generate(self.model, self.tokenizer, [*fitting.values()], limit, budget, shares, _beat)
        replies: list[Reply | Rejected] = [Rejected(f"The teacher takes only {context:,} tokens.")] * len(questions)
        for at, one in zip(fitting, answers, strict=True):
            replies[at] = Reply(message=self._turn(prompts[at], one.text, questions[at]), stopped=one.stopped)
        return replies

    def _prompt(self, question: dict[str, Any]) -> str:
        return self.template.prompt(self.template.dialogue(list(map(as_context, question["prompt"])), question))[0]

    def _turn(self, prompt: str, text: str, question: dict[str, Any]) -> dict[str, Any]:
        """The student's template writes calls and reasoning in its own way."""
        parsed = self.template.parse(prompt, text, question.get("tools")) or {}
        if not ("reasoning_content" in parsed or ("tool_calls" in parsed and "tools" in question)):
            parsed = {"content": text}
        return parsed | {"role": "assistant", "content": self.template.without_closing(parsed["content"])}


def _beat(done: int, total: int) -> None:
    beat()
