"""Downloads a model, adapter or tokenizer from the Hub, a mirror or the local cache, with all files from one commit.

Like `from_pretrained`, it needs no more of a server than its files. A listing, where there is one, only adds to the
names that are asked for.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

import huggingface_hub as hf

from ..errors import UserError
from ..store.prompt_defaults import ExportedDefaults
from .hub import FIRST_FILES, MORE_TEMPLATES, USUAL_FILES, causes, hub_call

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
NOT_THE_MODEL = ("consolidated*", "trainer_state.json", ExportedDefaults.file_name)
# In the order in which transformers and PEFT look for them.
_WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
_REMOTE_CLASS = re.compile(r'"(\w+)\.\w+"')  # as `auto_map` names one
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from \.([\w.]+) import|from \. import (\w+))", re.MULTILINE)
_VOCABULARY_FILE = re.compile(r"""["']([\w.-]+\.(?:json|txt|model|tiktoken))["']""")


def download_model(what: str, hub_id: str, revision: str | None, token: str | None, weights: bool) -> Path:
    """The folder in the Hub cache, which is named by its commit. `what` opens each error message."""
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", hub_id):
        raise UserError(f'{what}: "{hub_id}" is neither a folder nor a Hub id such as owner/name.')

    def attempt() -> Path:
        snapshot = _pin(what, hub_id, revision, token)
        try:
            snapshot.fetch_small_files()
            # Weights come last, so a folder that has them is complete.
            if weights:
                snapshot.fetch_weights()
        except Exception as error:
            # The cache stands in for a Hub that is away, unless it is known to lack a file.
            if not _is_unreachable(error) or snapshot.listing or (weights and not has_weights(snapshot.folder)):
                raise
        return snapshot.folder

    # The client and the flow each try again too.
    return hub_call(f"{what}: {hub_id}", attempt, retries=1)


def has_weights(folder: Path) -> bool:
    """Whether the weights are there, with every shard."""
    names = (*_named_in_config(folder), *_WEIGHT_FILES)
    first = next((name for name in names if (folder / name).is_file()), None)
    return first is not None and all((folder / shard).is_file() for shard in _shards(folder / first))


@dataclass
class _Snapshot:
    hub_id: str
    revision: str | None
    token: str | None
    folder: Path
    listing: list[str] | None = None

    def fetch_small_files(self) -> None:
        with suppress(hf.errors.HfHubHTTPError, json.JSONDecodeError):
            info = hf.HfApi(token=self.token).model_info(self.hub_id, revision=self.folder.name, timeout=30)
            self.listing = [file.rfilename for file in info.siblings or ()] or None
            # A server that answers this also serves files by commit, which saves a request for each cached one.
            self.revision = self.folder.name
        wanted = {*USUAL_FILES, *filter(_is_small_file, self.listing or ())}
        asked: set[str] = set()
        while wanted := wanted - asked:
            asked |= wanted
            wanted = {name for found in self._fetch_all(sorted(wanted)) for name in self._needed_by(found)}

    def fetch_weights(self) -> None:
        first = next(filter(self._fetch, (*_named_in_config(self.folder), *_WEIGHT_FILES)), None)
        self._fetch_all(_shards(self.folder / first) if first else [])

    def _fetch_all(self, names: list[str]) -> list[str]:
        with ThreadPoolExecutor(8) as pool:
            return [name for name, found in zip(names, pool.map(self._fetch, names), strict=True) if found]

    def _fetch(self, name: str) -> bool:
        """Whether the repository has the file."""
        if (self.folder / name).is_file():
            return True
        if self.listing is not None and name not in self.listing:
            return False
        file = _download(self.hub_id, name, self.revision, self.token)
        if file and file != self.folder / name:
            raise ConnectionError("The branch moved during the download.")
        return file is not None

    def _needed_by(self, name: str) -> list[str]:
        """The code that a config names, and the code and vocabulary files that this code names in turn."""
        if not name.endswith(("config.json", ".py")):
            return []
        text, folder = (self.folder / name).read_text(encoding="utf-8", errors="replace"), PurePosixPath(name).parent
        if name.endswith(".json"):
            classes = re.findall(r'"auto_map":\s*{[^}]*}', text)
            return [f"{module}.py" for module in _REMOTE_CLASS.findall("".join(classes))]
        modules = ["".join(groups).replace(".", "/") for groups in _RELATIVE_IMPORT.findall(text)]
        return [*(f"{folder / module}.py" for module in modules if module[0] != "/"), *_VOCABULARY_FILE.findall(text)]


def _pin(what: str, hub_id: str, revision: str | None, token: str | None) -> _Snapshot:
    """The first file decides the commit. When the Hub is away, the client takes it from the cache."""
    unreachable = None
    # Cached files first: the client retries for 23 s before it gives up a file that it cannot take from the cache.
    cached = [
        name for name in FIRST_FILES if isinstance(hf.try_to_load_from_cache(hub_id, name, revision=revision), str)
    ]
    for name in dict.fromkeys([*cached, *FIRST_FILES]):
        try:
            if file := _download(hub_id, name, revision, token, cached_only=unreachable is not None):
                return _Snapshot(hub_id, revision, token, file.parent)
        except hf.errors.LocalEntryNotFoundError as error:
            unreachable = unreachable or error
    if unreachable:
        raise unreachable
    raise UserError(f"{what}: {hub_id} has no config.json that may be read. Check the name, revision and token.")


def _download(
    hub_id: str, name: str, revision: str | None, token: str | None, cached_only: bool = False
) -> Path | None:
    """None if the repository has no such file."""
    errors = hf.errors
    try:
        return Path(hf.hf_hub_download(hub_id, name, revision=revision, token=token, local_files_only=cached_only))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        # A mirror answers with a bare 404, or with 403 if it is a bucket that may not be listed.
        if any(isinstance(e, errors.HfHubHTTPError) and e.response.status_code in (403, 404) for e in causes(error)):
            return None
        raise


def _is_unreachable(error: Exception) -> bool:
    kinds = (hf.errors.LocalEntryNotFoundError, hf.errors.OfflineModeIsEnabled, hf.utils.httpx.TransportError)
    return isinstance(error, kinds)


def _is_small_file(name: str) -> bool:
    if "/" in name:
        return fnmatch(name, MORE_TEMPLATES)
    return any(fnmatch(name, ours) for ours in SMALL_FILES) and not any(fnmatch(name, no) for no in NOT_THE_MODEL)


def _named_in_config(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return [json.loads((folder / "config.json").read_bytes())["transformers_weights"]]
    return []


def _shards(file: Path) -> list[str]:
    return sorted(set(json.loads(file.read_bytes())["weight_map"].values())) if file.suffix == ".json" else []
