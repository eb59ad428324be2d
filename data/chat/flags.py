"""Reads the flags that say whether an answer is to be learned: on a part, on a turn, or on a row."""

from typing import Any

from ...errors import BadRow, UnusableRow
from ..columns import Columns
from ..notes import Keys, is_blank, plain_name, plain_names
from .dialects.common import BAD_STEP
from .thumbs import THUMBS, as_thumb

_TRAINED = plain_names("weight loss loss_weight loss_scale loss_mask step_loss_mask train training trainable learn")
_MASKED = plain_names("mask masked")
_DETAILS = plain_names("train_detail training_detail")
_FLAGS = _TRAINED | _MASKED | _DETAILS | {"label"}
_ENDINGS = plain_names("finish_reason stop_reason done_reason completion_reason status")
_UNFINISHED = plain_names("""
    length max_tokens max_output_tokens model_context_window_exceeded incomplete in_progress pause_turn content_filter
    content_filtered guardrail_intervened safety recitation blocklist prohibited_content malformed_function_call
    malformed_model_output malformed_tool_use
""")
_VERDICTS = frozenset({"label", "kto_tag", "thumbs_up", "desirable", "weight"})
_WORDS = {"true": True, "false": False, "thumbsup": True, "thumbsdown": False}
_REPLIES = plain_names("completion response reply output answer")
_YES_NO = {"yes": True, "no": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}


def trained_flags(keys: Keys, role: str, what: str) -> set[bool]:
    """What the flags among these keys say: True for trained. Only an answer can be, so other such flags are left."""
    found = set()
    for key in keys.among(_FLAGS):
        name, value = plain_name(key), keys.rest[key]
        if is_blank(value):
            continue
        if name in _DETAILS:
            # axolotl trains the ranges that are marked, and nothing else.
            ranges = value if isinstance(value, list) else [value]
            flag = False if all(isinstance(one, dict) and not one.get("train") for one in ranges) else None
        else:
            # Tools disagree on what a mask of 1 means, and a label of 1 may be a class.
            flag = _truth(value, numbers=name not in ("mask", "label"))
            flag = not flag if flag is not None and name in _MASKED else flag
        if flag is None and role == "assistant" and name != "label":
            raise BadRow(
                "wrong type",
                f'{what} has a "{key}" other than 0 or 1. Use 0 to leave a turn untrained'
                if name in _TRAINED
                else f'{what} has a "{key}" that cannot be followed. Give the whole turn a "weight" of 0 or 1',
            )
        if flag is False or (flag and role == "assistant"):
            found.add(flag)
            del keys.rest[key]
    return found


def refuse_unfinished(keys: Keys, what: str) -> None:
    """A model that learned an answer that was cut off would learn to stop there."""
    for key in keys.among(_ENDINGS):
        if isinstance(ending := keys.rest[key], str) and plain_name(ending) in _UNFINISHED:
            raise UnusableRow("unfinished answer", f'the answer in {what} was cut off ("{key}" is {ending})')


def refuse_rejected(columns: Columns, answer: str) -> None:
    """Drops a row whose own columns say that its answer is bad or unfinished. Call it once the row is read."""
    if columns.is_moved(BAD_STEP):
        raise UnusableRow("labelled as a bad answer", '"labels" marks a step of its answer as wrong')
    for name in columns.names():
        if name != "status" and plain_name(name) in _ENDINGS:
            refuse_unfinished(Keys({name: columns.get(name)}), "the row")
        if name not in _VERDICTS or columns.is_used(name):
            continue
        value = columns.get(name)
        if name == "label" and _is_class(columns, value, answer):
            continue
        verdict = _truth(value, numbers=name != "label")
        if verdict is False:
            raise UnusableRow(
                "labelled as a bad answer",
                f"{columns.label(name)} is {value}, so its answer is not one to imitate. "
                "To learn from such rows too, use method: kto. If the column means something else, rename it",
            )
        if verdict:
            columns.use(name)
        elif _truth(value, numbers=True) is False and columns.is_used("completion") and not columns.mapping:
            raise BadRow(
                "unclear label",
                f"{columns.label(name)} is 0, which may mark a bad answer. If it does, use method: kto, or write "
                "true and false; if it is a class, set data.columns: {completion: completion}",
            )
    _warn_of_thumbs_down(columns, answer)


def _warn_of_thumbs_down(columns: Columns, answer: str) -> None:
    """These columns may also rate something else, such as the product in a review, so the row is kept."""
    for name in THUMBS:
        value = columns.get(name)
        if value is None or columns.is_used(name) or as_thumb(value) is not False:
            continue
        if name != "label" or not (_is_class(columns, value, answer) or "completion" in columns.mapping):
            columns.notes.warn(
                f"Some answers have what looks like a thumbs down in {columns.label(name)}, and are learned like the "
                "others. If they are bad answers, use method: kto."
            )


def _is_class(columns: Columns, label: Any, answer: str) -> bool:
    """Whether a row's label says what its answer says, and not how good that answer is.

    A "text" with a "label" is how classification sets are written, unless the row has a reply too.
    """
    said, verdict = plain_name(answer.strip(" .\n")), _truth(label, numbers=False)
    prompt, completion = (plain_name(columns.mapping.get(name, name)) for name in ("prompt", "completion"))
    if said == plain_name(str(label)) or (prompt == "text" and completion not in _REPLIES):
        return True
    return verdict is not None and columns.is_used("answer") and _YES_NO.get(said) == verdict


def _truth(value: Any, numbers: bool) -> bool | None:
    word = plain_name(str(value)) if isinstance(value, str | bool) else ""
    return _WORDS.get(word, _NUMBERS.get(str(value).strip()) if numbers else None)
