"""Keeps the tests away from the user's Prefect profile and from the network, and offers what many of them need."""

import gc
import os
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.servers import unused_port

# Before Prefect and the model libraries are imported. The port is unused until a test asks for `prefect_server`.
_home = tempfile.TemporaryDirectory(prefix="tuneyard-tests-")
# Each client of Prefect's would read all the root certificates, which takes longer than its request.
if find_spec("certifi"):  # a host with only the model libraries runs the GPU tests without it
    _first_root = "".join(import_module("certifi").contents().partition("-----END CERTIFICATE-----\n")[:2])
    (_certificate := Path(_home.name, "one-root.pem")).write_text(_first_root, encoding="utf-8")
    os.environ["PREFECT_API_SSL_CERT_FILE"] = str(_certificate)
os.environ.update(
    PREFECT_HOME=_home.name,
    PREFECT_API_URL=f"http://127.0.0.1:{unused_port()}/api",
    WANDB_CONFIG_DIR=_home.name,
    WANDB_CACHE_DIR=_home.name,
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
for name in ("PREFECT_API_KEY", "PREFECT_PROFILE", "WANDB_API_KEY", "WANDB_MODE"):
    os.environ.pop(name, None)


@pytest.fixture
def shared_data():
    """Public data sets that lie beside the checkout on the maintainers' machines."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


def pytest_collection_finish():
    """The libraries are loaded by now. Going through their objects takes each collection a second."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Each job collects garbage, and would go through all that earlier tests have imported or left."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The tests of whole flows take minutes each. Started last, they would leave the other core idle."""
    items.sort(key=lambda item: item.path.parent.name not in ("flows", "deployments"))
