"""Uploads of checkpoints to a side branch of the Hub repository, in the background."""

import logging
import re
import shutil
import tempfile
import threading
from collections import deque
from multiprocessing.pool import ThreadPool
from pathlib import Path

import huggingface_hub as hf

from ..errors import TuneyardError, UserError
from ..recipes.base import HubSettings
from ..store.checkpoints import shards_folder
from ..store.files import link_or_copy
from . import hub

logger = logging.getLogger(__name__)

BRANCH = "checkpoints"
MOST_WAITING = 2  # beside the one being uploaded
_STAGED = "upload-"


class CheckpointUploader:
    """Uploads each submitted checkpoint to `<run_id>/<its name>/`. No failure reaches the caller but as a warning."""

    def __init__(self, settings: HubSettings, run_id: str, staging: Path) -> None:
        self._settings = settings
        self._run_id = run_id
        self._staging = staging
        self._repo_id: str | None = None
        self._warnings: list[str] = []
        self._waiting: deque[Path] = deque()
        self._lock = threading.Lock()
        self._given_up = False
        for left_by_a_kill in staging.glob(f"{_STAGED}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        # Unlike those of concurrent.futures, its threads are daemons: a process that fails does not stay for uploads.
        self._pool = ThreadPool(1)

    def submit(self, checkpoint: Path) -> None:
        """Queue a checkpoint. The caller may delete it as soon as this returns."""
        if self._given_up:
            return
        try:
            staged = _stage(checkpoint, self._staging)
        except OSError as error:
            self._warn(f"{checkpoint.name} was not uploaded: it could not be set aside ({error}).")
            return
        with self._lock:
            self._waiting.append(staged)
            skipped = self._waiting.popleft() if len(self._waiting) > MOST_WAITING else None
        self._pool.apply_async(self._upload_next)
        if skipped:
            _discard(skipped)
            self._warn(f"{skipped.name} was not uploaded: checkpoints are saved faster than the Hub takes them.")

    def close(self) -> list[str]:
        """Wait for the uploads that are left, and return a warning for whatever did not arrive."""
        self._pool.close()
        self._pool.join()
        return list(self._warnings)

    def _upload_next(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            staged = self._waiting.popleft()
        try:
            if not self._given_up:
                self._upload(staged)
        except UserError as error:
            self._given_up = True
            self._warn(f"{staged.name} and later checkpoints were not uploaded. {error}")
        except Exception as error:
            reason = error if isinstance(error, TuneyardError) else f"The upload raised {type(error).__name__}."
            self._warn(f"{staged.name} was not uploaded. {reason}")
        finally:
            _discard(staged)

    def _upload(self, staged: Path) -> None:
        from huggingface_hub.utils import disable_progress_bars

        api, what = hub.client(None), hub.describe(self._settings)
        repo_id = self._repo_id = self._repo_id or hub.open_repo(api, self._settings)
        # The shards' index is a hidden file.
        index = {path.relative_to(staged).as_posix(): path for path in shards_folder(staged).glob(".*")}
        files = hub.public_files(staged) | index
        place = f"{self._run_id}/{staged.name}"

        def attempt() -> None:
            hub.require_privacy(api.model_info(repo_id, timeout=hub.LONGEST_SILENCE), self._settings)
            if all(branch.name != BRANCH for branch in api.list_repo_refs(repo_id).branches):
                # From the first commit, so that the branch does not begin as a copy of the released model.
                first = api.list_repo_commits(repo_id)[-1].commit_id
                api.create_branch(repo_id, branch=BRANCH, revision=first, exist_ok=True)
            present = api.list_repo_files(repo_id, revision=BRANCH) if self._settings.keep_checkpoints else []
            changes: list[hf.CommitOperation] = [*map(hf.CommitOperationDelete, self._outdated(present, place))]
            changes += hub.additions(files, f"{place}/")
            api.create_commit(repo_id, changes, commit_message=f"Add {place}", revision=BRANCH)

        with disable_progress_bars():  # they would tear the trainer's
            hub.hub_call(what, attempt)
        logger.info("Uploaded %s to the branch %s of %s.", staged.name, BRANCH, repo_id)

    def _outdated(self, present: list[str], new: str) -> list[str]:
        """The files of this run's oldest checkpoints, for which `new` leaves no room."""
        pattern = re.compile(rf"{re.escape(self._run_id)}/checkpoint-(\d+)/")
        steps = {name: int(found[1]) for name in present if (found := pattern.match(name)) and found[0] != f"{new}/"}
        kept = sorted(set(steps.values()), reverse=True)[: (self._settings.keep_checkpoints or 1) - 1]
        return [name for name, step in steps.items() if step not in kept]

    def _warn(self, warning: str) -> None:
        logger.warning("%s", warning)
        self._warnings.append(warning)


def _stage(checkpoint: Path, staging: Path) -> Path:
    staging.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(prefix=_STAGED, dir=staging)) / checkpoint.name
    try:
        return shutil.copytree(checkpoint, staged, copy_function=link_or_copy)
    except OSError:
        _discard(staged)
        raise


def _discard(staged: Path) -> None:
    shutil.rmtree(staged.parent, ignore_errors=True)
