"""Holds the public names to public_surface.txt. `python tests/test_public_surface.py` writes that file again."""

import argparse
import dataclasses
import inspect
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import patch

from pydantic import BaseModel

from tuneyard import flows, recipes
from tuneyard.cli import main as cli
from tuneyard.models import duplex, encoder
from tuneyard.recipes.fields import fields_of, section_of
from tuneyard.recipes.methods import RECIPES
from tuneyard.store.records import DataSummary, RowText
from tuneyard.store.sweeps import Trial
from tuneyard.worker.forecast import Forecast

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
HEAD = """# The public surface. It may grow; read docs/compatibility.md before any other change.
# Written by `python tests/test_public_surface.py`.
"""
MODEL_CLASSES = [
    *(encoder.EncoderConfig, encoder.EncoderModel, encoder.EncoderForMaskedLM),
    *(duplex.DuplexConfig, duplex.DuplexModel, duplex.DuplexOutput, duplex.Conversation),
]
INTERNAL_METHODS = ("run_layers", "visible")  # the parts of `forward` that packed rows take


def signature(function):
    """Without annotations, whose spelling is no part of a call."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def python_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type):
            yield f"class {name}({value.__base__.__name__})"
        elif hasattr(value, "fn"):
            yield f"{name}{signature(value.fn)}, the Prefect flow {value.name}"
        else:
            yield name + signature(value)


def record_fields(record, prefix=""):
    for name, field in record.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from record_fields(field.annotation, f"{prefix}{name}.")
        elif not field.exclude:
            yield prefix + name + choices(field.annotation)


def choices(annotation):
    words = get_args(annotation) if get_origin(annotation) is Literal else ()
    return f"  ({' | '.join(words)})" if len(words) > 1 else ""


def members(model_class):
    own = vars(model_class)
    for name in inspect.get_annotations(model_class):
        if not name.startswith("_"):
            yield name + (f" = {own[name]!r}" if name in own else "")
    if "model_type" in own:
        yield f"model_type = {own['model_type']!r}"
    for name in own:
        made_for_us = name == "__init__" and dataclasses.is_dataclass(model_class)
        method = getattr(model_class, name)
        ours = inspect.isroutine(method) and method.__module__ == model_class.__module__
        if ours and (name == "__init__" or not name.startswith(("_", *INTERNAL_METHODS))) and not made_for_us:
            yield name + signature(method)


def arguments(entry_point):
    """Those of the parser that the entry point would read the command line with."""
    reading = "parse_known_intermixed_args"
    with (
        patch.object(argparse.ArgumentParser, reading, autospec=True, side_effect=SystemExit) as parse,
        suppress(SystemExit),
    ):
        entry_point()
    for action in parse.call_args.args[0]._actions:
        if action.dest != "help":
            value = "|".join(action.choices or ()) or action.metavar
            words = " ".join(filter(None, [*action.option_strings, value]))
            words += " ..." if action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction) else ""
            required = action.required and action.nargs != "*"
            yield (words if required else f"[{words}]") + (f" = {action.default}" if action.default else "")


def recipe_keys(settings, prefix=""):
    for name, field in fields_of(settings).items():
        if section := section_of(field):
            yield from recipe_keys(section, f"{prefix}{name}.")
        else:
            default = "required" if field.is_required() else json.dumps(field.get_default(call_default_factory=True))
            yield f"{prefix}{name} = {default}{choices(field.annotation)}"


def surface():
    sections = {module.__name__: python_names(module) for module in (flows, recipes)}
    sections["RunResult, and --json of run, promote and rollback"] = record_fields(flows.RunResult)
    sections["SweepResult, and --json of sweep"] = [
        *(name for name in record_fields(flows.SweepResult) if not name.startswith("result.")),
        *record_fields(Trial, "trials."),
        "result",
    ]
    sections["--json of check"] = [
        *record_fields(DataSummary),
        *record_fields(Forecast),
        *record_fields(RowText, "samples."),
    ]
    sections |= {f"{own.__module__}.{own.__name__}": members(own) for own in MODEL_CLASSES}
    sections |= {f"tuneyard {name}": arguments(partial(cli.main, [name])) for name in sorted(cli.COMMANDS)}
    sections["python flows/METHOD_flow.py"] = arguments(partial(cli.flow_main, "sft"))
    sections["python flows/retrain_flow.py"] = arguments(cli.retrain_main)
    sections |= {f"recipe, method: {method}": recipe_keys(RECIPES[method]) for method in sorted(RECIPES)}
    return HEAD + "".join("\n  ".join([f"\n{title}", *lines]) + "\n" for title, lines in sections.items())


def test_the_public_surface_is_the_recorded_one():
    recorded = SNAPSHOT.read_text(encoding="utf-8")
    assert surface() == recorded, "if this only adds to the surface, run python tests/test_public_surface.py"


if __name__ == "__main__":
    SNAPSHOT.write_text(surface(), encoding="utf-8")
