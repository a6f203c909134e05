"""Opening a run, whoever wrote it. It writes nothing and needs no model or git.

A run with no event log is translated into events, so screens and reports read every run alike.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from llmobs_tui.engine.core.buckets import Bucket, Cause, Description, Marker
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.values import as_text
from llmobs_tui.engine.reports.upstream.cases import UpstreamCensus, UpstreamResult
from llmobs_tui.engine.reports.upstream.documents import LenientObject, locate
from llmobs_tui.engine.reports.upstream.run import Generation, UpstreamRun, read_upstream_run
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import HOME, RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import EventList, RunView

_MARKS: dict[str | None, Marker] = {"synthesizer": "synthesizer", "person": "person"}
_UNKNOWN_AUTHOR = "not recorded"


def open_run(path: Path) -> RunView:
    """A run folder, a run id, a repository with a run, or a lone census.json.

    A run of ours is attached and still to be refreshed, so that a screen can load it in slices.
    """
    found = locate(path)
    if RunFolder(found).events.is_file():
        return RunView.attach(RunFolder(found))
    return view_of(read_upstream_run(found))


def view_of(run: UpstreamRun) -> RunView:
    translation = _Translation(run)
    view = RunView(
        run.path,
        EventList(translation.events),
        Inbox(_review_file(run)),
        cases={"val": translation.val, "test": translation.test},
    )
    view.refresh()
    if run.census is not None:
        # No event carries these: our own census derives them from its list of failing cases.
        *earlier, latest = view.state.censuses
        latest.failing_total = run.census.failing_total
        latest.upstream_described = run.census.described
        for census, entry in zip(earlier, run.census.history, strict=False):
            census.failing_total = entry.whole("failing_total")
            census.upstream_described = entry.whole("described")
        for census, entry in zip(view.state.censuses, run.census.history, strict=False):
            census.is_regrouped = entry.raw.get("regrouped") is True
    return view


def _review_file(run: UpstreamRun) -> Path:
    """Beside the census or the folder, never inside what is under review."""
    stem = run.path.stem if run.is_lone else run.path.name.lstrip(".")
    return run.path.with_name(f"{stem}.review.json")


class _Translation:
    """A run's files as events. Whatever the files do not give is left out."""

    def __init__(self, run: UpstreamRun) -> None:
        self._run = run
        self.val = {case.id: case for case in run.val_data.cases} if run.val_data else {}
        # An unfinished run's held-out cases stay sealed, as they do in ours.
        is_open = run.final is not None and "test" in run.data
        self.test = {case.id: case for case in run.data["test"].cases} if is_open else {}
        self._evaluations: dict[int, int] = {}  # by iteration
        self._passes: list[int] = []  # by evaluation
        self._excerpts: dict[str, UpstreamResult] = {}  # the latest of each case
        body = [*self._notices(), *self._results(), *self._rows(), *self._census(), *self._end()]
        self.events: list[ev.Event] = [self._created(), *body]

    def _created(self) -> ev.RunCreated:
        run, config = self._run, self._run.settings
        name = run.path.parent.name if run.path.name == HOME else run.path.name
        judge = config.text("model")
        return ev.RunCreated(
            kind="foreign",
            mode="read",
            id=config.text("run_id") or name,
            time=next((each.row.time_start for each in run.rows if each.row.time_start), ""),
            name=name,
            config={"domain_notes": config.texts("domain_notes")},
            goal=config.text("goal") or config.child("goal").text("text") or "",
            evaluators=config.text("evaluators") or "",
            maximize=run.objective.maximize,
            pass_at=run.objective.pass_at,
            max_iterations=config.whole("max_iterations"),
            models={"judge": judge} if judge else {},
            repo_url=config.text("repo_url"),
            base_branch=config.text("base_branch"),
            start_sha=config.text("start_sha"),
            branch=config.text("scratch_branch", "branch"),
            files=config.texts("files_to_optimize"),
            val_count=len(run.val_data.cases) if run.val_data else 0,
            test_count=len(run.data["test"].cases) if "test" in run.data else 0,
        )

    def _notices(self) -> Iterator[ev.Event]:
        run = self._run
        source = f"Read from the files of {run.generation.label}, going by their keys."
        yield ev.Noticed(key="source", level="info", message=source)
        if any(each.on_split("test") for each in run.rows):
            yield ev.Noticed(
                key="test-reused",
                message="Each keep was chosen on the held-out cases, so their gain proves nothing.",
            )
        places = [("", run.config), ("", run.config.child("final_result"))]
        places += [(f" of iteration {each.row.iteration}", each.fields) for each in run.rows]
        places += [("", run.result), ("", run.census.fields if run.census else LenientObject())]
        for place, fields in places:
            for message in _own_warnings(fields, place):
                yield ev.Noticed(key=message, message=message)

    def _results(self) -> Iterator[ev.Event]:
        shas = {each.row.iteration: each.row.sha for each in self._run.rows}
        # A file that names its iteration is surer than one whose scores only match.
        for file in sorted(self._run.results, key=lambda each: each.iteration is None):
            iteration = self._run.iteration_of(file)
            if iteration is not None and iteration not in self._evaluations and file.results:
                self._evaluations[iteration] = len(self._passes)
                yield from self._evaluation(iteration, shas.get(iteration), file.passes())

    def _evaluation(
        self,
        iteration: int,
        sha: str | None,
        passes: Sequence[Sequence[UpstreamResult]],
        purpose: ev.Purpose = "score",
    ) -> Iterator[ev.Event]:
        number = len(self._passes)
        self._passes.append(len(passes))
        yield ev.EvaluationOpened(
            number=number,
            sha=sha or "",
            split="val",
            purpose=purpose,
            iteration=iteration,
            case_count=len({each.id for results in passes for each in results}),
            passes=len(passes),
        )
        for rep, results in enumerate(passes):
            for result in {each.id: each for each in results}.values():
                self.val.setdefault(result.id, Case(result.id, result.input, result.expected))
                yield from _attempt(number, rep, result)

    def _rows(self) -> Iterator[ev.Event]:
        best = None
        for stated in self._run.rows:
            number = self._evaluations.get(stated.row.iteration) if stated.is_measured else None
            yield ev.IterationDecided(row=stated.row.as_ours(number, best))
            if stated.row.decision in ("baseline", "kept"):
                best = number

    def _census(self) -> Iterator[ev.Event]:
        census = self._run.census
        if census is None:
            return
        latest = list(_buckets(census))
        for entry in census.history[:-1]:
            earlier, counts = census.of_history(entry), entry.child("counts").raw
            buckets = {each.key: each for each in _buckets(earlier)} if earlier else {}
            counted = (
                each.replace(members=[], upstream_count=counts[each.key])
                for each in latest
                if each.key not in buckets and isinstance(counts.get(each.key), int)
            )
            iteration = entry.whole("iteration") or 0
            yield from self._one_census(earlier, iteration, [*buckets.values(), *counted])
        yield from self._one_census(census, self._run.census_iteration, latest)

    def _one_census(
        self, census: UpstreamCensus | None, iteration: int, buckets: list[Bucket]
    ) -> Iterator[ev.Event]:
        descriptions = list(_descriptions(census, iteration)) if census else []
        cases = list(dict.fromkeys(each.id for each in descriptions))
        listed = (census and census.descriptions) or []
        self._excerpts |= {each.excerpt.id: each.excerpt for each in listed if each.excerpt}
        evaluation = self._evaluations.get(iteration)
        excerpts = [self._excerpts[case] for case in cases if case in self._excerpts]
        if evaluation is None and excerpts:
            evaluation = len(self._passes)
            # Not "score": these are the failing cases alone, and their mean is not a score.
            yield from self._evaluation(iteration, None, [excerpts], "check")
        rep = 0 if evaluation is None else self._passes[evaluation] - 1
        yield ev.CensusOpened(iteration=iteration, evaluation=evaluation, rep=rep, failing=cases)
        yield from (ev.CaseDescribed(description=each) for each in descriptions)
        author = census.fields.text("grouped_by") if census else None
        yield ev.CensusGrouped(buckets=buckets, author=author or _UNKNOWN_AUTHOR)

    def _end(self) -> Iterator[ev.Event]:
        run = self._run
        if run.final:
            yield ev.LoopEnded(stop_reason=run.final.stop_reason)
            yield ev.RunConcluded(result=run.final.replace(held_out_evaluations=None))
        if run.final or not run.config:
            yield ev.StatusChanged(time="", status="completed")
        elif run.generation is Generation.OURS and run.config.text("status") == "failed":
            yield ev.StatusChanged(time="", status="failed")
        else:
            yield ev.StatusChanged(time="", status="stopped", reason="It records no final result.")


def _own_warnings(fields: LenientObject, place: str) -> Iterator[str]:
    """Its author adds keys such as `overfitting_warning` freely, in any shape."""
    for key, value in fields.raw.items():
        # Ours has `warnings` in its final result, which is read with the rest of that.
        if "warning" in key.lower() and not (key == "warnings" and fields.has("verdict")):
            for each in filter(None, value if isinstance(value, list) else [value]):
                said = "is set." if each is True else f"says: {as_text(each)}"
                yield f"The run's own {key}{place} {said}"


def _attempt(evaluation: int, rep: int, result: UpstreamResult) -> Iterator[ev.Event]:
    crash = result.error if result.score is None and result.output is None else None
    yield ev.OutputRecorded(
        evaluation=evaluation,
        case=result.id,
        rep=rep,
        output=result.output,
        trace=result.trace,
        error=crash,
    )
    if crash is None:
        yield ev.ScoreRecorded(
            evaluation=evaluation,
            case=result.id,
            rep=rep,
            score=result.score,
            justification=result.justification,
            error=result.error,
        )


def _descriptions(census: UpstreamCensus, iteration: int) -> Iterator[Description]:
    for number, each in enumerate(census.descriptions or [], 1):
        of_iteration = each.fields.whole("iteration")
        yield Description(
            id=each.id or f"description {number}",
            text=each.text,
            author=each.fields.text("author") or _UNKNOWN_AUTHOR,
            score=each.score,
            iteration=iteration if of_iteration is None else of_iteration,
            message=each.fields.whole("message"),
            cause=next((c for c in get_args(Cause) if c == each.fields.text("cause")), None),
            reference_doubt=each.fields.text("reference_doubt") or "",
            is_labelled=each.fields.text("label") == "fail",
            is_observation=each.fields.text("source") == "observation",
        )


def _buckets(census: UpstreamCensus) -> Iterator[Bucket]:
    keys: set[str] = set()
    for number, each in enumerate(census.buckets, 1):
        key = each.key or each.tag
        keys.add(key := f"{key}#{number}" if key in keys else key)
        members = list(dict.fromkeys(each.members))
        is_whole = each.count is None or each.count == len(members)
        yield Bucket(
            key=key,
            tag=each.tag,
            definition=each.definition,
            members=members,
            upstream_count=None if is_whole else int(each.count or 0),
            not_apps_fault=_MARKS.get(each.fields.text("not_apps_fault")),
        )
