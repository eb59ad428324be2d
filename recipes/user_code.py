"""Finds the function or class that a recipe names as `module:name`."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ..errors import UserError
from .reward_models import NamedRewardModel


def import_object(reference: str, key: str) -> Any:
    """Import `module:name` or `/path/file.py:name`. `key` is the recipe key to blame."""
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f'{key}: write "{reference}" as module:name.')
    if location.endswith(".py"):
        file = Path(location)
        if not file.is_file():
            raise UserError(f"{key}: there is no file {file}.")
        # On the path, so that the file can import its neighbours.
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:
        raise UserError(
            f"{key}: importing {location} failed ({type(error).__name__}: {error}). "
            "Put the module beside the recipe, or install it."
        ) from error
    if not hasattr(module, name):
        raise UserError(f'{key}: {location} defines no "{name}".')
    return getattr(module, name)


def code_identity(reference: str) -> str:
    """What a cache key holds for a reference: the content of a file or a model, wherever it lies; else the name."""
    if (named := NamedRewardModel.in_text(reference)) and named.weights:
        return f"{named.weights}:{named.name}"
    location, _, name = reference.rpartition(":")
    if location.endswith(".py") and Path(location).is_file():
        return f"{hashlib.sha256(Path(location).read_bytes()).hexdigest()}:{name}"
    return reference


def deep_code_identity(reference: str) -> str:
    """For code that decides the weights: also the modules beside it that it imports, and a module on PYTHONPATH."""
    if NamedRewardModel.in_text(reference):
        return code_identity(reference)
    location, _, name = reference.rpartition(":")
    if not location or not (file := _source_of(location)):
        return reference
    # A module of a package names the others from the folder that holds the package.
    depth = 0 if location.endswith(".py") else location.count(".") + (file.name == "__init__.py")
    files = [file]
    for one in files:
        for folder in dict.fromkeys([one.parent, file.parents[depth]]):
            files += [other for other in _imported_neighbours(one, folder) if other not in files]
    return f"{hashlib.sha256(b'.'.join(one.read_bytes() for one in files)).hexdigest()}:{name}"


def _source_of(location: str) -> Path | None:
    """Nothing is imported. An installed library has none here, so that upgrading it renames no run."""
    if location.endswith(".py"):
        return Path(location) if Path(location).is_file() else None
    folders, file = None, Path()
    for part in location.split("."):
        if not part or (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders, file = list(spec.submodule_search_locations or ()), Path(spec.origin or "")
    return file if file.suffix == ".py" and not {"site-packages", "dist-packages"} & set(file.parts) else None


def _imported_neighbours(file: Path, folder: Path) -> list[Path]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # importing it will say so
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
    paths = (folder.joinpath(*name.split(".")) for name in dict.fromkeys(names) if name.strip("."))
    return [one for path in paths for one in (Path(f"{path}.py"), path / "__init__.py") if one.is_file()]


def _import_file(file: Path) -> Any:
    name = file.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file):
        name = f"{name}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
