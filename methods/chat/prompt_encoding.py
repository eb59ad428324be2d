"""Encodes a prompt whose answer may not exist yet, for the methods that sample their own."""

from typing import Any

from ...data.chat.messages import Message
from ...data.chat.template import Dialogue
from ...data.chat.tokens import TokenSequence, dialogue_tokens, limited_ids, prompt_too_long
from .encoding import SequenceEncoder


def prompt_sequence(
    encoder: SequenceEncoder, dialogue: Dialogue, is_answered: bool
) -> tuple[TokenSequence, str | None, tuple[str, ...]]:
    """A sequence whose one span is the answer, and may be empty; the answer as the template writes it; and warnings."""
    tokenizer, max_length = encoder.tokenizer, encoder.max_length
    if is_answered:
        turn = encoder.template.turn(dialogue)
        tokens = dialogue_tokens(tokenizer, dialogue.messages, lambda turns: turn, max_length)
        return tokens.sequences[0], turn.answer, tokens.warnings
    text, warnings = encoder.template.prompt(dialogue)
    ids = limited_ids(tokenizer, text, max_length)
    if len(ids) >= max_length:
        raise prompt_too_long(f"{len(ids):,} or more", max_length)
    return TokenSequence(ids, [(len(ids), len(ids))]), None, warnings


def prompt_ids(record: dict[str, Any]) -> list[int]:
    return record["ids"][0][: record["spans"][0][0][0]]


def as_context(turn: Message) -> Message:
    return turn | {"weight": 0} if turn["role"] == "assistant" else turn
