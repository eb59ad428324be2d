import pytest

from support.tiny import colour_rows, save_model, write_colours
from tuneyard.recipes import load_recipe

# So many that a random model's answers differ in length.
STOPS = list(range(20, 60))


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "student", eos_token_id=STOPS)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "teacher", hidden_size=96, seed=1, eos_token_id=STOPS)


@pytest.fixture
def distill_recipe(tmp_path, student, teacher):
    """distill_recipe(*overrides, rows=...). No row is held out."""

    def make(*overrides, rows=None):
        file = write_colours(tmp_path, student, colour_rows(6) if rows is None else rows)
        ours = f"method=distill distill.teacher={teacher} distill.max_new_tokens=8 train.batch_size=3"
        ours += " train.learning_rate=1e-3 data.test_fraction=0 data.validation_fraction=0"
        return load_recipe(file, [*ours.split(), *overrides])

    return make
