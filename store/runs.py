"""The folder of a run, and the folder of all runs and releases with one name."""

import errno
import filecmp
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..errors import DamagedFile, NewerFormat, UserError
from ..recipes import Recipe, load_recipe
from ..recipes.fields import is_url
from ..recipes.loading import dump_recipe
from ..recipes.secrets import sealed
from . import leases, mirror
from .checkpoints import all_checkpoints, is_whole, read_state, step_of, surplus
from .exports import link_release
from .files import is_locked, link_to, locked, path_in_folder, remove_abandoned, write_text
from .locations import address, is_mirrored, local_path
from .objects import ObjectStore
from .prepared import DROPPED, TRAINED_GROUPS
from .records import (
    DataSummary,
    Evaluation,
    PromptDefaults,
    Record,
    RunResult,
    Scores,
    StartingModel,
    StoredRecord,
    Training,
    Verdict,
    warn_once,
)
from .registry import Push, Pushes, Registry, Release

logger = logging.getLogger(__name__)

_REPAIR = "Restore it from a copy, or run that run's recipe again."


class Lineage(Record):
    """How a run continues from a release with the same name."""

    parent: str  # that release's run id
    request: dict[str, Any]  # the identity that the run would have had from the recipe's own model


def _data_key(fields: dict[str, Any]) -> str:
    return fields["identity"].get("data", "")


class RunInfo(StoredRecord):
    """What the run started from."""

    file_name = "run.json"

    run_id: str
    created: datetime
    identity: dict[str, Any]  # all that decides the weights
    start: StartingModel
    data: DataSummary
    # The first release stored neither, and used the identity's `data` for both.
    inputs_key: str = Field(default_factory=_data_key)  # of the files and settings that it was last run on
    prepared_name: str = Field(default_factory=_data_key)  # of their prepared data in the cache
    lineage: Lineage | None = None
    has_feed: bool = False  # whether a digest of its feed was stored; the first release stored none
    prompt_defaults: PromptDefaults | None = None  # what all training rows had; the first release did not store it
    # By recipe key, what stands for a model such as a teacher in the keys of its scores. None in older runs.
    scoring_models: dict[str, str] | None = None

    @property
    def request(self) -> dict[str, Any]:
        return self.lineage.request if self.lineage else self.identity


@dataclass(frozen=True)
class Run:
    folder: Path

    model = path_in_folder("model")
    last_model = path_in_folder("last_model")
    merged_model = path_in_folder("merged")
    checkpoints = path_in_folder(mirror.CHECKPOINTS)
    staged_uploads = path_in_folder("checkpoints/.uploading")
    reference = path_in_folder("reference")
    teacher_answers = path_in_folder("teacher_answers.jsonl")
    recipe_file = path_in_folder("recipe.yaml")
    log = path_in_folder("train.log")
    export_log = path_in_folder("export.log")
    metrics = path_in_folder("metrics.csv")
    report = path_in_folder("report.html")
    predictions = path_in_folder("predictions.csv")
    charts = path_in_folder("charts")
    dropped_rows = path_in_folder(DROPPED)
    groups_file = path_in_folder(TRAINED_GROUPS)
    announced = path_in_folder(".announced")
    wandb_step = path_in_folder("wandb/next_step")
    tracked_results = path_in_folder(".tracked")
    tracked_trial = path_in_folder(".tracked-trial")
    tensorboard = path_in_folder("tensorboard")
    lock = path_in_folder(".lock")

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def release_line(self) -> "ReleaseLine":
        return ReleaseLine(self.folder.parent)

    def exists(self) -> bool:
        """Also if it is damaged."""
        return any((self.folder / name).is_file() for name in (RunInfo.file_name, Training.file_name, TRAINED_GROUPS))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.lock, what := f"run {self.id}"), leases.run_lease(self.folder, what):
            yield

    def is_busy(self) -> bool:
        """Whether a command holds its lock, on any machine."""
        return is_locked(self.lock) or mirror.is_leased_elsewhere(self.folder)

    def last_written(self) -> float:
        """In seconds since 1970."""
        if stored := mirror.stored_files(self.folder):
            return max(entry.modified_ns for entry in stored.values()) / 1e9
        return max(path.stat().st_mtime for path in (self.folder, self.checkpoints) if path.exists())

    def fetch_checkpoints(self) -> None:
        """From object storage, before training. The caller holds the run's lock."""
        mirror.fetched(self.checkpoints)
        # Those that training deletes from now on are deleted there too.
        leases.upload(self.folder)

    def drop_pruned_checkpoints(self, limit: int) -> None:
        """From object storage, which a kill may have kept from learning of it. The caller holds the run's lock."""
        stored = {self.checkpoints / Path(name).parts[1] for name in mirror.stored_files(self.checkpoints)}
        stored, here = {one for one in stored if one.match("checkpoint-*")}, all_checkpoints(self.checkpoints)
        # Only the last checkpoint knows which is the best.
        if stored and here and step_of(here[-1]) >= max(map(step_of, stored)) and is_whole(here[-1]):
            for checkpoint in set(surplus({*stored, *here}, limit, read_state(here[-1])[1])) - set(here):
                leases.remove_everywhere(checkpoint)

    def clear_up(self) -> None:
        """Delete what killed commands left half written."""
        for folder in (self.folder, *self.folder.glob("[!.]*/")):
            remove_abandoned(folder)

    def machine_log(self, rank: int) -> Path:
        return self.folder / f"train-machine-{rank}.log"

    def info(self) -> RunInfo:
        try:
            return RunInfo.read(self.folder / RunInfo.file_name)
        except DamagedFile as error:
            raise DamagedFile(f"{error} {_REPAIR}") from None

    def is_readable(self) -> bool:
        try:
            return bool(self.info())
        except DamagedFile as error:
            warn_once(f"Run {self.id} is passed over: {error}")
            return False

    def recipe(self) -> Recipe:
        # A file that is cut short may still be valid YAML, and defaults would then take the place of its last keys.
        text = self.recipe_file.read_bytes() if self.recipe_file.is_file() else b""
        if b"\n  env:" not in text or not text.endswith(b"\n"):
            raise DamagedFile(f"{self.recipe_file} is missing or cut short. {_REPAIR}")
        return sealed(load_recipe(self.recipe_file))  # the first release stored keys as they were given

    def recipe_here(self) -> Recipe:
        """With the `output_dir` that the run is in now. It may have moved, and its cache with it."""
        return self.recipe().model_copy(update={"output_dir": str(self.release_line.folder.parent)})

    def save_recipe(self, recipe: Recipe) -> None:
        write_text(self.recipe_file, dump_recipe(sealed(recipe)))

    def training(self) -> Training | None:
        """How the model was made, if training has finished and the model is whole.

        Of a run in object storage, this fetches all but the weights. Read those from `mirror.fetched(run.model)`.
        """
        if (training := Training.stored_in(self.folder)) is None:
            return None
        mirror.fetch_all_but_weights(self.folder)
        return training if mirror.is_whole(self.model, training.files) else None

    def finished_training(self) -> Training:
        training = self.training()
        if training is None:
            raise UserError(
                f"{address(self.folder)} has no trained model, or the model or its {Training.file_name} is damaged. "
                "Run its recipe again to finish or repair it."
            )
        return training

    def make_way_for(self, checkpoint: Path, model_hash: str) -> None:
        """Before a checkpoint is saved as the model. One that was judged or released is only replaced by itself."""
        earlier = Training.stored_in(self.folder)
        released = [one.model_hash for one in self.release_line.registry().releases if one.run_id == self.id]
        if released or (self.verdict() and self.model.exists()):
            pairs = [(file, self.model / file.name) for file in checkpoint.glob("*.safetensors")]
            same_weights = pairs and all(old.is_file() and filecmp.cmp(new, old, shallow=False) for new, old in pairs)
            if not same_weights and model_hash not in (*released, earlier and earlier.model_hash):
                raise UserError(
                    f"Run {self.id} is damaged, and training it again gave other weights than the gate judged. "
                    f"Restore {address(self.folder)} from a copy, or run with --fresh to have the new weights judged."
                )
        if earlier and earlier.model_hash != model_hash:
            (self.folder / Training.file_name).unlink()

    def damage(self, needs_scores: bool) -> str | None:
        """Why a new model cannot be compared with this run's, if there is a reason."""
        try:
            self.finished_training(), self.info(), self.recipe(), self.own_groups()
            if needs_scores and self.info().data.rows.test and self.scores(self.evaluation().after) is None:
                return f"Its own scores in {address(self.folder)} are missing. {_REPAIR}"
        except NewerFormat:
            raise
        except UserError as error:
            return str(error)
        return None

    def own_groups(self) -> NDArray[np.uint64]:
        mirror.fetch_all_but_weights(self.groups_file)
        try:
            return np.load(self.groups_file)
        except (ValueError, EOFError, FileNotFoundError):
            raise DamagedFile(f"{address(self.groups_file)} is missing or damaged. {_REPAIR}") from None

    def trained_groups(self) -> Iterator[NDArray[np.uint64]]:
        """The groups of rows that this run trained on, then those of each run whose model it continued from."""
        run: Run | None = self
        try:
            while run:
                yield run.own_groups()
                info = run.info()
                path = (info.start.adapter or info.start.base).path
                parent = run.release_line.run(info.lineage.parent) if info.lineage else None
                run = parent or (find_run(address(path)) if path else None)
        except DamagedFile as error:
            # Test rows keep their split, so this matters only if the split was changed since.
            warn_once(f"The gate cannot tell which test rows an earlier run trained on: {error}")

    def evaluation(self) -> Evaluation:
        return Evaluation.stored_in(self.folder) or Evaluation()

    def scores_file(self, key: str) -> Path:
        return self.folder / "scores" / f"{key}.json"

    def scores(self, key: str | None) -> Scores | None:
        return Scores.read_if_present(self.scores_file(key)) if key else None

    def obtain_scores(self, key: str, test_tokens: str) -> bool:
        """Whether the run has these scores. They are copied from another run that scored the same model and tokens."""
        if (own := self.scores(key)) and own.test_tokens in (None, test_tokens):
            return True
        for folder in self.release_line.folder.glob("[!.]*/"):
            if (scores := Run(folder).scores(key)) and scores.test_tokens == test_tokens:
                scores.write(self.scores_file(key))
                return True
        return False

    def result(self) -> RunResult | None:
        """The stored result, with the paths that the folder has now."""
        result = RunResult.stored_in(self.folder)
        return result and result.model_copy(update={"run_dir": self.folder, "model_dir": self.model})

    def verdict(self) -> Verdict | None:
        """The result holds a copy, so that losing a file overturns no refusal."""
        return Verdict.stored_in(self.folder) or (result.gate if (result := self.result()) else None)


@dataclass(frozen=True)
class ReleaseLine:
    """The runs that share a name, and their releases. One of those is current."""

    folder: Path

    current_link = path_in_folder("current")
    registry_copy = path_in_folder(".registry-copy.json")
    lock = path_in_folder(".registry.lock")
    retrain_lock = path_in_folder(".retrain.lock")
    sweep_lock = path_in_folder(".sweep.lock")
    new_run_lock = path_in_folder(".new.lock")
    meeting_place = path_in_folder(".machines")  # where other machines find a job to join

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(local_path(recipe.output_dir) / recipe.release_name)

    @property
    def name(self) -> str:
        return self.folder.name

    def run(self, run_id: str) -> Run:
        return Run(self.folder / run_id)

    def all_runs(self) -> list[Run]:
        """By id, with the damaged ones."""
        return list(filter(Run.exists, map(Run, sorted(self.folder.glob("[!.]*")))))

    def runs(self) -> list[Run]:
        """Oldest first, without those whose record is damaged."""
        return sorted(filter(Run.is_readable, self.all_runs()), key=lambda run: run.info().created)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock under which the current release is compared with and replaced."""
        with locked(self.lock, what := f"the releases of {self.name}"), leases.line_lease(self.folder, what):
            yield

    def is_busy(self) -> bool:
        """Whether a command holds that lock, on any machine."""
        return is_locked(self.lock) or mirror.is_leased_elsewhere(self.folder)

    @contextmanager
    def retraining(self, wait: bool) -> Iterator[bool]:
        """One retraining of a name at a time. Yields False if there is another, and it is not to `wait`."""
        if not wait and is_locked(self.retrain_lock):
            yield False
            return
        with (
            locked(self.retrain_lock, self.name),
            leases.bare_lease(self.folder / ".retraining", self.name, wait) as is_taken,
        ):
            yield is_taken

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """One sweep of a name at a time. Another could train a shared trial past the step at which it is compared."""
        what = f"a sweep of {self.name}"
        with locked(self.sweep_lock, what), leases.bare_lease(self.folder / ".sweeping", what, wait=True):
            yield

    def is_sweeping(self) -> bool:
        """On this machine."""
        return is_locked(self.sweep_lock)

    def pulled(self) -> Self:
        """With the records that object storage has now."""
        mirror.pull_all(self.folder)
        return self

    def current_release(self) -> Run | None:
        """As of now. Object storage is asked for that run alone, so this may be called every few seconds."""
        mirror.pull_current(self.folder)
        current = self.registry().current
        return self.run(current) if current else None

    def require_safe_storage(self) -> None:
        if is_mirrored(self.folder):
            ObjectStore(address(self.folder)).require_conditional_writes()

    def registry(self) -> Registry:
        """A lost registry is recovered. It must never make the next model a first release."""
        if (registry := Registry.stored_in(self.folder)) and registry.current:
            return registry
        registry = Registry.read_if_present(self.registry_copy) or self._registry_from_runs()
        if registry.current:
            warn_once(f"{self.folder / Registry.file_name} is lost, and is recovered: {registry.current} is current.")
        return registry

    def _registry_from_runs(self) -> Registry:
        """Version 0.1.0 kept no copy. Its runs' results say what was released, and the link says what is current."""
        releases = []
        for run in self.all_runs():
            if (result := run.result()) and (result.released or result.gate.passed):
                info = RunInfo.stored_in(run.folder)
                when = info.created if info else datetime.fromtimestamp(run.folder.stat().st_mtime, UTC)
                releases.append(
                    Release(run_id=run.id, released_at=when, rolled_back_at=None if result.released else when)
                )
        if self.current_link.is_symlink():
            linked = self.current_link.readlink().parent.name
            when = max(
                [
                    datetime.fromtimestamp(self.current_link.lstat().st_mtime, UTC),
                    *(one.released_at for one in releases),
                ]
            )
            releases = [*(one for one in releases if one.run_id != linked), Release(run_id=linked, released_at=when)]
        registry = Registry(releases=sorted(releases, key=lambda release: release.released_at))
        registry.current = next(reversed(registry.standing), None)
        return registry

    def save(self, registry: Registry) -> None:
        """Make the registry's file, its copy and the link say this, where they do not. The caller holds the lock."""
        remove_abandoned(self.folder)
        if registry.current:
            self._write(registry, registry.current)
        leases.upload(self.folder)

    def save_pushes(self, pushes: Pushes) -> None:
        """The caller holds the lock."""
        pushes.save_in(self.folder)
        leases.upload(self.folder)

    def _write(self, registry: Registry, current: str) -> None:
        if Registry.read_if_present(self.registry_copy) != registry:
            registry.write(self.registry_copy)
        if Registry.stored_in(self.folder) != registry:
            registry.save_in(self.folder)
        is_copy = self.current_link.is_dir() and not self.current_link.is_symlink()
        if is_copy and self.run(current).training() is None:
            warn_once(f"The current release is damaged, so {self.current_link}, a folder of its own, is left alone.")
            return
        try:
            link_to(Run(Path(current)).model, self.current_link)
            link_release(self.run(current).folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            warn_once(f"{self.current_link} cannot be linked ({error.strerror}). The registry names the current run.")

    def forget_if_emptied(self) -> None:
        """`rm -r NAME/*` starts a name anew, and leaves the hidden copy of the registry behind."""
        if not any(self.folder.glob("[!.]*")):
            self.registry_copy.unlink(missing_ok=True)

    def pushes(self) -> Pushes:
        """If the record is lost, each repository that a run was published to may hold any model."""
        if (pushes := Pushes.stored_in(self.folder)) is None:
            pushes = Pushes()
            for run in self.all_runs():
                with suppress(DamagedFile):
                    if (result := run.result()) and result.hub_url and (hub := run.recipe().hub).repo_id:
                        pushes.repos[hub.repo_id] = Push(run_id=run.id, hub=hub)
        return pushes


def runs_under(output_dir: Path | str) -> list[Run]:
    """The runs of every release line there."""
    return [run for folder in sorted(local_path(output_dir).glob("[!.]*")) for run in ReleaseLine(folder).runs()]


def run_holding(folder: Path) -> Run | None:
    """The run whose model or checkpoint is in `folder`."""
    above = map(Run, folder.parents[:2])
    return next(
        (run for run in above if (folder == run.model or folder.parent == run.checkpoints) and run.exists()), None
    )


def writing(path: Path) -> AbstractContextManager[None]:
    """For a command that writes `path` without a run's lock. In a mirrored run, it then reaches object storage."""
    holder = mirror.Mirror.holding(path)
    return Run(holder.folder).locked() if holder and holder.journal_name == mirror.OF_RUN else nullcontext()


def folder_at(reference: str) -> Path:
    """The local folder for a path, or for a URL in object storage, whose records are fetched."""
    return mirror.opened(reference).expanduser().resolve()


def find_run(reference: str, output_dir: Path | str = Path("runs")) -> Run | None:
    """The run that a folder, a URL, a run id, or the name of a release line stands for."""
    given = folder_at(reference)
    if is_url(reference) or Path(reference).is_absolute():
        return _run_at(given)
    output_dir = mirror.opened(output_dir)
    if run := _run_at(given) or _run_at((output_dir / reference).resolve()):
        return run
    matches = [run for run in map(Run, output_dir.glob("*/*")) if run.id == reference and run.exists()]
    return Run(matches[0].folder.resolve()) if len(matches) == 1 else None


def _run_at(folder: Path) -> Run | None:
    run, releases = Run(folder.parent if folder == Run(folder.parent).model else folder), ReleaseLine(folder)
    if run.exists():
        return run
    if runs := releases.all_runs():
        if current := releases.registry().current:
            return releases.run(current)
        ids = ", ".join(sorted(run.id for run in runs))
        raise UserError(f"{address(folder)} has no release yet. Name one of its runs' folders: {ids}.")
    return None
