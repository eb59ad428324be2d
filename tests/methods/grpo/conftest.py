import pytest

from support.tiny import colour_rows, write_colours
from tuneyard.recipes import load_recipe

REWARDS = '''
def letters(prediction, reference):
    """Nearly every answer of a random model gets another value."""
    return sum(map(ord, prediction)) % 17 / 17


def even_pictures(prompts, completions, **kwargs):
    """Equal within the groups of odd pictures."""
    texts = [one if isinstance(one, str) else one[-1]["content"] for one in prompts]
    are_odd = [int(text.split()[2][:-1]) % 2 for text in texts]
    return [0.1 if is_odd else sum(ids) % 5 for is_odd, ids in zip(are_odd, kwargs["completion_ids"])]
'''


@pytest.fixture(scope="session")
def stopping_llama(tmp_path_factory):
    """A random model with so many stop tokens that its answers differ in length."""
    from support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("models") / "stopping-llama", eos_token_id=list(range(20, 60)))


@pytest.fixture
def grpo_recipe(tmp_path, stopping_llama):
    """grpo_recipe(*overrides, rows=..., code=...). `code` is added to tmp_path/own.py. No row is held out."""

    def make(*overrides, rows=None, code=""):
        (tmp_path / "own.py").write_text(REWARDS + code)
        file = write_colours(tmp_path, stopping_llama, colour_rows(6) if rows is None else rows)
        ours = "method=grpo grpo.num_generations=4 grpo.max_new_tokens=8 train.batch_size=3 train.learning_rate=1e-3"
        ours += f" data.test_fraction=0 data.validation_fraction=0 grpo.rewards={tmp_path}/own.py:letters"
        return load_recipe(file, [*ours.split(), *(one.replace("own:", f"{tmp_path}/own.py:") for one in overrides)])

    return make
