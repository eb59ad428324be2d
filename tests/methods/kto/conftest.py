from functools import partial

import pytest

from support.tiny import colour_rows


@pytest.fixture
def votes():
    """Answers of unequal lengths. Two in three name the right colour, and have a thumbs up."""

    def make(count, first=0):
        wrong = ["It is red.", "Hello there, how are you? It is what it is, the sky and the snow.", "No."]
        return [
            row | ({"label": True} if at % 3 else {"completion": wrong[at // 3 % 3], "label": False})
            for at, row in enumerate(colour_rows(count, first), first)
        ]

    return make


@pytest.fixture
def kto_recipe(preference_recipe, votes):
    """kto_recipe(*overrides, rows=...), saved as tmp_path/votes.yaml."""
    return partial(preference_recipe, "kto", "votes", rows=votes(12))
