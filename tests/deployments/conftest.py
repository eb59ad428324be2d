from uuid import uuid4

import pytest
import yaml


@pytest.fixture(scope="module")
def client(prefect_server):
    from prefect import get_client

    with get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def name():
    """For a recipe and its pool, since the tests share one server."""
    return f"tickets-{uuid4().hex[:6]}"


@pytest.fixture
def recipe_file(tmp_path, name):
    """A recipe that is deployed and never run."""
    (tmp_path / "tickets.csv").write_text("prompt,completion\nhello,hi\n")
    values = {
        "model": {"name": "owner/model"},
        "data": {"train": "tickets.csv", "system_prompt": "Answer {{ briefly }}."},
        "train": {"batch_size": 4},
    }
    (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(values))
    return tmp_path / f"{name}.yaml"
