"""What a run exports: for each case in each pass, a span and an evaluation joined to it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import OutputRecorded
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


@dataclass
class FinishedPass:
    view: RunView
    evaluation: Evaluation
    rep: int
    rubric: int
    include_content: bool

    @property
    def results(self) -> Pass:
        return self.evaluation.by_rubric[self.rubric][self.rep]

    def spans(self) -> Iterator[dict[str, Json]]:
        for case in self.view.state.slots:
            if output := self.view.output(self.results, case):
                yield self._span(output)

    def evaluations(self) -> Iterator[dict[str, Json]]:
        """An unscored case has a span and no evaluation."""
        fails = self.view.state.objective.fails
        for case, score in self.results.scores().items():
            attempt = self.view.attempt(self.results, case)
            assert attempt.output and attempt.score
            yield self._ids(case) | {
                "label": "score",
                "score_value": score,
                "assessment": "fail" if fails(score) else "pass",
                # A score under a later rubric must also be the later one in Datadog.
                "timestamp_ms": attempt.output.ended_ms + self.rubric,
                "reasoning": attempt.score.justification if self.include_content else "",
                "tags": [*self._tags(case), f"rubric:{self.rubric}"],
            }

    def _span(self, output: OutputRecorded) -> dict[str, Json]:
        duration_ns = round(output.seconds * 1e9)
        metadata: dict[str, Json] = {"case_id": output.case}
        span = self._ids(output.case) | {
            "kind": "workflow",
            "name": "case",
            "start_ns": output.ended_ms * 1_000_000 - duration_ns,
            "duration_ns": duration_ns,
            "status": "ok" if output.error is None else "error",
            "metadata": metadata,
            "tags": self._tags(output.case),
        }
        if not self.include_content:
            return span
        case = self.view.cases(self.evaluation.opened.split)[output.case]
        content = {"expected_output": case.expected, "trace": output.trace}
        metadata |= {key: value for key, value in content.items() if value is not None}
        span["input"] = as_text(case.input)
        if output.error is None:
            return span | {"output": as_text(output.output)}
        return span | {"error_message": output.error}

    def _ids(self, case: str) -> dict[str, Json]:
        """The same on every retry, in the forms that Datadog's own tracers use."""
        name = f"{self.view.state.created.id}/{self.evaluation.number}/{self.rep}/{case}"
        digest = hashlib.sha256(name.encode()).digest()
        span_id = int.from_bytes(digest[16:24]) >> 1 or 1
        return {"trace_id": digest[:16].hex(), "span_id": str(span_id)}

    def _tags(self, case: str) -> list[str]:
        opened = self.evaluation.opened
        tags = [
            f"run:{self.view.state.created.id}",
            f"iteration:{opened.iteration}",
            f"split:{opened.split}",
            f"pass:{self.rep}",
            f"git.commit.sha:{opened.sha}",
        ]
        score = self.results.score(case)
        if case in self._buckets and (score is None or self.view.state.objective.fails(score)):
            tags.append(f"bucket:{self._buckets[case]}")
        return tags

    @cached_property
    def _buckets(self) -> dict[str, str]:
        index = _census_index(self.view.state, self.evaluation)
        census = None if index is None else self.view.census(index)
        buckets = census.buckets if census else []
        return {case: bucket.tag for bucket in buckets for case in bucket.members}


def finished_passes(view: RunView, *, include_content: bool) -> Iterator[FinishedPass]:
    """Each pass whose results and buckets will not change any more, under each rubric."""
    state = view.state
    for evaluation in state.evaluations.values():
        if _is_ready(state, evaluation):
            for rubric, passes in evaluation.by_rubric.items():
                for rep, each in enumerate(passes):
                    complete = each.scored + each.errors >= evaluation.opened.case_count
                    if complete and not (
                        each.errors and _may_retry(state, evaluation, rubric, rep)
                    ):
                        yield FinishedPass(view, evaluation, rep, rubric, include_content)


def _is_ready(state: RunState, evaluation: Evaluation) -> bool:
    if evaluation.opened.purpose != "score":
        return False
    if evaluation.opened.split == "test":
        return state.final is not None
    if state.status != "running" or state.stop_reason is not None:
        return True
    row = next((row for row in state.rows if row.evaluation == evaluation.number), None)
    if row is None:
        return False
    if row is not state.kept[-1]:  # only the best version is still to get a census
        return True
    index = _census_index(state, evaluation)
    return index is not None and state.censuses[index].is_finished


def _may_retry(state: RunState, evaluation: Evaluation, rubric: int, rep: int) -> bool:
    """A resumed run tries unscored cases again, unless a decision already rests on them."""
    return state.final is None and not any(
        (row.evaluation, row.rubric) == (evaluation.number, rubric) and rep < (row.runs or 0)
        for row in state.rows
    )


def _census_index(state: RunState, evaluation: Evaluation) -> int | None:
    of_version = [
        index
        for index, census in enumerate(state.censuses)
        if census.opened.evaluation == evaluation.number
    ]
    return of_version[-1] if of_version else None
