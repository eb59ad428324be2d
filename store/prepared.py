"""A prepared data set on disk: its splits as Arrow files, its tokenizer, and what became of the rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from pydantic import Field

from ..errors import UserError
from .files import has_files, path_in_folder
from .records import Classes, DataSummary, PromptDefaults, StoredRecord

if TYPE_CHECKING:
    import numpy as np
    from datasets import Dataset
    from numpy.typing import NDArray

SPLITS = ("train", "validation", "test")
DROPPED = "dropped.csv"
TRAINED_GROUPS = "trained_groups.npy"

Hashes: TypeAlias = "NDArray[np.uint64]"


@dataclass(frozen=True)
class PreparedFiles:
    """The paths in and beside the folder of a prepared data set."""

    folder: Path

    processor = path_in_folder("processor")
    dropped_rows = path_in_folder(DROPPED)
    trained_groups = path_in_folder(TRAINED_GROUPS)
    prompts = path_in_folder("prompts.npy")  # a hash for each training and validation row, or for each row of a set

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def lock(self) -> Path:
        return self.folder.with_suffix(".lock")

    def table(self, split: str) -> Path:
        return self.folder / f"{split}.arrow"


class PreparedRows(StoredRecord):
    """Each split's table has the encoder's columns and `index`, `group`, `order`, `tokens`, `row` and `slices`.

    Only held-out rows have `row`, their content as JSON; `order`, a hash by which they are sampled; and `slices`, their
    source and their values in the columns of `evaluate.slices` as a JSON object. The windows of a long text, and the
    repeats of a row in a mixture, have one `index`.
    """

    file_name = "prepared.json"

    folder: Path
    test_key: str  # a hash of the test rows as they were read
    test_tokens: str  # a hash of the test rows as they were encoded
    slices_key: str = ""  # a hash of the test rows' slices
    classes: Classes | None = None  # of the training rows, or of a set's own
    listed_rows: int  # in the list of dropped and cut rows
    summary: DataSummary
    bad_fraction: float = 0.0  # the share of bad rows under the recipe key that has most
    sizes: dict[str, int] = Field(default_factory=dict)

    @property
    def files(self) -> PreparedFiles:
        return PreparedFiles(self.folder)

    @classmethod
    def find(cls, folder: Path, max_bad_fraction: float = 1.0) -> Self | None:
        """The data set in `folder`, if every file of it is still there and few enough of its rows were bad."""
        try:
            found = cls.stored_in(folder)
        except UserError:
            return None
        if found is None or found.bad_fraction > max_bad_fraction or not has_files(folder, found.sizes):
            return None
        return found.model_copy(update={"folder": folder})

    def split(self, name: str) -> "Dataset":
        from datasets import Dataset

        return Dataset.from_file(str(self.files.table(name)))

    def sample(self, name: str, count: int) -> "Dataset":
        """At most `count` rows of a held-out split, in file order: the same ones, whatever the seed."""
        rows = self.split(name)
        chosen = self._chosen(rows.data.column("order").to_numpy(), count)
        return rows if len(chosen) == len(rows) else rows.select(chosen, keep_in_memory=True)

    def held_out(self, count: int) -> list[dict[str, Any]]:
        """The `row`, `group` and `slices` of the test rows that `sample` gives. It loads no model library."""
        import pyarrow as pa

        rows = pa.ipc.open_stream(pa.memory_map(str(self.files.table("test")))).read_all()
        chosen = pa.array(self._chosen(rows["order"].to_numpy(), count), pa.int64())
        return rows.select(["row", "group", "slices"]).take(chosen).to_pylist()

    def _chosen(self, order: Hashes, count: int) -> list[int]:
        return sorted(order.argsort(kind="stable")[:count].tolist())


class PreparedSet(PreparedRows):
    """One of `evaluate.sets`. All of its rows are test rows."""

    name: str
    whole: bool = False  # every row is scored, whatever sample is asked for
    task: str | None = None  # the lm-eval task whose documents the rows are
    trained_rows: int = 0  # those whose prompt a training or validation row has too

    def _chosen(self, order: Hashes, count: int) -> list[int]:
        return super()._chosen(order, len(order) if self.whole else count)

    def rows_also_in(self, data: "PreparedData") -> int:
        import numpy as np

        return int(np.isin(np.load(self.files.prompts), np.load(data.files.prompts)).sum())


class PreparedData(PreparedRows):
    """A recipe's own rows, in three splits."""

    inputs_key: str  # a hash of the files and settings, whichever version read them
    training_key: str  # a hash of the training and validation rows as they came out: with the recipe, the weights
    training_files: list[str]  # the hashes of those rows' files; empty if the rows point at further files
    prompt_defaults: PromptDefaults = Field(default_factory=PromptDefaults)

    @property
    def processor(self) -> Path:
        return self.files.processor

    def first_records(self, count: int) -> list[dict[str, Any]]:
        """The first kept rows in file order, whichever split they fell to."""
        records = [record for name in SPLITS for record in self.split(name).data.slice(0, count).to_pylist()]
        distinct = [record for at, record in enumerate(records) if not at or record != records[at - 1]]
        return sorted(distinct, key=lambda record: record["index"])[:count]
