"""The failures that are reported as a plain message, without a traceback."""


class TuneyardError(Exception):
    """A failure whose message says it all. The command exits with 1."""


class UserError(TuneyardError):
    """A mistake in the input. The message names the file, row or key, and the fix. The command exits with 2."""


class ModelTooLarge(UserError):
    """The forecast says that training would not fit in memory. In a sweep, another trial may fit."""


class TooLittleDisk(UserError):
    """The checkpoints would not fit on the disk. In a sweep that is no fault of the trial that meets it."""


class TransientError(TuneyardError):
    """A failure that may pass, such as a network fault or a lost worker. Tasks retry it."""


class OutOfMemory(TransientError):
    """A heavy step ran out of memory. Its retry takes smaller micro-batches."""


class Interrupted(TransientError):
    """A heavy step was asked to stop, and saved its work first."""


class Diverged(TuneyardError):
    """Training gave NaN or infinite numbers. In a sweep that is a trial's result, and no failure."""


class DiskFull(TuneyardError):
    """A write found no room. Trying again cannot help."""


class Overtaken(TuneyardError):
    """Another machine has changed a run or a registry in object storage, so this one's change was not stored."""


class BadRow(Exception):
    """One row cannot be used. It is counted under `reason` and listed with its file, line and `detail`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class UnusableRow(BadRow):
    """A well-formed row with nothing to learn from, such as an overlong prompt. It is dropped, and is no bad row."""


class OtherMethodRow(BadRow):
    """A row that another method would read."""

    def __init__(self, reason: str, detail: str, method: str) -> None:
        super().__init__(reason, f"{detail}. Use method: {method}")
        self.args, self.method = (reason, detail, method), method


class DamagedFile(UserError):
    """A stored file is missing or cannot be read."""


class NewerFormat(UserError):
    """A stored file is not damaged, and must be left as it is."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocators, cuBLAS and NCCL each say it in their own words."""
    signs = ("out of memory", "allocate memory", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
