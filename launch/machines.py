"""Training on several machines that share the runs' folder: the flow offers its job there, and the others join it."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..errors import TuneyardError, UserError
from ..recipes import Recipe
from ..recipes.secrets import sealed, secret_values, warn_of_unset_variables, with_secret_values
from ..store.files import is_locked, locked, write_text
from ..store.locations import require_shared_work_folder
from ..store.records import StoredRecord
from ..store.runs import ReleaseLine
from ..worker.jobs import JOB, Assignment, TrainJob
from .allocation import current_allocation
from .commands import Command, leased_command
from .processes import ProcessTree, started
from .topology import Topology, topology_of

logger = logging.getLogger(__name__)

# A new node has to boot and pull the image, while the machines that are there hold their GPUs.
SECONDS_TO_GATHER = 1800.0
SECONDS_BETWEEN_LOOKS = 1.0
WHY_ABSENT = "Check that the cluster has room for all at once, and that all can mount the volume (ReadWriteMany)."

_OFFER, _LOCK, _ANSWER = "offer.json", "offer.lock", "answer-"


class _Offer(StoredRecord):
    address: str
    port: int
    machines: int
    processes: int  # on each
    job_folder: Path | None = None  # where that is not the offer's own


class StandingOffer:
    """An offer as another machine sees it. The flow may withdraw it at any moment, and its files then vanish."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._terms = folder, _Offer.model_validate_json((folder / _OFFER).read_bytes())
        self.job_folder = self._terms.job_folder or folder

    def stands(self) -> bool:
        return is_locked(self.folder / _LOCK)

    def job(self) -> TrainJob:
        job = Assignment.model_validate_json((self.job_folder / JOB).read_bytes()).jobs[0]
        assert isinstance(job, TrainJob)
        if not job.run.folder.is_dir():
            raise UserError(
                f"The first machine has this run at {job.run.folder}. Mount output_dir at the same path here."
            )
        return job

    def topology(self, recipe: Recipe) -> Topology:
        warn_of_unset_variables(recipe)
        topology, terms = topology_of(recipe), self._terms
        if topology.gpus and len(topology.gpus) < terms.processes:
            raise UserError(f"Each machine needs {terms.processes} GPUs, and this one has {len(topology.gpus)}.")
        return replace(topology, processes=terms.processes, address=terms.address)

    def free_rank(self) -> int | None:
        return next((rank for rank in range(1, self._terms.machines) if _claim(self.folder / f"machine-{rank}")), None)

    def answer(self, rank: int, refusal: str = "") -> None:
        write_text(self.folder / f"{_ANSWER}{rank}", refusal)

    def is_accepted_by_all(self) -> bool:
        return list(_answers(self.folder).values()) == [""] * (self._terms.machines - 1)

    @contextmanager
    def training(
        self, job: TrainJob, topology: Topology, rank: int, secrets: Mapping[str, str]
    ) -> Iterator[ProcessTree]:
        terms = self._terms
        logger.info("Joining run %s as machine %d of %d.", job.run.id, rank + 1, terms.machines)
        with leased_command(topology) as command:
            command = replace(command, accelerate=topology.accelerate_config(terms.processes, terms.port, rank))
            with started(command, self.job_folder, job.run.machine_log(rank), secrets) as tree:
                yield tree


@contextmanager
def offered(command: Command, job_folder: Path) -> Iterator[None]:
    """The offer stands for as long as its lock is held, so it ends with a killed flow."""
    config, machines = command.accelerate, command.accelerate["num_machines"]
    address, port = config["main_process_ip"], config["main_process_port"]
    offer = _Offer(address=address, port=port, machines=machines, processes=command.processes // machines)
    # A scheduler's job has a folder of its own, so that two runs of one recipe never take each other's machines.
    allocation = current_allocation()
    folder = allocation.folder / job_folder.name if allocation else job_folder
    with locked(folder / _LOCK, "the job"):
        if allocation:
            offer.model_copy(update={"job_folder": job_folder}).write(folder / _OFFER)
            _wait_for_answers(folder, machines)
        else:
            offer.write(folder / _OFFER)
            logger.info("Training starts once `tuneyard join RECIPE` runs on %d more of the machines.", machines - 1)
        yield


def new_offers(place: Path, seen: set[Path]) -> Iterator[StandingOffer]:
    """Adds them to `seen`."""
    for folder in {file.parent for file in place.glob(f"*/{_OFFER}")} - seen:
        seen.add(folder)
        with suppress(FileNotFoundError):
            if (offer := StandingOffer(folder)).stands():
                yield offer


def join(recipe: Recipe) -> None:
    """Work as one more machine until a training with the recipe's name has finished. Retries are joined too."""
    require_shared_work_folder(recipe.output_dir)
    logger.info("Waiting for a run of %s to start training.", recipe.release_name)
    seen: set[Path] = set()
    while True:
        for offer in new_offers(ReleaseLine.of(recipe).meeting_place, seen):
            with suppress(FileNotFoundError):
                if _work_on(offer.folder, recipe):
                    return
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _work_on(folder: Path, own: Recipe) -> bool:
    """Whether training finished. The job holds no secrets, so they come from this machine's `own` recipe."""
    offer = StandingOffer(folder)
    job = offer.job()
    topology = offer.topology(with_secret_values(job.recipe, secret_values(sealed(own))))
    if (rank := offer.free_rank()) is None:
        return False
    with offer.training(job, topology, rank, {}) as tree:
        while offer.stands() and not tree.wait(SECONDS_BETWEEN_LOOKS):
            tree.remember()
    # The first machine's processes may still be saving the model.
    while offer.stands():
        time.sleep(SECONDS_BETWEEN_LOOKS)
    return job.run.training() is not None


def _wait_for_answers(folder: Path, machines: int) -> None:
    """Left to torch's rendezvous, an absent machine would time out in every retry, with no word of the cause."""
    logger.info("Waiting for the job's other machines.")
    deadline = time.monotonic() + SECONDS_TO_GATHER
    while True:
        answers = _answers(folder)
        for rank, refusal in answers.items():
            if refusal:
                raise UserError(f"Machine {rank + 1} of {machines} cannot train. {refusal}")
        if len(answers) == machines - 1:
            return
        if time.monotonic() > deadline:
            raise TuneyardError(
                f"Only {len(answers) + 1} of {machines} machines came within {SECONDS_TO_GATHER / 60:.0f} minutes. "
                f"{WHY_ABSENT}"
            )
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _answers(folder: Path) -> dict[int, str]:
    """By rank: why that machine cannot train, or nothing if it can."""
    files = folder.glob(f"{_ANSWER}*")
    return {int(file.name.removeprefix(_ANSWER)): file.read_text(encoding="utf-8") for file in files}


def _claim(path: Path) -> bool:
    with suppress(FileExistsError):
        path.mkdir()
        return True
    return False
