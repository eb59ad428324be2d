"""What each machine of a scheduler's job does: the first runs a command, and the others join its training."""

import fcntl
import logging
import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ..errors import TuneyardError, UserError
from ..recipes import Recipe
from ..recipes.secrets import step_env
from ..store.files import is_locked
from ..worker.jobs import STOP
from . import machines
from .allocation import Allocation
from .machines import StandingOffer, new_offers

logger = logging.getLogger(__name__)

# Gives a job's sealed recipe the values that this machine can read, and the variables for its processes.
ReadSecrets = Callable[[Recipe], tuple[Recipe, Mapping[str, str]]]

_LOCK, _BEGUN = "first.lock", "begun"
# After SIGTERM. The first machine may get its own signal later, and then saves and uploads a checkpoint.
_SECONDS_TO_STAY = 110
_SECONDS_KEPT = 7 * 24 * 3600


def lead(allocation: Allocation, command: Sequence[str]) -> NoReturn:
    """Become `command`, so that the scheduler's signals and exit code are its own."""
    folder = allocation.folder
    folder.mkdir(parents=True, exist_ok=True)
    # The command inherits the lock. However it ends, the other machines see that it has.
    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.set_inheritable(lock, True)
    (folder / _BEGUN).touch()
    _remove_old_jobs(folder.parent)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise UserError(f"{command[0]} cannot be run: {error.strerror}. Put the command after --.") from None


class Follower:
    """A machine other than the first."""

    def __init__(self, allocation: Allocation, read_secrets: ReadSecrets) -> None:
        self._allocation, self._read_secrets = allocation, read_secrets
        self._stop_by: float | None = None

    def follow(self) -> bool:
        """Joins every attempt to train. True once one has finished; False if the first machine ends without that."""
        folder = self._allocation.folder
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self._wait_for_first()
        logger.info("Waiting for the first machine to start training.")
        seen: set[Path] = set()
        while is_locked(folder / _LOCK):
            if any(self._take(offer) for offer in new_offers(folder, seen)):
                return True
            self._pause()
        return False

    def _wait_for_first(self) -> None:
        folder, deadline = self._allocation.folder, time.monotonic() + machines.SECONDS_TO_GATHER
        while not (folder / _BEGUN).exists():
            if time.monotonic() > deadline:
                raise TuneyardError(
                    f"The first machine did not appear in {folder} within {machines.SECONDS_TO_GATHER / 60:.0f} "
                    f"minutes. {machines.WHY_ABSENT}"
                )
            self._pause()

    def _take(self, offer: StandingOffer) -> bool:
        """Whether training finished. A refusal goes to the flow, whose log is the one that people read."""
        rank = self._allocation.rank
        try:
            job = offer.job()
            recipe, secrets = self._read_secrets(job.recipe)
            _require_written_secrets(recipe)
            topology = offer.topology(recipe)
        except FileNotFoundError:
            offer.answer(rank, f"It cannot see {offer.job_folder}. Put output_dir in a folder that all machines share.")
            return False
        except UserError as error:
            offer.answer(rank, str(error))
            return False
        offer.answer(rank)
        while offer.stands() and not offer.is_accepted_by_all():
            self._pause()
        # The job's folder vanishes with a withdrawn offer.
        with suppress(FileNotFoundError):
            if offer.stands():
                with offer.training(job, topology, rank, secrets) as tree:
                    while offer.stands() and not tree.wait(machines.SECONDS_BETWEEN_LOOKS):
                        tree.remember()
                        if self._stop_by is not None:
                            # A checkpoint needs every process, so this machine stays for it.
                            (offer.job_folder / STOP).touch()
                            if time.monotonic() > self._stop_by:
                                break
        # The first machine's processes may still be saving the model.
        while offer.stands():
            self._pause()
        return job.run.training() is not None

    def _on_sigterm(self, *_: object) -> None:
        self._stop_by = self._stop_by or time.monotonic() + _SECONDS_TO_STAY

    def _pause(self) -> None:
        if self._stop_by is not None:
            # It ends as a failure, so that the job does not go on without it. Slurm then kills the others at once.
            while time.monotonic() < self._stop_by and is_locked(self._allocation.folder / _LOCK):
                time.sleep(machines.SECONDS_BETWEEN_LOOKS)
            raise TuneyardError("This machine was stopped. The next attempt goes on from the last checkpoint.")
        time.sleep(machines.SECONDS_BETWEEN_LOOKS)


def _require_written_secrets(recipe: Recipe) -> None:
    """A value that was written in the recipe is known to the first machine alone. The others must not go without."""
    for name in sorted(recipe.compute.env.keys() - step_env(recipe).keys() - os.environ.keys()):
        if recipe.compute.env[name].startswith("${TUNEYARD_ENV_"):
            raise UserError(
                f"compute.env.{name} may be a secret, so it is not passed between machines. Set it in the job's "
                "environment."
            )


def _remove_old_jobs(jobs: Path) -> None:
    """A job cannot clear up after itself: a machine that starts late must still find that the first has ended."""
    for begun in jobs.glob(f"*/{_BEGUN}"):
        with suppress(OSError):
            if time.time() - begun.stat().st_mtime > _SECONDS_KEPT and not is_locked(begun.with_name(_LOCK)):
                shutil.rmtree(begun.parent)
