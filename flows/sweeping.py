"""The course of a sweep: rounds of trials, of which fewer go on after each check, and then the winner."""

import logging
from functools import partial
from threading import Event

from ..errors import TuneyardError, UserError
from ..evaluation.search import CHECKS, FEWEST_FINISHING, ROUND, passing, propose
from ..evaluation.statistics import compare
from ..launch.topology import topology_of
from ..reports.sweep import edge_warnings, settings_text
from ..reports.sweep_charts import stage_name
from ..reports.wording import count, value
from ..store.sweeps import Search, SweepFolder, Trial
from ..store.trials import TrialScores
from ..tasks.run_trial import run_trial
from .failed_trials import failure_warnings, stop_if_all_would_fail
from .side_by_side import on_own_gpu, places_for, side_by_side
from .trials import Entry, TrialMaker

logger = logging.getLogger(__name__)

END = 1.0


class Sweep:
    def __init__(self, maker: TrialMaker) -> None:
        self.maker, self.recipe, self.metric = maker, maker.recipe, maker.metric
        self.stages = [*(CHECKS if self.recipe.sweep.prune else ()), END]
        self.entries: list[Entry] = []
        self.baseline: Entry | None = None
        self.warnings: list[str] = []

    def run(self) -> tuple[Entry, Search]:
        while new := self._next_round():
            self._run_round(new)
        winner = self._ranked()[0]
        if winner.is_out:
            failures = failure_warnings(self.entries)
            outcome = "diverged or failed" if failures else "diverged"
            advice = "Search lower values of train.learning_rate; in float16, try model.dtype: bfloat16 or float32."
            said = f"All {count(len(self.entries), 'trial')} {outcome}, so nothing is published. {advice}"
            raise TuneyardError(" ".join([said, *failures[:1]]))
        logger.info("Trial %d wins. It alone meets the test rows and the gate.", winner.number)
        return winner, self._search(winner)

    def _next_round(self) -> list[Entry]:
        maker, wanted = self.maker, min(ROUND, self.recipe.sweep.trials - len(self.entries))
        own = None if self.entries else maker.own_choice()
        taken = [own] if own and maker.add(own) else []
        if wanted:
            ranked = [entry.choice for entry in self._ranked()]
            propose(maker.space, self.recipe.seed, wanted - len(taken), ranked, taken, maker.add)
        new = maker.open_added()
        if not new and not self.entries:
            raise UserError("sweep.space: its values cannot be combined into a valid recipe. Change them.")
        self.baseline = new[0] if taken else self.baseline
        self.entries += new
        for entry in new:
            settings = settings_text(entry.choice)
            if entry.run:
                logger.info("Trial %d is run %s: %s", entry.number, entry.run.id, settings)
            elif entry.failure:
                logger.warning("Trial %d failed, with %s. %s", entry.number, settings, entry.failure.message)
        return new

    def _run_round(self, entries: list[Entry]) -> None:
        """A trial that leads early may diverge or fail later. The round is then gone through again, without it."""
        while True:
            going, in_vain = [entry for entry in entries if not entry.is_out], False
            for share in self.stages:
                due = [entry for entry in going if share not in entry.scores and self._can_pause(entry, share)]
                places = min((places_for(entry.recipe) for entry in due), default=1)
                # Side by side, the trials that fail would end before those that show the error to be their own.
                for batch in [[entry] for entry in due] if due and places == 1 else [due]:
                    side_by_side([partial(self._advance, entry, share) for entry in batch], places)
                    stop_if_all_would_fail(self.entries, self.maker.space, share)
                in_vain |= any(entry.is_out and entry.scores for entry in going)
                going = [entry for entry in going if not entry.is_out]
                if share != END:
                    going = self._survivors(going, share)
            if not in_vain:
                return

    def _can_pause(self, entry: Entry, share: float) -> bool:
        if share == END or entry.recipe.lora.enabled or not topology_of(entry.recipe).sharded:
            return True
        warning = "Trials that train every weight under FSDP are not pruned: their checkpoints cannot be scored."
        if warning not in self.warnings:
            self.warnings.append(warning)
            logger.warning(warning)
        return False

    def _advance(self, entry: Entry, share: float, stop: Event) -> None:
        assert entry.run and entry.start and entry.data
        stage = run_trial(on_own_gpu(entry.recipe), entry.run, entry.start, entry.data, self.metric, share, stop)
        entry.trained |= stage.trained
        entry.divergence, entry.failure = stage.divergence, stage.failure
        if stage.failure:
            logger.warning("Trial %d failed. %s", entry.number, stage.failure.message)
        elif stage.divergence:
            logger.info("Trial %d diverged.", entry.number)
        elif scores := stage.scores:
            entry.scores[share] = scores
            shown = value(self.metric, scores.metrics[self.metric])
            logger.info("Trial %d, step %d: validation %s %s", entry.number, scores.step, self.metric, shown)

    def _survivors(self, going: list[Entry], share: float) -> list[Entry]:
        """The recipe's own settings always go on, so the winner is never worse than they are."""
        challengers = [entry for entry in self.entries if entry is not self.baseline]
        rivals = [entry for entry in challengers if share in entry.scores and not entry.is_out]
        rivals.sort(key=lambda entry: self._order(entry, share))
        # Those that diverged or failed count as the worst, or each would take a place from the others.
        out = sum(entry.is_out for entry in challengers) if share == self.stages[0] else 0
        has_baseline = bool(self.baseline and not self.baseline.is_out)
        places = max(passing(len(rivals) + out, CHECKS[share]), FEWEST_FINISHING - has_baseline)
        if pruned := [entry for entry in going if entry in rivals[places:] and END not in entry.scores]:
            numbers = ", ".join(str(entry.number) for entry in pruned)
            logger.info("Pruned %s: trial%s %s.", stage_name(share), "s" if pruned[1:] else "", numbers)
        return [entry for entry in going if entry not in pruned]

    def _order(self, entry: Entry, share: float) -> tuple[float, float, int]:
        """Lower is better. Early on, every trial may have an exact match of 0, and the loss still tells them apart."""
        scores = entry.scores[share]
        sign = 1 if self.metric in scores.lower_is_better else -1
        loss = scores.metrics.get("loss", 0.0) if self.maker.loss_compares else 0.0
        return sign * scores.metrics[self.metric], loss, entry.number

    def _ranked(self) -> list[Entry]:
        """The best comes first. Only trials that got equally far are compared by their scores."""
        scored = [entry for entry in self.entries if not entry.is_out]
        scored.sort(key=lambda entry: (-max(entry.scores), self._order(entry, max(entry.scores))))
        return [*scored, *(entry for entry in self.entries if entry.is_out)]

    def _search(self, winner: Entry) -> Search:
        trials, scores = [self._trial(entry, winner) for entry in self.entries], winner.scores[END]
        folder = SweepFolder.of(self.recipe, self.metric, self.stages, [trial.run_id for trial in trials])
        return Search(
            name=self.recipe.release_name,
            metric=self.metric,
            lower_is_better=self.metric in scores.lower_is_better,
            rows=len(scores.rows),
            confidence=self.recipe.gate.confidence,
            stages=self.stages,
            trials=trials,
            winner=winner.number,
            baseline=self.baseline.number if self.baseline else None,
            steps=sum(trial.steps for trial in trials),
            unpruned_steps=sum(trial.unpruned_steps for trial in trials),
            warnings=[*failure_warnings(self.entries), *self.warnings, *edge_warnings(self.maker.space, trials)],
            recipe=folder.winning_recipe,
            report=folder.report,
        )

    def _trial(self, entry: Entry, winner: Entry) -> Trial:
        last = entry.divergence or (entry.scores[max(entry.scores)] if entry.scores else None)
        steps, scores = last.step if last else 0, last if isinstance(last, TrialScores) and not entry.failure else None
        status = "won" if entry is winner else "lost" if END in entry.scores else "pruned"
        trial = Trial(
            number=entry.number,
            run_id=entry.run.id if entry.run else None,
            settings=entry.choice,
            status="failed" if entry.failure else "diverged" if entry.divergence else status,
            steps=steps,
            # Without pruning, a trial that diverged or failed would have ended there too.
            unpruned_steps=scores.total_steps if scores else steps,
            score=scores.metrics[self.metric] if scores else None,
            scores=[entry.scores[at].metrics[self.metric] if at in entry.scores else None for at in self.stages],
        )
        share = max(entry.scores.keys() & winner.scores.keys(), default=None)
        if share and trial.status in ("lost", "pruned"):
            found = compare(self.metric, entry.scores[share], winner.scores[share], self.recipe.gate.confidence)
            if found:
                trial.gain, trial.interval = found.gain, found.interval
                trial.within_noise = found.interval is None or found.interval[0] <= 0 <= found.interval[1]
        return trial
