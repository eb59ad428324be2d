"""One Weights & Biases run for each of our runs, across retries."""

import os
import sys
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.base import WandbSettings
from ..recipes.secrets import without_secrets
from ..store.files import value_hash, write_text
from ..store.runs import Run
from .tracker import Tracker


def check_wandb(settings: WandbSettings) -> None:
    """Refuse the names that W&B would. This is no rule of the recipe, because stored runs with such names must open."""
    if not settings.project:
        return
    import wandb

    for key, their_key in {"project": "project", "tags": "run_tags"}.items():
        try:
            wandb.Settings(**{their_key: getattr(settings, key)})
        except (wandb.errors.UsageError, ValidationError) as error:
            reason = error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else error
            fix = "Put the team in wandb.entity." if key == "project" and "/" in settings.project else "Change it."
            raise UserError(f"wandb.{key}: {str(reason).rstrip('.')}. {fix}") from None


class WandbLog(Tracker):
    name = "W&B"

    def __init__(self, recipe: Recipe, run: Run, api_key: str | None = None) -> None:
        super().__init__()
        self._api_key = api_key
        self._session: Any = None
        self._mark = run.wandb_step
        offline = (recipe.wandb.mode or os.environ.get("WANDB_MODE")) == "offline"
        with self.harmless(
            "could not be reached or has no valid API key, so the log is kept offline; send it with `wandb sync`"
        ):
            self._open(recipe, run, recipe.wandb.mode)
        if self._session is None and not offline:
            with self.harmless("could not start"):
                self._open(recipe, run, "offline")

    def _open(self, recipe: Recipe, run: Run, mode: Any) -> None:
        # Without it, a terminal that has no key is asked for a login, and the run waits.
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        settings = recipe.wandb
        self._session = wandb.init(
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            name=settings.name or f"{recipe.release_name}-{run.id}",
            tags=settings.tags or None,
            id=value_hash(run.id, run.info().created.isoformat()),
            resume="allow",
            reinit="create_new",  # the caller may have a run of its own
            mode=mode,
            dir=run.folder,
            config=recipe.model_dump(exclude={"compute": {"env"}, "sweep": True}),
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                save_code=False,
                # W&B's description of the machine includes the command line.
                x_disable_meta=without_secrets(sys.argv, "overrides") != sys.argv,
                init_timeout=30,
                finish_timeout=120,
                finish_timeout_raises=True,
                api_key=self._api_key,
            ),
        )
        # The server knows how far a resumed run got. Offline, only our own mark does.
        offline = self._session.settings.mode == "offline"
        self._next_step = int(self._mark.read_text()) if offline and self._mark.is_file() else self._session.step

    def _log(self, step: int, values: dict[str, float]) -> None:
        if self._session is not None:
            self._session.log(values, step=step, commit=True)

    def summarise(self, values: dict[str, Any]) -> None:
        if self._session is not None:
            with self.harmless("did not take the results"):
                self._session.summary.update(values)

    def close(self) -> None:
        if self._session is not None:
            with self.harmless("did not finish its upload"):
                self._session.finish()
                write_text(self._mark, str(self._next_step))
