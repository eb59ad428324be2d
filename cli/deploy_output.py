"""What `tuneyard deploy` and `tuneyard ui` print."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import get_current_settings

from ..deployments.registration import Deployed
from ..errors import TuneyardError


def print_deployments(deployments: Sequence[Deployed]) -> None:
    width = max(len(deployment.name) for deployment in deployments)
    for deployment in deployments:
        print(f"{deployment.name:{width}}  {get_current_settings().ui_url}/deployments/deployment/{deployment.id}")


@contextmanager
def plain_refusals() -> Iterator[None]:
    try:
        yield
    except PrefectHTTPStatusError as error:
        response = error.response
        mend = " Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING." if response.status_code == 401 else ""
        raise TuneyardError(
            f"The Prefect server answered {response.status_code}: {response.text[:500]}{mend}"
        ) from None
