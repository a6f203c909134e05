"""The files that a run of ours publishes, as they stand on disk, against its event log."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import CENSUS_WORK
from llmobs_tui.engine.core.results import Finding, IterationRow, error, some, warning
from llmobs_tui.engine.reports.audit.log import differences
from llmobs_tui.engine.reports.audit.upstream_cases import check_census
from llmobs_tui.engine.reports.upstream.cases import UpstreamCensus, read_census
from llmobs_tui.engine.reports.upstream.documents import (
    LenientObject,
    read_document,
    read_objects,
    repeated,
)
from llmobs_tui.engine.store.published import census_document, config_document
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

_SOURCE = "the event log gives"
_RESULTS = "eval_results.jsonl"
_NO_ID = "a line with no id"


@dataclass
class Published:
    """Read before the log, so that a live run's files can be behind it but never ahead."""

    documents: dict[str, LenientObject] = field(default_factory=dict)
    scores: list[tuple[str, float | None]] | None = None
    problems: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Published":
        files = cls()
        for name in ("config.json", "census.json", "result.json", _RESULTS):
            try:
                if name == _RESULTS and (folder / name).exists():
                    rows = (row or LenientObject() for _, row in read_objects(folder / name))
                    files.scores = [(row.id("id") or _NO_ID, row.number("score")) for row in rows]
                elif (folder / name).exists():
                    files.documents[name] = LenientObject(read_document(folder / name))
            except InputError as problem:
                files.problems[name] = problem.message
        return files


def check_published(view: RunView, files: Published, was_live: bool) -> Iterator[Finding]:
    state, documents = view.state, files.documents
    yield from map(error, files.problems.values())
    may_lag = was_live or _is_unsettled(view, documents.get("config.json", LenientObject()))
    measured = [row for row in state.rows if row.evaluation is not None]
    is_due = {
        "config.json": state.searches,
        "census.json": bool(state.censuses),
        "result.json": len(measured) > 1,
        _RESULTS: bool(measured) and files.scores is None,
    }
    present = {*documents, *files.problems}
    if missing := [name for name, due in is_due.items() if due and name not in present]:
        yield warning(f"The folder lacks {some(missing)}; the event log holds what they would.")
    if "config.json" in documents:
        yield from _check_config(view, documents["config.json"], may_lag)
    if "census.json" in documents:
        yield from _check_census_file(view, documents["census.json"], may_lag)
    # These two are of the latest scored iteration, or of an earlier one while they lag.
    candidates = measured if may_lag else measured[-1:]
    if "result.json" in documents:
        yield from _check_result(documents["result.json"], candidates)
    if files.scores is not None:
        yield from _check_scores(view, files.scores, candidates)


def _is_unsettled(view: RunView, config: LenientObject) -> bool:
    """Whether the run is going on, or was killed before it could publish."""
    requests = view.inbox.read().requests
    unserved = {r.number for r in requests if r.action in CENSUS_WORK} - view.state.handled_requests
    return view.is_live or bool(unserved) or "running" in (view.state.status, config.text("status"))


def _check_config(view: RunView, config: LenientObject, may_lag: bool) -> Iterator[Finding]:
    derived = config_document(view)
    if config.array("domain_notes") != derived.pop("domain_notes"):
        yield warning("config.json does not list the domain notes as they now stand.")
    for role, spent in derived["spend"].items():
        # Earlier releases gave the known part of a cost as `usd`.
        if "priced_usd" in spent and config.child("spend").child(role).number("usd") is not None:
            spent |= {"usd": spent.pop("priced_usd"), "unpriced": view.state.spend[role].unpriced}
    if may_lag:
        rows = derived["iteration_results"][: len(config.array("iteration_results") or [])]
        if len(rows) < len(view.state.rows):
            yield warning("config.json is behind the event log, which has further iterations.")
        derived = {
            "iteration_results": rows,
            "final_result": derived["final_result"] if config.child("final_result") else {},
        }
    if config.child("final_result") and view.state.final is None:
        yield error("config.json has a final result, but the event log has none.")
    yield from differences("config.json", config.raw, derived, _SOURCE)


def _check_census_file(view: RunView, fields: LenientObject, may_lag: bool) -> Iterator[Finding]:
    census = read_census(fields.raw)
    if census is None or not view.state.censuses:
        yield error("census.json does not hold a census of this run.")
        return
    yield from check_census(census)
    lacks_edits = len(fields.array("edits") or []) < len(view.inbox.read().edits)
    parts = filter(None, [census, *map(census.of_history, census.history)])
    has_excerpts = any(each.excerpt for part in parts for each in part.descriptions or [])
    can_quote = all(each.descriptions.keys() <= view.cases().keys() for each in view.state.censuses)
    derived = census_document(view, excerpts=has_excerpts and can_quote)
    if not any(each.has("descriptions") for each in census.history):
        # The log has them, whether or not the file does.
        derived["history"] = [
            each | {"descriptions": [], "buckets": []} for each in derived["history"]
        ]
    found = list(differences("census.json", fields.raw, derived, _SOURCE))
    if found and (may_lag or lacks_edits):
        yield warning("census.json is not the latest census in the event log.")
        yield from _check_earlier_census(view, census)
    else:
        yield from found


def _check_earlier_census(view: RunView, census: UpstreamCensus) -> Iterator[Finding]:
    """However far behind it is, it is of some census that the log has."""
    iteration = census.fields.whole("iteration")
    rounds = [each for each in view.state.censuses if each.opened.iteration == iteration]
    rounds += [before for each in rounds for before in each.amended]
    if all(each.failing_total != census.failing_total for each in rounds):
        yield error(
            f"census.json: failing_total is {census.failing_total}, which no census of iteration "
            f"{iteration} in the event log has."
        )
    # A case that was described again has the score of a later census.
    evidence = [found for each in view.state.censuses if (found := pass_of(view.state, each))]
    described = {case for each in rounds for case in each.descriptions}
    if unknown := [
        each.id
        for each in census.descriptions or []
        if each.id not in described or all(p.score(each.id) != each.score for p in evidence)
    ]:
        yield error(f"census.json has descriptions that the event log does not: {some(unknown)}.")


def _check_result(result: LenientObject, candidates: list[IterationRow]) -> Iterator[Finding]:
    iteration = result.whole("iteration")
    row = next((row for row in candidates if row.iteration == iteration), None)
    if row is None:
        yield error(f"result.json is of iteration {iteration}, which is not the latest scored one.")
    else:
        derived = row.model_dump(mode="json", include=set(result.raw))
        yield from differences("result.json", result.raw, derived, _SOURCE)


def _check_scores(
    view: RunView, rows: list[tuple[str, float | None]], candidates: list[IterationRow]
) -> Iterator[Finding]:
    if twice := repeated(case for case, _ in rows if case != _NO_ID):
        yield error(f"{_RESULTS} scores a case twice: {some(twice)}.")
    stated = dict(rows)
    mismatches = []
    for row in candidates:
        scores = view.state.passes_of(row)[-1].scores()
        cases = [c for c in scores | stated if c not in scores or stated.get(c) != scores[c]]
        mismatches.append((len(cases), -row.iteration, cases))
    if not mismatches:
        yield error(f"{_RESULTS} has results, but the event log has no scored iteration.")
    elif cases := min(mismatches)[2]:
        yield error(
            f"{_RESULTS} differs from the event log's scores of iteration {-min(mismatches)[1]} "
            f"in {some(cases)}."
        )
