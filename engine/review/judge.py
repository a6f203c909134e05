"""Judging logged conversations by a rubric."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from pydantic import ValidationError

from llmobs_tui.engine.core.case import Case, Score, Unscored, sample
from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.config.rubrics import JudgeTask, Rubric
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.core.label import (
    Label,
)
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.values import Json, Record, shorten
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.evaluation.scorers.judge import Judge, is_abstention
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.review.labels import conversation_of, labels_in_folder
from llmobs_tui.engine.store.events import EvaluationOpened, Event, OutputRecorded, ScoreRecorded
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import MODEL_IDENTITY
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

EVALUATION = 0  # the only one, in a judge check and in a census of logs
_NAMED_EXAMPLE = re.compile(r"^[-*\s]*Example (.+?): ", re.MULTILINE)
_MOST_ERRORS_IN_A_ROW = 20
SUBFOLDER = "judges"


class Judgement(Record):
    prompt: str  # a digest
    score: float | None  # None: it abstained
    reason: str


class LogJudge:
    """`settings` are those of `model`, and `home` is a `.auto_experiment` folder.

    Judgements are appended to a file there. Several processes may add to it, and a damaged line
    costs a call.
    """

    def __init__(
        self,
        model: Model,
        settings: ModelSettings,
        rubric: Rubric,
        notes: Sequence[str],
        home: Path,
    ) -> None:
        self._judge = Judge(model, rubric.text, yes_no=rubric.yes_no, examples=rubric.examples)
        self._notes = notes
        identity = settings.model_dump(include=MODEL_IDENTITY | {"base_url"})
        name = digest_of([identity, rubric.text, JUDGE_PROMPT_VERSION])
        self._path = home / "judgements" / f"{name}.jsonl"
        self._stored: dict[str, Judgement] = {}
        for _, line in read_lines(self._path):
            with suppress(ValidationError):
                judgement = Judgement.model_validate_json(line)
                self._stored[judgement.prompt] = judgement
        self.reused = 0

    def unpaid_prompt(self, conversation: Conversation) -> str | None:
        """What `judge` would send. None where its judgement is stored."""
        prompt = self._judge.prompt_for(conversation, self._notes)
        return None if digest_of(prompt) in self._stored else prompt

    async def judge(self, conversation: Conversation, *, afresh: bool = False) -> Score | Unscored:
        """An error is not kept, so it is tried again the next time."""
        prompt = self._judge.prompt_for(conversation, self._notes)
        key = digest_of(prompt)
        if not afresh and (known := self._stored.get(key)):
            self.reused += 1
            if known.score is None:
                return Unscored(known.reason)
            return Score(known.score, known.reason)
        result = await self._judge.ask(prompt)
        if isinstance(result, Score):
            self._store(Judgement(prompt=key, score=result.value, reason=result.justification))
        elif is_abstention(result.cause):
            self._store(Judgement(prompt=key, score=None, reason=result.cause))
        return result

    def _store(self, judgement: Judgement) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            file.write(redact(judgement.model_dump_json()).encode() + b"\n")
        self._stored[judgement.prompt] = judgement


def output_events(outputs: Mapping[str, tuple[Json, Json]], case_count: int) -> Iterator[Event]:
    """Logged outputs and traces, by case. `case_count` includes the cases recorded before."""
    yield EvaluationOpened(
        number=EVALUATION, sha="", split="val", iteration=0, case_count=case_count, passes=1
    )
    for case, (output, trace) in outputs.items():
        yield OutputRecorded(evaluation=EVALUATION, case=case, rep=0, output=output, trace=trace)


def score_event(case: str, result: Score | Unscored) -> ScoreRecorded:
    event = partial(ScoreRecorded, evaluation=EVALUATION, case=case, rep=0)
    if isinstance(result, Score):
        return event(score=result.value, justification=result.justification)
    return event(error=result.cause, raw_reply=result.raw_reply)


async def judge_cases(
    journal: Journal, judge: LogJudge, ids: Sequence[str], concurrency: int
) -> None:
    """Records a score, or the cause for none, for each of these that has neither yet. In order.

    Raises `RunStopped` at the budget, and when the judge fails time after time.
    """
    one_pass, errors_in_a_row = journal.state.evaluations[EVALUATION].passes[0], 0
    pending = [case for case in ids if one_pass.score_at(case) is None]

    async def judge_one(case: str) -> None:
        nonlocal errors_in_a_row
        result = await judge.judge(conversation_of(journal.view, one_pass, case))
        journal.record(score_event(case, result))
        if isinstance(result, Score) or is_abstention(result.cause):
            errors_in_a_row = 0
            return
        errors_in_a_row += 1
        if errors_in_a_row >= _MOST_ERRORS_IN_A_ROW:
            raise RunStopped(
                f"{errors_in_a_row} conversations in a row got no judgement. The last cause: "
                f"{shorten(result.cause, 600)}"
            )

    if pending:
        journal.enter("judging", len(ids), len(ids) - len(pending))
        await for_each(pending, judge_one, min(concurrency, len(pending)))
    if judge.reused:
        message = f"{judge.reused:,} of the judgements were stored already, and cost no call."
        journal.notice("stored-judgements", message, "info")


def digest_of(value: Json) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()


def task_of(state: RunState) -> JudgeTask:
    try:
        return JudgeTask.model_validate(state.config.get("judge"))
    except ValidationError:
        raise InputError("events.jsonl has no readable rubric among its settings.") from None


def labels_of(view: RunView) -> LogLabels:
    task = task_of(view.state)
    return labels_in_folder(view, task.logs, task.labels)


@lru_cache(maxsize=1)
def judging_order(view: RunView) -> list[str]:
    """Random, so that those judged before a stop are a fair sample."""
    return sample(view.cases(), len(view.cases()), seed=0)


def to_judge(view: RunView) -> list[str]:
    """The labelled conversations first, and then the others."""
    order = judging_order(view)
    labels = score_labels(view.cases().values()) | labels_of(view).current_labels
    others = [case for case in order if case not in labels]
    return [case for case in order if case in labels] + others[: task_of(view.state).max_unlabelled]


def examples_of(rubric: Rubric) -> set[str]:
    """The conversations that the judge is shown, or that a line "Example ID: …" tells it of."""
    return {each.id for each in rubric.examples} | set(_NAMED_EXAMPLE.findall(rubric.text))


def score_labels(cases: Collection[Case]) -> dict[str, Label]:
    """Of logs whose scores serve as labels. Where only some have one, they are no fair sample."""
    scored = [each for each in cases if each.logged_pass is not None]
    return {
        each.id: Label(
            each.id,
            "pass" if each.logged_pass else "fail",
            author="the logs' score",
            random=len(scored) == len(cases),
        )
        for each in scored
    }
