from functools import partial

import pytest


@pytest.fixture
def dpo_recipe(preference_recipe, colour_pairs):
    """dpo_recipe(*overrides, rows=...), saved as tmp_path/pairs.yaml."""
    return partial(preference_recipe, "dpo", "pairs", rows=colour_pairs(11))
