"""Turns a rated dialogue into one token sequence, the spans that the vote is on, and the vote."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ...data.rows import Encoded
from ...errors import BadRow
from ...models.tokenizers import load_tokenizer
from ...store.records import RowText, StartingModel
from .. import Encoding
from ..chat.encoding import build_tokenizer
from ..sft.encoding import SFTEncoder
from .balance import check_labels
from .rows import is_desirable, turns_of


class KTOEncoder(SFTEncoder):
    schema = SFTEncoder.schema.append(pa.field("label", pa.bool_()))
    uses_index = True  # the reference log-probabilities are stored by it

    def encode(self, content: dict[str, Any]) -> Encoded:
        encoded = super().encode(content | {"messages": turns_of(content)})
        if len(encoded.record["ids"]) > 1:
            raise BadRow(
                "refused by the chat template",
                "several answers follow its last question, and the chat template rewrites the earlier ones, so no one "
                'sequence holds them all. Give those a "weight" of 0, or set data.chat_template to chatml',
            )
        return replace(encoded, record=encoded.record | {"label": is_desirable(content)})

    def show(self, record: dict[str, Any]) -> RowText:
        shown = super().show(record)
        return shown.model_copy(update={"text": f"(thumbs {'up' if record['label'] else 'down'})\n{shown.text}"})


def _build_tokenizer(
    recipe: Any, start: StartingModel, training_rows: Callable[[], Iterator[dict[str, Any]]]
) -> tuple[Any, list[str]]:
    """This is where a method sees all its training rows, so the labels are checked here."""
    unbalanced = check_labels(row["label"] for row in training_rows() if "label" in row)
    tokenizer, warnings = build_tokenizer(recipe, start, training_rows)
    return tokenizer, warnings + unbalanced


ENCODING = Encoding(build_processor=_build_tokenizer, load_processor=load_tokenizer, encoder=KTOEncoder)
