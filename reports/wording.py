"""How a run's numbers and verdict are put, so that the report, the artifact and the terminal say the same."""

import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..store.locations import address
from ..store.records import Check, DataSummary, RunResult, Scores, Verdict
from .summary import RunSummary

MISSING = "n/a"

_SHARE_NAME = re.compile(r"(.*[_ ])?(accuracy|rate)|.*_match|valid_.*|macro_f1|tool_call_parses")

_STATUS = {
    "replaced": "Released earlier",
    "rolled back": "Rolled back",
    "waiting": "Waiting for promotion",
    "superseded": "Superseded",
    "refused": "Refused by the gate",
    "running": "Running",
    "unfinished": "Unfinished",
}
_OLD_ADVICE = " It waits for `tuneyard promote`."  # the end of the first release's reasons

Trend = Literal["better", "worse", "neutral"]


@dataclass(frozen=True)
class MetricRow:
    name: str
    before: str
    after: str
    change: str  # empty when a side is missing
    trend: Trend


def number(value: float | None) -> str:
    """Three significant digits, and whole numbers from 100."""
    if value is None or math.isnan(value):
        return MISSING
    if value == 0:
        return "0"
    if 99.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def percent(share: float) -> str:
    """Never rounds to none or all."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def part(amount: int, whole: int) -> str:
    return f"{amount:,} ({percent(amount / whole)})" if whole else f"{amount:,}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3].rstrip() + "..."


def value(metric: str, one: float | None, *beside: float | None) -> str:
    """A share is shown in percent, if the values `beside` it are shares too."""
    return percent(one) if one is not None and _is_share(metric, one, *beside) else number(one)


def gain(metric: str, difference: float, *values: float | None) -> str:
    """A signed difference between two `values` of the metric."""
    return _difference(difference, _is_share(metric, *values))


def metric_row(name: str, before: float | None, after: float | None, direction: int = 0) -> MetricRow:
    """`direction` is 1 where higher is better, -1 where lower is, and 0 where neither."""
    share = _is_share(name, before, after)
    old, new = value(name, before, after), value(name, after, before)
    if before is None or after is None or not math.isfinite(after - before):
        return MetricRow(name, old, new, "", "neutral")
    change = (after - before) * direction
    trend: Trend = "better" if change > 0 else "worse" if change < 0 else "neutral"
    return MetricRow(name, old, new, _difference(after - before, share), trend)


def direction(metric: str, scores: Scores | None) -> int:
    if scores is None or metric in scores.undirected:
        return 0
    return -1 if metric in scores.lower_is_better else 1


def status(result: RunResult) -> str:
    """A heading for where the run stands."""
    if result.status != "current":
        return _STATUS[result.status or "unfinished"]
    if not result.gate.passed:
        return "Released by hand, past the gate"
    return "Released" if result.gate.judged else "Released, not judged"


def gate_reason(gate: Verdict) -> str:
    return gate.reason.removesuffix(_OLD_ADVICE)


def reason(result: RunResult) -> str:
    """Why the gate decided as it did. It is marked as history where the run has moved on since."""
    text = gate_reason(result.gate)
    stands = result.status == result.gate.verdict or (result.status == "current" and result.gate.passed)
    if stands and result.rescored:
        return f"A release is not judged again. When it was released, the gate said: {text}"
    return text if stands else f"At the time, the gate said: {text}"


def next_step(result: RunResult) -> tuple[str, str] | None:
    """A sentence and the command that it leads to. No other run is named, so only a new status makes it untrue."""
    promote = promote_command(result.run_dir)
    restore = shlex.join(["tuneyard", "rollback", address(result.run_dir.parent), "--to", result.run_id])
    return {
        "waiting": ("To release it:", promote),
        "superseded": ("Another run has been released since it was judged. To release this one all the same:", promote),
        "rolled back": ("To release it again:", promote),
        "replaced": ("A later run is the current release. To go back to this one:", restore),
    }.get(result.status or "")


def promote_command(run_dir: Path) -> str:
    return shlex.join(["tuneyard", "promote", address(run_dir)])


def nothing_changed(current: str | None) -> str:
    """`current` is the run id of the current release."""
    return "Nothing changed. " + (f"The current release is {current}." if current else "There is no release yet.")


def _compared(found: Verdict | Check, scores: Scores | None) -> str:
    return count(found.rows, scores.unit(found.metric) if scores else "row")


def gate_facts(gate: Verdict, scores: Scores | None) -> dict[str, str]:
    """What the gate compared; empty when it compared nothing."""
    if gate.value is None or gate.baseline_value is None:
        return {}
    row = metric_row(gate.metric, gate.baseline_value, gate.value)
    share = _is_share(gate.metric, gate.baseline_value, gate.value)
    facts = {
        "Gate metric": f"{gate.metric}, on {_compared(gate, scores)}",
        "Baseline": f"{row.before} ({gate.baseline})",
        "This model": row.after,
    }
    if gate.gain is not None:
        facts["Gain"] = _difference(gate.gain, share)
    if gate.interval is not None:
        facts[f"{gate.confidence * 100:g}% interval"] = " to ".join(_difference(end, share) for end in gate.interval)
    if gate.could_miss is not None:
        largest = _difference(gate.could_miss, share).removeprefix("+")
        facts["Largest hidden decline"] = largest if gate.could_miss else "none"
    return facts


def check_title(check: Check) -> str:
    return f"{check.kind.capitalize()} · {check.subject}"


def check_figures(check: Check, scores: Scores | None) -> str:
    """What the check compared, such as "exact_match 90.0% → 10.0% on 10 rows, gain -80.0 pts"."""
    metric, values = check.metric or "", (check.baseline_value, check.value)
    shown = " → ".join(value(metric, one, *values) for one in values if one is not None)
    parts = [f"{metric} {shown} on {_compared(check, scores)}" if shown else count(check.rows, "row")]
    if check.baseline:
        parts.append(f"against {check.baseline}")
    if check.gain is not None:
        ends = " to ".join(gain(metric, end, *values) for end in check.interval or ())
        parts.append(f"gain {gain(metric, check.gain, *values)}" + (f" ({ends})" if ends else ""))
    return ", ".join(parts)


def truncation(data: DataSummary) -> str:
    return f"{count(data.truncated, 'row')}, which loses {percent(data.truncated_fraction)} of the tokens"


def source_shares(data: DataSummary) -> dict[str, str]:
    """What each entry of `data.train` gives to an epoch, by its name."""
    shares = {}
    for source in data.sources:
        times = source.rows / max(source.available_rows, 1)
        how = f", its {source.available_rows:,} repeated {times:,.1f} times" if times > 1 else ""
        how = f", sampled from {source.available_rows:,}" if 0 < times < 1 else how
        shares[source.name] = (
            f"{percent(source.rows / data.rows.train)} of the rows ({source.rows:,}{how}), "
            f"{percent(source.tokens / data.tokens)} of the tokens, "
            f"{percent(source.trained_tokens / max(data.trained_tokens, 1))} of those with loss"
        )
    return shares


def data_facts(data: DataSummary) -> dict[str, str]:
    facts = {
        "Rows read": f"{data.rows_read:,}",
        "Rows kept": f"{data.rows_kept:,}",
        "Train / validation / test": f"{data.rows.train:,} / {data.rows.validation:,} / {data.rows.test:,}",
        "Dropped": f"{sum(data.dropped.values()):,}",
        **{f"Dropped: {reason}": f"{rows:,}" for reason, rows in data.dropped.items()},
        # An earlier version did not count the tokens.
        "Truncated": truncation(data) if data.truncated_fraction else f"{data.truncated:,}",
    }
    if data.tokens:
        facts["Training tokens"] = f"{data.tokens:,}"
        facts["Tokens that carry loss"] = part(data.trained_tokens, data.tokens)
    if data.lengths:
        facts["Tokens in a row"] = ", ".join(f"{name} {tokens:,}" for name, tokens in data.lengths.items())
    return facts | {f"Source: {name}": share for name, share in source_shares(data).items()}


def all_warnings(summary: RunSummary) -> list[str]:
    """The warnings of every step, each once."""
    sets = (scores.after for scores in summary.sets.values())
    steps = (summary.result, summary.data, summary.training, summary.before, summary.after, *sets)
    return list(dict.fromkeys(warning for step in steps if step for warning in step.warnings))


def _is_share(name: str, *values: float | None) -> bool:
    # A user's speaking_rate of 4.2 is no share, whatever its name says.
    return bool(_SHARE_NAME.fullmatch(name)) and all(value is None or 0 <= value <= 1 for value in values)


def _difference(value: float, share: bool) -> str:
    if value == 0:
        return "0"
    return f"{value * 100:+.1f} pts" if share else ("+" if value > 0 else "") + number(value)
