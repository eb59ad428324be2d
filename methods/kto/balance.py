"""How many thumbs go up and how many down, and what each then weighs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...data.chat.thumbs import Thumb
from ...errors import UserError
from ...recipes.kto import KTOSettings

_UNBALANCED = 10  # rows of one kind for each of the other


class Votes(NamedTuple):
    up: int
    down: int

    @classmethod
    def of(cls, records: Any) -> "Votes":
        """Of a data set of encoded rows."""
        up = sum(records["label"][:])
        return cls(up, len(records) - up)

    def balancing_weights(self) -> tuple[float, float]:
        """Of a thumbs up and a thumbs down. Their mean over the rows is 1."""
        kinds = sum(map(bool, self))
        up, down = (sum(self) / (kinds * max(rows, 1)) for rows in self)
        return up, down


def loss_weights(settings: KTOSettings, votes: Votes) -> tuple[float, float]:
    """Of a thumbs up and a thumbs down among these training rows, which must have both."""
    if not all(votes):
        raise UserError(_one_sided(votes))
    if settings.desirable_weight or settings.undesirable_weight:
        return settings.desirable_weight or 1.0, settings.undesirable_weight or 1.0
    return votes.balancing_weights()


def check_labels(labels: Iterable[Thumb]) -> list[str]:
    """Warnings about the training rows' labels, as their files spell them."""
    spelled = Counter(map(str, labels))
    if spelled["0"] and spelled["-1"]:
        raise UserError(
            f"data.train has {spelled['-1']:,} rows labelled -1 and {spelled['0']:,} labelled 0, so 0 may mean a "
            "thumbs down or no vote. Write -1 for every thumbs down, and leave the label empty where there was no vote."
        )
    up = spelled["1"] + spelled["True"]
    votes = Votes(up, spelled.total() - up)
    if not 0 < _UNBALANCED * min(votes) <= max(votes):
        return []
    rarer = "up" if up == min(votes) else "down"
    return [
        f"Only {min(votes):,} of the {sum(votes):,} training rows have a thumbs {rarer}. "
        f"Unless you set the weights under kto, each of them counts {max(votes) / min(votes):,.0f} times as much as "
        "another row, and so does a wrong vote among them. Collect more of them, and raise train.batch_size until "
        "most steps hold one."
    ]


def _one_sided(votes: Votes) -> str:
    if votes.up:
        return (
            f"All {votes.up:,} training rows have a thumbs up, and KTO learns from the contrast with thumbs down. "
            "Add some, or use method: sft, which learns from good answers alone."
        )
    return (
        f"All {votes.down:,} training rows have a thumbs down, so the model would only learn what not to write, and "
        "soon write nothing of use. Add answers with a thumbs up."
    )
