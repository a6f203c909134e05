"""A census that exports its buckets' shares. An evaluation needs a span, so a period has one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import ExportConfig
from llmobs_tui.engine.core.trend import Period, Share
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS
from llmobs_tui.engine.datadog.export.run_exporter import Exporter, Rows, ids_of
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView


class BucketShare(NamedTuple):
    key: str
    tag: str
    share: Share
    change: str | None


Shares = Sequence[tuple[Period, Sequence[BucketShare]]]


class ShareExporter(Exporter):
    def __init__(
        self,
        config: ExportConfig,
        env: Mapping[str, str],
        folder: RunFolder,
        shares_of: Callable[[RunView], Shares],
    ) -> None:
        super().__init__(config, env, folder)
        self._shares_of = shares_of

    def jobs(self, view: RunView) -> Iterator[Rows]:
        if view.state.is_done:
            shares, census = self._shares_of(view), view.state.created.id
            yield Rows(SPANS, "spans-periods", (_span(census, period) for period, _ in shares))
            rows = (row for each in shares for row in _evaluations(census, *each))
            yield Rows(EVALS, "evals-shares", rows)


def _common(census: str, period: Period) -> dict[str, Json]:
    return ids_of(f"{census}/{period.name}") | {
        "tags": [f"census:{census}", f"period:{period.name}"]
    }


def _span(census: str, period: Period) -> dict[str, Json]:
    """It has the time of the export, since Datadog may drop one that is a day old."""
    counts = {name: getattr(period, name) for name in ("conversations", "failing", "described")}
    return _common(census, period) | {
        "kind": "workflow",
        "name": "census",
        "start_ns": clock.epoch_ms(clock.now()) * 1_000_000,
        "duration_ns": 0,
        "metrics": counts,
    }


def _evaluations(
    census: str, period: Period, buckets: Sequence[BucketShare]
) -> Iterator[dict[str, Json]]:
    common = _common(census, period)
    for key, tag, found, change in buckets:
        if ci95 := found.ci95:
            is_worse = change not in (None, "shrank")
            yield common | {
                "label": _label(key),
                "score_value": found.share,
                "assessment": "fail" if is_worse else None,
                "metadata": {"count": found.count, "ci95_low": ci95[0], "ci95_high": ci95[1]},
                "tags": [
                    *common["tags"],
                    f"bucket:{tag}",
                    *([f"change:{change}"] if change else []),
                ],
            }


def _label(key: str) -> str:
    """From the key, so that a new name goes on with the same series. No two keys share one."""
    if re.fullmatch(r"[a-z0-9-]+", key):
        return f"share_{key.replace('-', '_')}"
    words = re.sub(r"[^a-z0-9]+", "_", key.partition("@")[0].lower()).strip("_")
    return f"share_{words}_{ids_of(key)['trace_id'][:8]}"
