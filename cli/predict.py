"""`tuneyard predict`: tries a model on a prompt, on a file of rows, or interactively."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.chat import dialogues
from ..data.chat.tools import read_tools
from ..data.columns import Columns
from ..data.files.readers import read_rows
from ..data.files.source_row import SourceRow
from ..data.files.sources import DataFile, find_files
from ..data.notes import Notes, RowWarnings
from ..data.row_log import describe
from ..data.rows import RowFormat, fitting_columns
from ..errors import BadRow, TuneyardError, UserError
from ..integrations.chat_endpoint import ChatClient, Endpoint
from ..launch.gguf_chat import gguf_client
from ..methods import Prediction, Request, load_method, row_format
from ..methods.chat.endpoint import REFUSED, predict_at
from ..methods.chat.prompts import asked_messages
from ..models.references import GGUFModel, LocalModel, outside_model, trained_model
from ..models.sources import adapter_config
from ..recipes import Recipe
from ..recipes.chat import ChatDataSettings
from ..recipes.reward import SCORES_TEXT
from ..reports.control_characters import spelled_out
from ..store.cache import cache_folder
from ..store.records import PromptDefaults
from ..store.temporary import temporary_log
from .adapter_method import method_of
from .rows import recipe_for_file
from .run_reference import model_reference
from .terminal import log_plainly, print_json, printable, quiet_libraries

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 64

Model = LocalModel | GGUFModel | Endpoint
Predict = Callable[[Request], list[Prediction]]


def command(arguments: Namespace) -> None:
    log_plainly()
    quiet_libraries()
    if arguments.prompt is not None and arguments.file:
        raise UserError("Give a PROMPT or --file, not both.")
    model = _model(model_reference(arguments.model))
    # An endpoint may be shown text or pictures, and the vlm method reads both.
    recipe = model.recipe if isinstance(model, LocalModel) else recipe_for_file("vlm", "none", [])
    _check_answer(recipe, arguments)
    defaults = _defaults(model, recipe, arguments.system, arguments.tools)
    if isinstance(model, GGUFModel) and model.run:
        own = model.run.recipe().data
        recipe.data.columns, recipe.data.train = own.columns, own.train
    if isinstance(recipe.data, ChatDataSettings):
        recipe.data.system_prompt = defaults.system
    files = []
    if arguments.file:
        source = recipe_for_file(recipe.method, arguments.file, []).data.sources[0]
        files = find_files([source.path], "test", cache_folder(recipe))
    images = [Path(image).absolute() for image in arguments.image]
    out = arguments.out and Path(arguments.out).absolute()
    request = Request(rows=[], folder=Path.cwd(), images=images, out=out, max_new_tokens=arguments.max_new_tokens)
    # A picture may be the whole question.
    prompt = "" if images and arguments.prompt is None else arguments.prompt
    with ExitStack() as stack:
        predict = partial(_with_tools, _predictor(model, recipe, stack), defaults.tools)
        for file in files:
            _answer_file(predict, request, recipe, file)
        if arguments.answer is not None:
            _score_answer(predict, request, prompt or "", arguments.answer, arguments.json)
        elif not files:
            _answer_prompts(predict, request, prompt, arguments.json)


def _check_answer(recipe: Recipe, arguments: Namespace) -> None:
    if recipe.info.task != SCORES_TEXT and arguments.answer is not None:
        raise UserError("--answer is for a reward model, which scores it. This model writes its own. Leave it out.")
    given = (arguments.prompt is not None, arguments.answer is not None)
    if recipe.info.task == SCORES_TEXT and given != (not arguments.file, not arguments.file):
        raise UserError(
            "A reward model scores an answer. Give a PROMPT with --answer TEXT, or a --file of answers or pairs."
        )


def _model(reference: str) -> Model:
    if found := Endpoint.named_by(reference) or GGUFModel.named_by(reference) or trained_model(reference):
        return found
    model = outside_model("MODEL", reference, recipe_for_file("sft", "none", []), {})
    folder = (model.start.adapter or model.start.base).path
    assert folder
    config = adapter_config(model.start.adapter) if model.start.adapter else {}
    return model.for_method(method_of(folder, config, model.start.base.path))


def _predictor(model: Model, recipe: Recipe, stack: ExitStack) -> Predict:
    if isinstance(model, Endpoint):
        return _endpoint_predictor(model, recipe, stack)
    if isinstance(model, GGUFModel):
        client = stack.enter_context(gguf_client(model, stack.enter_context(temporary_log())))
        return partial(predict_at, client, recipe)
    import torch

    from ..methods.loading import local_model
    from ..models.cpu.layers import speed_up_layers
    from ..models.devices import current_device

    # The run may come from a GPU.
    off_gpu: dict[str, Any] = {"dtype": torch.float32, "attention": None, "fused_kernels": False}
    changes = {} if current_device().type == "cuda" else off_gpu
    loaded, processor = local_model(model, **changes)
    speed_up_layers(loaded)
    return partial(load_method(recipe.method).predict, recipe, loaded, processor)


def _endpoint_predictor(endpoint: Endpoint, recipe: Recipe, stack: ExitStack) -> Predict:
    """Reading a block may start a Prefect server, so it waits until the endpoint refuses a request without a key."""
    client = stack.enter_context(ChatClient(endpoint))
    may_need_block = not endpoint.key_from_environment()

    def predict(request: Request) -> list[Prediction]:
        nonlocal client, may_need_block
        try:
            return predict_at(client, recipe, request)
        except (UserError, BadRow) as error:
            # Not every server says 401 for a missing key.
            if not may_need_block or (isinstance(error, BadRow) and error.reason != REFUSED):
                raise
            may_need_block = False
            if not (key := _key_in_block(endpoint)):
                raise
        client = stack.enter_context(ChatClient(endpoint, key))
        return predict_at(client, recipe, request)

    return predict


def _key_in_block(endpoint: Endpoint) -> str | None:
    import prefect.main  # noqa: F401 (it installs the log handler that log_plainly replaces)

    from ..tasks.runtime.secrets import endpoint_key
    from .prefect_server import require_server

    log_plainly()
    try:
        require_server()
    except TuneyardError as error:
        logger.warning("No Secret block could be read for the key. %s", error)
        return None
    return endpoint_key(endpoint)


def _defaults(model: Model, recipe: Recipe, system: str | None, tools: str | None) -> PromptDefaults:
    if not isinstance(recipe.data, ChatDataSettings) and (system or tools):
        raise UserError(f"A model of the method {recipe.method} takes no --system or --tools. Leave that out.")
    own = (None if isinstance(model, Endpoint) else model.defaults) or PromptDefaults()
    kept = {"system turn (--system)": system is None and own.system, "tools (--tools)": tools is None and own.tools}
    if any(kept.values()):
        logger.info("Prompts get the %s of the training rows.", " and the ".join(filter(kept.get, kept)))
    return PromptDefaults(
        system=own.system if system is None else system or None, tools=own.tools if tools is None else _tools(tools)
    )


def _tools(argument: str) -> list[dict[str, Any]]:
    """A JSON file, or JSON itself."""
    try:
        is_json = argument.lstrip()[:1] in ("[", "{", "")
        text = argument if is_json else Path(argument).expanduser().read_text(encoding="utf-8-sig")
        return read_tools(text.strip() or "[]", "it" if is_json else argument, Notes())
    except (OSError, UnicodeDecodeError):
        raise UserError(f"--tools: {argument} is not a UTF-8 file. Name a JSON file that lists the tools.") from None
    except BadRow as problem:
        raise UserError(f"--tools: {problem.detail}.") from None


def _with_tools(predict: Predict, tools: list[dict[str, Any]] | None, request: Request) -> list[Prediction]:
    def completed(fields: dict[str, Any]) -> dict[str, Any]:
        columns = Columns(fields, request.mapping)
        name = columns.find(*dialogues.TOOLS)
        return fields | {request.mapping.get("tools", "tools"): tools} if columns.get(name) in (None, "") else fields

    return predict(replace(request, rows=list(map(completed, request.rows))) if tools else request)


def _answer_prompts(predict: Predict, request: Request, prompt: str | None, as_json: bool) -> None:
    chatting = prompt is None and sys.stdin.isatty()
    history: list[tuple[str, str]] = []
    for text in [prompt] if prompt is not None else _typed() if chatting else filter(str.strip, sys.stdin):
        text = text.rstrip("\r\n")
        if chatting and not text:
            history.clear()
            continue
        try:
            (prediction,) = predict(replace(request, rows=[{"prompt": text}], history=history))
        except BadRow as problem:
            raise UserError(f"The prompt cannot be used: {problem.detail}.") from None
        if chatting:
            history.append((text, prediction.text))
        if as_json:
            print_json({"prompt": text, "prediction": prediction.text} | prediction.fields)
        else:
            print(spelled_out(prediction.text) if sys.stdout.isatty() else prediction.text, flush=True)


def _score_answer(predict: Predict, request: Request, prompt: str, answer: str, as_json: bool) -> None:
    row = {"prompt": prompt, "completion": answer}
    try:
        (prediction,) = predict(replace(request, rows=[row]))
    except BadRow as problem:
        raise UserError(f"The prompt and its answer cannot be scored: {problem.detail}.") from None
    if as_json:
        print_json(row | {"prediction": prediction.text} | prediction.fields)
    else:
        print(prediction.text)


def _typed() -> Iterator[str]:
    print("Type a prompt. An empty line starts a new dialogue, and Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def _answer_file(predict: Predict, request: Request, recipe: Recipe, file: DataFile) -> None:
    rows_of, recipe = row_format(recipe.method), recipe.model_copy(deep=True)
    recipe.data.columns = fitting_columns([file], rows_of, recipe.data)
    rows = read_rows(file, rows_of.known_columns(recipe.data.columns))
    warnings = RowWarnings()
    warnings.add(file.warnings)
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        for row in batch:
            notes = _notes_on(row, rows_of, recipe, request)
            warnings.add(notes.warnings, notes.unused)
        asked = [_standardized(row, rows_of, recipe.data.columns) for row in batch]
        mapping = _mapping_for(asked, recipe.data.columns)
        predictions = _answer_rows(predict, replace(request, folder=file.folder, mapping=mapping), asked)
        for row, prediction in zip(batch, predictions, strict=True):
            print_json(row.fields | {"prediction": prediction.text} | prediction.fields)
    for warning in warnings.lines():
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def _notes_on(row: SourceRow, rows_of: RowFormat, recipe: Recipe, request: Request) -> Notes:
    """What the model does not see of a row. Its answer is held back on purpose, and is not named."""
    columns = Columns(row.fields, _mapping_for([row], recipe.data.columns), row.folder)
    # A bad row is reported when it is asked.
    with suppress(BadRow):
        if isinstance(recipe.data, ChatDataSettings):
            rows_of.standardize(columns)
            asked_messages(columns, request, None)
            dialogues.tools_of(columns)
            columns.use(*dialogues.ANSWER, *dialogues.CHOSEN, *dialogues.REJECTED, *columns.mapping, "image", "images")
        else:
            rows_of.read(columns, recipe.data)
        columns.note_unused()
    return columns.notes


def _mapping_for(rows: list[SourceRow], mapping: dict[str, str]) -> dict[str, str]:
    """The recipe's mapping holds where these rows have the same columns as the training data."""
    present = {key.lower() for row in rows for key in row.fields}
    return {ours: theirs for ours, theirs in mapping.items() if theirs.lower() in present}


def _standardized(row: SourceRow, rows_of: RowFormat, mapping: dict[str, str]) -> SourceRow:
    columns = Columns(row.fields, _mapping_for([row], mapping))
    try:
        rows_of.standardize(columns)
    except BadRow as problem:
        return replace(row, problem=problem)
    return replace(row, fields={key: value for key, value in columns.fields.items() if value is not None})


def _answer_rows(predict: Predict, request: Request, rows: list[SourceRow]) -> Iterator[Prediction]:
    try:
        for problem in filter(None, (row.problem for row in rows)):
            raise problem
        yield from predict(replace(request, rows=[row.fields for row in rows]))
    except BadRow as problem:
        if len(rows) == 1:
            raise UserError(describe(rows[0].file, rows[0].line, problem.detail)) from None
        # One at a time, to name the row.
        for row in rows:
            yield from _answer_rows(predict, request, [row])
