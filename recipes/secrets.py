"""Keeps keys in data URLs and in `compute.env` out of everything that is stored or shown.

Inside the pipeline a recipe is sealed: `${NAME}` stands where a secret was, and the value travels beside the settings.
A `${NAME}` that comes with no value, as in a stored recipe, is read from the environment.
"""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from ..errors import UserError
from .base import REFERENCE, SECRET_NAME, SECRET_VALUE, Recipe
from .sources import SourceSettings

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Recipe)

HIDDEN = "***"
_SPLITS = ("train", "validation", "test")
_PARAMETER = re.compile(r"([?&])([^?&=#]*=)?([^&#]*)")
# A URL with a password or a user, anywhere in a text. In other schemes than the web's, a user may be a container.
_LOGIN = re.compile(r"://[^/\s]*:(?!\d+/)\S*@|https?://[^/\s]*@", re.IGNORECASE)
_TELLING_NAME = re.compile(
    r"key(?!word)|pass(?!age)|pwd|secret|token(?!izer|s)|auth(?!or(?!i))|cred|jwt|cookie|session"
    r"|(?<![a-z])(pw|pin|sig|code|sas|pat|dsn)(?![a-z])",
    re.IGNORECASE,
)
# A short word, a number or a date. Anything else may be a key, whatever it is called.
_PLAIN_VALUE = re.compile(
    r"[a-z_,.:-]{0,12}|[A-Z_]{1,12}|[A-Z][a-z]{1,11}|[\d.,:+-]{1,12}|[a-z]{1,8}-?\d{1,2}|\d{4}-\d\d-\d\dT[\d:.+-]+Z?"
)
_SWITCH = re.compile(r"0|1|true|false|yes|no|on|off", re.IGNORECASE)
_PLAIN_VARIABLE = re.compile(
    r"(CUDA|CUBLAS|HIP|NCCL|GLOO|OMP|MKL|TORCH|PYTORCH|TRITON|ACCELERATE|TRANSFORMERS|HF|WANDB|MASTER|LC)_.*"
    r"|PYTHON.*|.*(HOME|DIR|PATH|CACHE|REGION)|LANG|TZ|NO_PROXY",
    re.IGNORECASE,
)
# A path, or the bare address of a server. The path of a URL may be a key, as a webhook's is.
_PLACE = re.compile(r"(~|\.\.?)?(/[\w.-]+)+/?|\w+://[\w.-]+(:\d+)?/?")


def sealed(recipe: R) -> R:
    """A copy with `${NAME}` in place of each secret. It keeps their values for `secret_values`."""
    recipe = recipe.model_copy(deep=True)
    for name, locations in _data_locations(recipe).items():
        for number, location in enumerate(locations):
            prefix = f"TUNEYARD_{name.upper()}{number + 1 if number else ''}"
            url = _sealed_url(_path_of(location), prefix, recipe._secrets)
            locations[number] = url if isinstance(location, str) else location.model_copy(update={"path": url})
    for name, value in recipe.compute.env.items():
        if _is_secret_variable(name, value):
            variable = _variable_name(f"TUNEYARD_ENV_{name}")
            recipe._secrets[variable], recipe.compute.env[name] = value, f"${{{variable}}}"
    return recipe


def secret_values(recipe: Recipe) -> dict[str, str]:
    """What `sealed` took out of the recipe, by variable name."""
    return dict(recipe._secrets)


def with_secret_values(recipe: R, values: Mapping[str, str]) -> R:
    """A copy that also knows these values. Its own come first."""
    recipe = recipe.model_copy(deep=True)
    recipe._secrets = {**values, **recipe._secrets}
    return recipe


def missing_secrets(recipe: Recipe) -> list[str]:
    """The variables that the recipe names, and that neither it nor the environment has."""
    urls = [url for locations in _data_locations(recipe).values() for url in map(_path_of, locations) if "://" in url]
    names = [name for url in urls for name in REFERENCE.findall(url.partition("?")[2])]
    names += [match[1] for value in recipe.compute.env.values() if (match := REFERENCE.fullmatch(value))]
    return [name for name in dict.fromkeys(names) if name not in recipe._secrets and name not in os.environ]


def step_env(recipe: Recipe) -> dict[str, str]:
    """`compute.env` with its values. A variable whose value is missing is left out."""
    known, env = {**os.environ, **recipe._secrets}, {}
    for name, value in recipe.compute.env.items():
        if not (match := REFERENCE.fullmatch(value)):
            env[name] = value
        elif match[1] in known:
            env[name] = known[match[1]]
    return env


def warn_of_unset_variables(recipe: Recipe) -> None:
    for name in sorted(recipe.compute.env.keys() - step_env(recipe).keys() - os.environ.keys()):
        logger.warning("compute.env.%s has no value here, and is left unset. Set it in the environment.", name)


def unsealed_url(url: str, key: str, values: Mapping[str, str]) -> str:
    """The URL to request. `key` is the recipe key to blame."""
    known = {**os.environ, **values}
    address, mark, query = url.partition("?")
    if missing := [name for name in REFERENCE.findall(query) if name not in known]:
        raise UserError(f"{key}: its URL needs the environment variable {missing[0]}. Set it to the key.")
    return address + mark + REFERENCE.sub(lambda match: known[match[1]], query)


def without_secrets(value: Any, key: str = "") -> Any:
    """A flow's parameter as it may be shown. It has not been checked yet, and may hold anything."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if key == "overrides" and isinstance(value, str) and re.match(r"[^=:]*=", value):
        name, _, text = value.partition("=")
        is_table = name in ("compute", "compute.env") and (name != "compute" or "env" in text)
        return f"{name}={HIDDEN if is_table else without_secrets(text, name)}"
    if "compute.env." in key:
        return HIDDEN if _is_secret_variable(key.partition("compute.env.")[2], str(value)) else value
    if isinstance(value, str):
        return HIDDEN if SECRET_VALUE.search(value) or _LOGIN.search(value) else _sealed_url(value, "", None)
    return value


def _data_locations(recipe: Recipe) -> dict[str, list[Any]]:
    """The recipe's own lists, by the word that their variables' names hold."""
    sets = {f"set_{name}": settings.data for name, settings in recipe.evaluate.sets.items()}
    return {split: getattr(recipe.data, split) for split in _SPLITS} | sets


def _path_of(location: str | SourceSettings) -> str:
    return location if isinstance(location, str) else location.path


def _sealed_url(url: str, prefix: str, secrets: dict[str, str] | None) -> str:
    """Without `secrets` to take the values, they are only hidden."""
    address, mark, query = url.partition("?")
    # Elsewhere than on the web, a ? may be a glob's.
    if "://" not in address or not ("=" in query or re.search("https?://", address, re.IGNORECASE)):
        return url

    def seal(parameter: re.Match[str]) -> str:
        separator, name, value = parameter.groups("")
        if (
            not value
            or REFERENCE.fullmatch(value)
            or (_PLAIN_VALUE.fullmatch(value) and not _TELLING_NAME.search(name))
        ):
            return parameter[0]
        if secrets is None:
            return f"{separator}{name}{HIDDEN}"
        if REFERENCE.search(value):
            return parameter[0]
        variable = _variable_name(f"{prefix}_{name[:-1] or 'QUERY'}").upper()
        while variable in secrets:
            variable += "_2"
        secrets[variable] = value
        return f"{separator}{name}${{{variable}}}"

    return address + _PARAMETER.sub(seal, mark + query)


def _is_secret_variable(name: str, value: str) -> bool:
    if not value or REFERENCE.fullmatch(value) or _SWITCH.fullmatch(value):
        return False
    if _TELLING_NAME.search(name) or SECRET_NAME.search(name.upper()):
        return True
    return not (_PLAIN_VARIABLE.fullmatch(name) or _PLAIN_VALUE.fullmatch(value) or _PLACE.fullmatch(value))


def _variable_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)
