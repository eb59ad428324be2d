"""Publishing to the Hugging Face Hub: checks of access, retries, and commits that hold no local path."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from time import sleep
from typing import Any, TypeVar

import huggingface_hub as hf  # its names load on first use, which takes a third of a second

from ..errors import TransientError, TuneyardError, UserError
from ..patches import limit_hub_silence
from ..recipes.base import HubSettings
from ..store.exports import GGUFFolder
from ..store.portable import portable_configs

logger = logging.getLogger(__name__)

T = TypeVar("T")

LONGEST_WAIT = 300
LONGEST_SILENCE = 300

_NEW_TOKEN = "Set HF_TOKEN or hub.token_block to a token with write access, or run `hf auth login`."
_WEIGHTS = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*", "adapter_model.*")
# Every repository that can be loaded has one of these.
FIRST_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
USUAL_FILES = (
    *FIRST_FILES,
    *("generation_config.json", "special_tokens_map.json", "added_tokens.json", "duplex_config.json"),
    *("chat_template.jinja", "chat_template.json", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
MORE_TEMPLATES = "additional_chat_templates/*.jinja"
# What transformers and PEFT load. Left from an earlier push, one of these would mix with the new model.
_MODEL_FILES = (*_WEIGHTS, *USUAL_FILES, MORE_TEMPLATES, "*processor_config.json", "training_args.bin")
# Goes up with a GGUF file. Without it, a GGUF file in the repository is the user's own.
_GGUF_LIST = "tuneyard_gguf.json"
_GGUF_FILES = (_GGUF_LIST, str(GGUFFolder.file), str(GGUFFolder.modelfile))
_BASE_KEY = "base_model_name_or_path"
_PATH_KEY = re.compile(r"_(path|file|dir|checkpoint)$")
_LOCAL_PATH = re.compile(r"(~|\.{1,2}|[A-Za-z]:)?[/\\]")
_CACHED_MODEL = re.compile(r"[/\\]models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40,64})[/\\]?$")


def check_access(settings: HubSettings, token: str | None = None) -> str:
    """Make sure that a push would be accepted, and return the repository's full id."""
    api = client(token)
    return hub_call(describe(settings), lambda: _check_access(api, settings))


def push_model(
    folder: Path,
    card: str,
    settings: HubSettings,
    run_id: str,
    token: str | None = None,
    repo_id: str | None = None,
    gguf_files: Mapping[str, Path] | None = None,
) -> str:
    """Replace the model on the main branch in one commit, tag it, and return the repository's URL.

    Pass the `repo_id` that `check_access` returned to skip a second check.
    """
    files = public_files(folder) | dict(gguf_files or {}) | {"README.md": card.encode(errors="backslashreplace")}
    if gguf_files:
        files[_GGUF_LIST] = json.dumps({"run_id": run_id, "files": sorted(gguf_files)}).encode()
    if not any(_matches(name, _WEIGHTS) for name in files):
        raise UserError(f"{folder} holds no weights, so nothing was published. Run the recipe again to make them.")
    api = client(token)
    repo_id = open_repo(api, settings, repo_id)

    def attempt() -> str:
        # Read afresh each time: after a commit whose reply was lost there is nothing left to change.
        head = require_privacy(api.model_info(repo_id, timeout=LONGEST_SILENCE), settings).sha
        present = api.list_repo_files(repo_id, revision=head)
        ours = (*_MODEL_FILES, *(_GGUF_FILES if _GGUF_LIST in present else ()))
        stale = [name for name in present if name not in files and _matches(name, ours)]
        changes: list[hf.CommitOperation] = [*map(hf.CommitOperationDelete, stale), *additions(files)]
        try:
            return api.create_commit(repo_id, changes, commit_message=f"Publish run {run_id}", parent_commit=head).oid
        except json.JSONDecodeError as error:
            # The client parses the reply to its check of the card before it looks at the status.
            raise ConnectionError from error

    commit = hub_call(describe(settings), attempt)
    # A tag never moves: whoever pinned it keeps what they tested.
    hub_call(describe(settings), lambda: api.create_tag(repo_id, tag=f"run-{run_id}", revision=commit, exist_ok=True))
    return f"{api.endpoint}/{repo_id}"


def hub_call(what: str, call: Callable[[], T], retries: int = 5) -> T:
    """Run `call`, retrying temporary faults. `what` opens each message: a key and its value, like `model.name: a/b`."""
    from tenacity import RetryCallState, Retrying, retry_if_exception

    def trouble(state: RetryCallState) -> tuple[str, int | None]:
        return _trouble(hub_fault(state.outcome.exception() if state.outcome else None))

    retrying = Retrying(
        before=lambda state: limit_hub_silence(LONGEST_SILENCE),
        retry=retry_if_exception(lambda error: is_temporary(hub_fault(error))),
        wait=lambda state: 2 ** (state.attempt_number - 1) if (asked := trouble(state)[1]) is None else asked,
        stop=lambda state: state.attempt_number > retries or state.upcoming_sleep > LONGEST_WAIT,
        before_sleep=lambda s: logger.warning("%s: %s. Trying again in %d s.", what, trouble(s)[0], s.upcoming_sleep),
        sleep=sleep,
        reraise=True,
    )
    try:
        return retrying(call)
    except Exception as error:
        if (fault := hub_fault(error)) is None:
            raise
        # `from None`: the client's own messages can hold headers and signed URLs.
        if mistake := _mistake(fault):
            raise UserError(f"{what}: {mistake}") from None
        raise TransientError(f"{what}: {_trouble(fault)[0]}. Try again later.") from None


def client(token: str | None) -> hf.HfApi:
    token = (token or hf.get_token() or "").strip()
    if not token:
        raise UserError(f"hub.repo_id needs a Hub token, and none was found. {_NEW_TOKEN}")
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"The Hub token holds a space or another character that no token has. {_NEW_TOKEN}")
    return hf.HfApi(token=token)


def describe(settings: HubSettings) -> str:
    return f"hub.repo_id: {settings.repo_id}"


def open_repo(api: hf.HfApi, settings: HubSettings, checked_id: str | None = None) -> str:
    """The full id of the repository, which now exists and may be written to."""
    repo_id = checked_id or hub_call(describe(settings), lambda: _check_access(api, settings))
    hub_call(describe(settings), lambda: api.create_repo(repo_id, private=settings.private, exist_ok=True))
    return repo_id


def require_privacy(info: hf.ModelInfo, settings: HubSettings) -> hf.ModelInfo:
    if settings.private and not info.private:
        raise UserError(
            f"{describe(settings)}: this repository is public, and hub.private is true. "
            "Make it private, name another, or set hub.private=false to publish openly."
        )
    return info


def public_files(folder: Path) -> dict[str, Path | bytes]:
    """What is published of a model or checkpoint, by name. Configs lose local paths and gain keys, in memory only."""
    files: dict[str, Path | bytes] = {}
    portable = portable_configs(folder)
    # An adapter's folder may hold its base model too, which the Hub's loaders would not use.
    base_files = ("config.json", "model*.safetensors*") if (folder / "adapter_config.json").is_file() else ()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if _matches(name, base_files):
            continue
        # The pickled arguments and the card that PEFT generates both hold local paths, and no loader reads them.
        if path.is_file() and "/." not in f"/{name}" and path.name not in ("training_args.bin", "README.md"):
            is_config = path.name.endswith(("config.json", "trainer_state.json"))
            files[name] = _public_config(path, portable.get(name)) if is_config else path
    return files


def additions(files: dict[str, Path | bytes], prefix: str = "") -> list[hf.CommitOperationAdd]:
    return [hf.CommitOperationAdd(prefix + name, content) for name, content in files.items()]


def public_name(value: str) -> str:
    """A local path's last component, or the Hub id of a model in the download cache. Other values stay."""
    if not _LOCAL_PATH.match(value):
        return value
    if cached := _CACHED_MODEL.search(value):
        return cached[1].replace("--", "/")
    return PureWindowsPath(value).name or value  # it splits at either kind of slash


def _check_access(api: hf.HfApi, settings: HubSettings) -> str:
    if not settings.repo_id:
        raise UserError("hub.repo_id is not set. Name the repository, as in hub.repo_id=owner/name.")
    user = api.whoami(cache=True)  # the Hub limits this call strictly, so a retry reuses the answer
    repo_id = settings.repo_id if "/" in settings.repo_id else f"{user['name']}/{settings.repo_id}"
    role = ((user.get("auth") or {}).get("accessToken") or {}).get("role")
    if role == "read":
        raise UserError(f"{describe(settings)}: the Hub token is read-only. {_NEW_TOKEN}")
    try:
        info = api.model_info(repo_id, timeout=LONGEST_SILENCE)
    except hf.errors.RepositoryNotFoundError:
        if role == "write" and _may_create(user, repo_id.split("/")[0], settings):
            return repo_id
        # Only trying tells what a fine-grained token may do.
        api.create_repo(repo_id, private=settings.private, exist_ok=True)
        info = api.model_info(repo_id, timeout=LONGEST_SILENCE)
    api.auth_check(repo_id, write=True)
    require_privacy(info, settings)
    return repo_id


def _may_create(user: dict[str, Any], owner: str, settings: HubSettings) -> bool:
    """True when the account surely may create repositories under `owner`; false when its record does not say."""
    roles = {org["name"].lower(): org.get("roleInOrg") for org in user.get("orgs", [])}
    role = (roles | {user["name"].lower(): "admin"}).get(owner.lower(), "read")
    if role == "read":
        raise UserError(
            f"{describe(settings)}: the token belongs to {user['name']}, who may not create repositories under "
            f"{owner}. Name another owner, or ask {owner} for write access."
        )
    return role in ("admin", "write", "contributor")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def _public_config(path: Path, portable: dict[str, Any] | None) -> Path | bytes:
    try:
        values = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged, so nothing was published. Restore it, or train again.") from None
    public = _without_paths(portable or values)
    if path.name == "adapter_config.json" and (cached := _CACHED_MODEL.search(str(values.get(_BASE_KEY)))):
        public["revision"] = cached[2]
    return path if public == values else json.dumps(public, indent=2).encode() + b"\n"


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    # By key, because a token such as "/think" looks like a path too.
    return public_name(value) if isinstance(value, str) and _PATH_KEY.search(key) else value


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def hub_fault(error: BaseException | None) -> BaseException | None:
    """The Hub's or the network's part in `error`, which the client often wraps in another."""
    if isinstance(error, TuneyardError):
        return None
    kinds = (
        hf.errors.HTTPError,
        hf.errors.HFValidationError,
        hf.errors.FileMetadataError,
        ConnectionError,
        TimeoutError,
    )
    # When a download breaks off, Xet raises a bare RuntimeError, and a file that arrives short a bare OSError.
    broken = re.compile("CAS Client Error|Consistency check")
    return next((cause for cause in causes(error) if isinstance(cause, kinds) or broken.search(str(cause))), None)


def is_temporary(fault: BaseException | None) -> bool:
    return fault is not None and _mistake(fault) is None


def _mistake(fault: BaseException) -> str | None:
    """What is wrong and how to fix it, or None when the fault is temporary."""
    match fault:
        case hf.errors.OfflineModeIsEnabled():
            return "this needs the Hub, and HF_HUB_OFFLINE is set. Unset it."
        case hf.errors.HFValidationError():
            return "this is not a valid Hub id. Use owner/name, with letters, digits and single - _ . between them."
        case hf.errors.GatedRepoError():
            return "the repository is gated. Ask for access on its Hub page, then set HF_TOKEN or run `hf auth login`."
        case hf.errors.RepositoryNotFoundError():
            return (
                "the Hub has no such repository, or it is private. Check the spelling; for a private one, set "
                "HF_TOKEN to a token that may see it."
            )
        case hf.errors.RevisionNotFoundError():
            return "the repository has no such branch, tag or commit. Check the revision."
        case hf.errors.HfHubHTTPError():
            status = fault.response.status_code
            said = " ".join(filter(None, [str(status), *(fault.server_message or "")[:300].split()]))
            if status == 401:
                return "the Hub token is invalid or has expired. Set HF_TOKEN to a new one, or run `hf auth login`."
            if status == 403:
                return f"the Hub denied access ({said}). Use a token that has this right to the repository."
            # 412: the branch moved between our look at it and our commit.
            if status < 500 and status not in (408, 412, 429):
                return f"the Hub refused the request ({said}). Check the name and the repository's files."
    return None


def _trouble(fault: BaseException | None) -> tuple[str, int | None]:
    """A temporary fault in words, and the seconds that the Hub asked us to wait."""
    if not isinstance(fault, hf.errors.HfHubHTTPError):
        moved = ", and HF_ENDPOINT is set" if os.environ.get("HF_ENDPOINT") else ""
        return f"the connection to the Hub failed ({type(fault).__name__}){moved}", None
    response = fault.response
    trouble = f"the Hub answered {response.status_code} {response.reason_phrase}".strip()
    if (after := response.headers.get("Retry-After", "")).isdigit():
        return trouble, int(after)
    limit = hf.utils.parse_ratelimit_headers(response.headers)
    return trouble, limit.reset_in_seconds if limit and limit.remaining == 0 else None
