"""All that a killed command can change: files, the stand-in Hub and the S3 bucket."""

import copy
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from support.hub_server import HubServer

Seen = dict[str, Any]

# These say when and how the work was done, and not what came of it.
_HISTORY = {
    *("created", "began", "released_at", "train_seconds", "peak_memory_bytes"),
    *("resumed_from_step", "cached", "unchanged"),
}
# Of these only the name counts: logs, Python's pickles, and records of Prefect's ids.
_ANY_CONTENT = ("*.log", "*.pt", "*.pth", "*.bin", "*/.artifacts.json", "*/.mirror.json")
# Empty locks, and a note for each flow run that ended.
_UNSEEN = ("*.lock", "*/.flow-runs*", "tmp/torchinductor*")


class World:
    def __init__(self, folder: Path, hub: HubServer, s3: Any = None) -> None:
        self.folder, self.hub, self.s3 = folder, hub, s3
        self.disk, self.temporary = folder / "runs", folder / "tmp"
        self._saved = folder.with_name(f"{folder.name}-saved")
        for path in (self.disk, self.temporary):
            path.mkdir(parents=True)
        hub.repos = {}

    @property
    def env(self) -> dict[str, str]:
        # The locks on ports stay those of the host, whose other runs use the same ports.
        locks = os.environ.get("TUNEYARD_LOCK_DIR") or f"{tempfile.gettempdir()}/tuneyard-locks"
        folders = {"TUNEYARD_WORK_DIR": str(self.disk), "TMPDIR": str(self.temporary), "TUNEYARD_LOCK_DIR": locks}
        return self.hub.env | folders

    def save(self) -> None:
        self._repos, self._objects = copy.deepcopy(self.hub.repos), self._bucket()
        shutil.copytree(self.disk, self._saved, symlinks=True)

    def restore(self) -> None:
        self.hub.repos = copy.deepcopy(self._repos)
        self.hub.forget_uploads()
        self.lose_disk()
        shutil.copytree(self._saved, self.disk, symlinks=True, dirs_exist_ok=True)
        if self.s3:
            self.s3.replace_objects(self._objects)

    def lose_disk(self) -> None:
        for path in (self.disk, self.temporary):
            shutil.rmtree(path)
            path.mkdir()

    def seen(self) -> Seen:
        """By name, what a user or a server would find. With a bucket, the local disk is only its cache."""
        seen: Seen = {}
        for path in (*self.disk.rglob("*"), *self.temporary.rglob("*")):
            name = path.relative_to(self.folder).as_posix()
            if self.s3 and path.is_relative_to(self.disk) and ".partial-" not in name:
                continue
            if path.is_symlink():
                seen[name] = f"a link to {path.readlink()}"
            else:
                seen[name] = _content(name, path.read_bytes()) if path.is_file() else "a folder"
        for name, repo in self.hub.repos.items():
            commits = repo.branches["main"]
            seen[f"Hub {name}"] = {
                "commits": [commit.message for commit in commits],
                "tags": {tag: [commit.sha for commit in commits].index(sha) for tag, sha in repo.tags.items()},
            }
            seen |= {f"Hub {name}/{file}": _content(file, content) for file, content in repo.files().items()}
        seen |= dict(self._seen_in_bucket())
        return {name: one for name, one in seen.items() if not any(fnmatch(name, pattern) for pattern in _UNSEEN)}

    def _bucket(self) -> dict[str, bytes]:
        return self.s3.objects() if self.s3 else {}

    def _seen_in_bucket(self) -> Iterator[tuple[str, Any]]:
        """The plain copies, the files that the newest versions list, and every object that nothing lists."""
        objects = self._bucket()
        journals = {name.rpartition("/")[0]: name for name in sorted(objects) if re.search(r"/\d{12}\.json$", name)}
        unlisted = objects.keys() - journals.values()
        for journal, newest in journals.items():
            version, folder = json.loads(objects[newest]), journal.rpartition("/")[0]
            yield f"S3 {journal}", {"links": version["links"]}
            for file, entry in version["files"].items():
                unlisted.discard(key := f"{folder}/.objects/{entry.get('key')}")
                content = objects.get(key, b"lost") if entry.get("key") else entry["text"].encode()
                yield f"S3 {journal}: /{file}", _content(f"/{file}", content)
        for name in unlisted:
            yield f"S3 {name}", _content(name, objects[name])


def differences(expected: Any, found: Any, where: str = "") -> list[str]:
    if isinstance(expected, dict) and isinstance(found, dict):
        lines = [f"{where}{name} is missing" for name in expected.keys() - found.keys()]
        lines += [f"{where}{name} is left" for name in found.keys() - expected.keys()]
        for name in expected.keys() & found.keys():
            lines += differences(expected[name], found[name], f"{where}{name}: ")
        return sorted(lines)
    return [] if expected == found else [f"{where}{str(found)[:200]} in place of {str(expected)[:200]}"]


def _content(name: str, content: bytes) -> Any:
    if any(fnmatch(name, pattern) for pattern in _ANY_CONTENT):
        return "a file"
    if name.endswith(".html"):
        return re.findall(r"<title>.*</title>|</html>", content.decode())
    if name.endswith(".json") and not name.endswith("tokenizer.json"):
        try:
            return _without_history(json.loads(content))
        except ValueError:
            return "a file that is cut short"
    if name.endswith("README.md"):
        content = re.sub(rb" in [\d,]+ s;", b"", content)  # how long it trained
    return hashlib.sha256(content).hexdigest()


def _without_history(value: Any) -> Any:
    if isinstance(value, list):
        return {str(place): _without_history(item) for place, item in enumerate(value)}
    if not isinstance(value, dict):
        return value
    kept = {name: _without_history(item) for name, item in value.items() if name not in _HISTORY}
    return kept | {name: bool(kept[name]) for name in ("rolled_back_at",) if name in kept}
