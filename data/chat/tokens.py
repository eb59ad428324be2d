"""Turns rendered turns into token ids, with the spans that carry loss."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from ...errors import BadRow, UnusableRow, UserError
from ...store.records import RowText
from .messages import Message, is_trained, text_of
from .template import Turn

# A text of up to this many characters is tokenised whole. A tokenizer takes over 100 bytes for each character.
_SHORT_TEXT = 50_000
# The tokens just before a cut in the text may differ from those of the whole text. This many are not trusted.
_MARGIN = 1_000
_BLOCKS_COUNTED = 8  # of a text that is cut, each of _SHORT_TEXT characters
# With fewer answers than this, rendering every prompt whole costs no more than the short cut.
_MANY_ANSWERS = 6

TurnOf = Callable[[list[Message]], Turn]  # the last of these turns, behind the others


@dataclass
class TokenSequence:
    ids: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)  # [start, end) of each run of labels
    lost: int = field(default=0, compare=False, kw_only=True)  # about how many tokens after its end were cut

    @property
    def trained_tokens(self) -> int:
        return sum(end - start for start, end in self.spans)


def token_ids(tokenizer: Any, text: str) -> list[int]:
    """A template writes its own BOS, so the tokenizer adds none."""
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def enough_text(tokenizer: Any, text: str, limit: int, from_end: bool = False) -> str:
    """The whole text, or a start of it that is long enough to give the same first `limit` tokens and more."""
    size = max(_SHORT_TEXT, 4 * (limit + _MARGIN))
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        if len(token_ids(tokenizer, part)) > limit + _MARGIN:
            return part
        size *= 2
    return text


def about_token_count(tokenizer: Any, text: str) -> int:
    """In little memory and time, however long the text is. Some blocks of a very long one stand for the rest."""
    starts = range(0, len(text), _SHORT_TEXT)
    blocks = [text[start : start + _SHORT_TEXT] for start in starts[:: (len(starts) - 1) // _BLOCKS_COUNTED + 1 or 1]]
    return round(sum(len(token_ids(tokenizer, block)) for block in blocks) * len(text) / max(sum(map(len, blocks)), 1))


def token_count(count: int, whole: bool) -> str:
    return f"{count:,}" if whole else f"{count:,} or more"


def limited_ids(tokenizer: Any, text: str, limit: int) -> list[int]:
    """All ids of a text, or more than `limit` of them."""
    return token_ids(tokenizer, enough_text(tokenizer, text, limit))


def _answer_ids(tokenizer: Any, turn: Turn, prompt: list[int]) -> list[int]:
    """The ids of the answer and its stop token."""
    stop = [tokenizer.convert_tokens_to_ids(turn.stop)]
    # Where a token spans the end of the prompt, the answer is tokenised behind something that it cannot merge with.
    # On its own, some tokenizers would put a space before it.
    for before in (turn.prompt, "\n", turn.stop):
        head = prompt if before is turn.prompt else token_ids(tokenizer, before)
        whole = token_ids(tokenizer, before + turn.answer)
        if whole[: len(head)] == head:
            return whole[len(head) :] + stop
    return token_ids(tokenizer, turn.answer) + stop


@dataclass
class DialogueTokens:
    sequences: list[TokenSequence] = field(default_factory=list)
    cut: str | None = None  # what was cut
    warnings: tuple[str, ...] = ()


def dialogue_tokens(tokenizer: Any, messages: list[Message], turn_of: TurnOf, max_length: int) -> DialogueTokens:
    """The sequences that train every answer that starts within the limit. Later ones are not rendered.

    A turn extends the sequence before it when its prompt begins with that sequence. Otherwise, as with a template
    that rewrites earlier turns, it starts a new one. An answer that opens the dialogue has no context and is skipped.
    """
    answers = [index for index, message in enumerate(messages) if index and is_trained(message)]
    is_long, full = len(answers) >= _MANY_ANSWERS, False
    result = _spliced_turns(tokenizer, messages, answers, turn_of, max_length) if is_long else DialogueTokens()
    sequences = result.sequences
    done = sum(len(sequence.spans) for sequence in sequences)
    last, lost = answers[done - 1] if done else 0, 0  # the last answer that is trained, and the tokens cut from answers
    for number, (previous, index) in list(enumerate(pairwise([0, *answers]), 1))[done:]:
        # A prompt gets shorter only at a question, where a template may drop the reasoning of a tool loop.
        if full and not _has_question(messages[previous:index]):
            continue
        turn = turn_of(messages[: index + 1])
        result.warnings = tuple(dict.fromkeys(result.warnings + turn.warnings))
        seen = enough_text(tokenizer, turn.prompt, max_length)
        prompt = token_ids(tokenizer, seen)
        if full := len(prompt) >= max_length:
            if number == 1:
                raise prompt_too_long(token_count(len(prompt), seen == turn.prompt), max_length)
            result.cut = result.cut or f"answer {number} starts past the limit of {max_length:,} tokens"
            if messages[index - 1]["role"] == "user":
                break
            continue
        text = enough_text(tokenizer, turn.answer, max_length)
        ids = prompt + _answer_ids(tokenizer, Turn(turn.prompt, text, turn.stop), prompt)
        if len(ids) > max_length and not result.cut:
            end = token_count(len(ids), text == turn.answer)
            result.cut = f"answer {number} ends at token {end}, past the limit of {max_length:,}"
        if not sequences or prompt[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(TokenSequence())
        sequences[-1].ids = ids[:max_length]
        sequences[-1].spans.append((max(len(prompt), 1), len(sequences[-1].ids)))
        lost += max(len(ids) - max_length, 0) + about_token_count(tokenizer, turn.answer[len(text) :])
        last = index
    if result.cut:
        sequences[-1].lost = lost + about_token_count(tokenizer, "\n".join(map(_all_text, messages[last + 1 :])))
    return result


def _all_text(message: Message) -> str:
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    return text_of(message) + (json.dumps(calls, ensure_ascii=False, default=str) if calls else "")


def _spliced_turns(
    tokenizer: Any, messages: list[Message], answers: list[int], turn_of: TurnOf, max_length: int
) -> DialogueTokens:
    """A short cut for a long dialogue: its first answers, as long as they fit whole. Empty if it does not apply.

    Each answer is rendered behind a few turns only. Whatever it changes at the end of that short dialogue is changed
    at the end of the long one. The result counts only if the last answer's real rendering gives exactly its tokens.
    """
    result, sequence, answer, last = DialogueTokens(), TokenSequence(), list[int](), 0
    try:
        for index, before, turn in _short_turns(messages, answers, turn_of):
            start = _shared_turns(before, turn)
            turn = replace(turn, prompt=turn.prompt[start:])
            if any(enough_text(tokenizer, text, max_length) != text for text in (turn.prompt, turn.answer)):
                break
            old, new = token_ids(tokenizer, before.prompt[start:]) + answer, token_ids(tokenizer, turn.prompt)
            same = next(
                (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
            )
            kept, answer = len(sequence.ids) - len(old) + same, _answer_ids(tokenizer, turn, new)
            if sequence.ids[kept:] != old[same:]:
                return DialogueTokens()
            if kept + len(new) - same + len(answer) > max_length:
                break
            if not last or kept < len(sequence.ids):
                result.sequences.append(sequence := TokenSequence(sequence.ids[:kept]))
            sequence.ids += new[same:] + answer
            sequence.spans.append((max(len(sequence.ids) - len(answer), 1), len(sequence.ids)))
            result.warnings, last = tuple(dict.fromkeys(result.warnings + turn.warnings)), index
        if not last:
            return result
        real = turn_of(messages[: last + 1])
    except (BadRow, UserError):
        return DialogueTokens()  # the long way says which turn it was
    prompt = limited_ids(tokenizer, real.prompt, max_length)
    return result if prompt + _answer_ids(tokenizer, real, prompt) == sequence.ids else DialogueTokens()


def _short_turns(messages: list[Message], answers: list[int], turn_of: TurnOf) -> Iterator[tuple[int, Turn, Turn]]:
    """Each answer's index, the answer before it, and itself, both behind the first question and the latest turns."""
    head, before = messages[: answers[0]], Turn("", "", "")
    start = exchange = 0  # these count answers: the first that is rendered, and the first after the latest question
    for number, (previous, index) in enumerate(pairwise([0, *answers])):
        # At a question, a template may rewrite everything from the question before it.
        asked = _has_question(messages[previous:index])
        needed = max(exchange - 1 if asked else number - 2, 0)
        if not start <= needed < start + _MANY_ANSWERS:
            start = needed
            before = turn_of(head + messages[answers[start] : previous + 1])
        turn = turn_of(head + messages[answers[start] : index + 1])
        yield index, before, turn
        before, exchange = turn, number if asked else exchange


def _shared_turns(before: Turn, turn: Turn) -> int:
    """Where the last stop token that both prompts share begins. No token spans that place."""
    at = before.prompt.rfind(before.stop)
    while at > 0 and not turn.prompt.startswith(before.prompt[:at] + before.stop):
        at = before.prompt.rfind(before.stop, 0, at)
    return max(at, 0)


def _has_question(messages: list[Message]) -> bool:
    return any(message["role"] == "user" for message in messages)


def text_sequence(
    tokenizer: Any, text: str, max_length: int, stops: Sequence[str] = ()
) -> tuple[TokenSequence, str | None]:
    """Plain text, trained on every token after the first, between at most one BOS and one end token.

    The end token is EOS, unless the text already ends with one of `stops`, as a rendered dialogue does.
    """
    end = next((token for token in (tokenizer.eos_token, *stops) if token and text.rstrip().endswith(token)), None)
    text = text.rstrip() if end else text
    end_id = tokenizer.convert_tokens_to_ids(end) if end else tokenizer.eos_token_id
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    seen = enough_text(tokenizer, text, max_length)
    ids = tokenizer.encode(seen, add_special_tokens=not has_bos, verbose=False)
    while len(ids) > 1 and ids[-1] in (tokenizer.eos_token_id, end_id):
        ids.pop()
    if end_id is not None:
        ids.append(end_id)
    if len(ids) < 2:
        raise UnusableRow("too short", "it is a single token, so nothing follows to be learned")
    cut = None
    if len(ids) > max_length:
        cut = f"the text has {token_count(len(ids), seen == text)} tokens, past the limit of {max_length:,}"
    lost = max(len(ids) - max_length, 0) + about_token_count(tokenizer, text[len(seen) :])
    return TokenSequence(ids[:max_length], [(1, min(len(ids), max_length))], lost=lost), cut


def prompt_too_long(length: str, max_length: int) -> UnusableRow:
    return UnusableRow(
        "prompt too long",
        f"its prompt has {length} tokens, so no answer fits in {max_length:,}. Raise data.max_length",
    )


def length_limit(tokenizer: Any, max_length: int | None) -> int:
    return min(max_length or tokenizer.model_max_length, tokenizer.model_max_length)


def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def show_sequences(tokenizer: Any, sequences: list[TokenSequence]) -> RowText:
    return RowText(
        text="\n\n".join(decode(tokenizer, sequence.ids) for sequence in sequences),
        trained=[decode(tokenizer, sequence.ids[start:end]) for sequence in sequences for start, end in sequence.spans],
    )
