"""Tells an error of one trial's settings, which a sweep outlasts, from an error that every trial would meet."""

from collections.abc import Sequence

from ..errors import TuneyardError, UserError
from ..recipes.search_space import Space
from ..reports.wording import count
from .trials import Entry

_FEWEST_ALIKE = 3


def stop_if_all_would_fail(entries: Sequence[Entry], space: Space, share: float) -> None:
    """Once any trial has got through this share of its steps, no error can be everyone's."""
    if all(entry.failure for entry in entries):
        raise _error(entries[0], f"All {count(len(entries), 'trial')} failed, so nothing is published.")
    if any(reached >= share for entry in entries for reached in entry.scores):
        return
    # Models, ranks and lengths decide what fits and what is refused. Rates seldom do, and no two trials share one.
    suspects = [key for key, values in space.items() if isinstance(values, list) or values.whole]
    for alike in _by_message(entries).values():
        tried = [[entry.choice[key] for key in suspects] for entry in alike]
        if len(alike) >= _FEWEST_ALIKE and all([entry.choice[key] for key in suspects] in tried for entry in entries):
            raise _error(alike[0], f"{count(len(alike), 'trial')} failed in the same way, so the sweep stops.")


def failure_warnings(entries: Sequence[Entry]) -> list[str]:
    """One for each error."""
    return [
        f"Trial{'s' if alike[1:] else ''} {', '.join(str(entry.number) for entry in alike)} failed. {_said(alike[0])}"
        for alike in _by_message(entries).values()
    ]


def _by_message(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.failure:
            # A message may name the trial's own log.
            groups.setdefault(_said(entry).replace(entry.run.id if entry.run else "", ""), []).append(entry)
    return groups


def _said(entry: Entry) -> str:
    return entry.failure.message if entry.failure else ""


def _error(entry: Entry, outcome: str) -> TuneyardError:
    kind = UserError if entry.failure and entry.failure.kind == UserError.__name__ else TuneyardError
    return kind(f"{outcome} Trial {entry.number}: {_said(entry)}")
