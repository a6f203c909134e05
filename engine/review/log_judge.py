"""Judging logged conversations by a rubric, with every judgement kept for the next time."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.config.rubrics import Rubric
from llmobs_tui.engine.core.conversation import Conversation, is_chat, messages_of
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.score import Score, Unscored
from llmobs_tui.engine.core.values import Json, Record, shorten
from llmobs_tui.engine.evaluation.scorers.judge import Judge, is_abstention
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import ScoreRecorded
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import MODEL_IDENTITY
from llmobs_tui.engine.store.view import RunView


class Judgement(Record):
    prompt: str  # a digest
    score: float | None  # None: it abstained
    reason: str


class Judgements:
    """A file that only grows. Several processes may add to it, and a damaged line costs a call."""

    def __init__(self, home: Path, judge: str) -> None:
        self._path = home / "judgements" / f"{judge}.jsonl"
        self._known: dict[str, Judgement] = {}
        for _, line in read_lines(self._path):
            try:
                judgement = Judgement.model_validate_json(line)
            except ValidationError:
                continue
            self._known[judgement.prompt] = judgement

    def get(self, prompt: str) -> Judgement | None:
        return self._known.get(prompt)

    def add(self, judgement: Judgement) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            file.write(redact(judgement.model_dump_json()).encode() + b"\n")
        self._known[judgement.prompt] = judgement


_MOST_ERRORS_IN_A_ROW = 20


class LogJudge:
    """`settings` are those of `model`, and `home` is a `.auto_experiment` folder."""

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
        self._stored = Judgements(home, _digest([identity, rubric.text, JUDGE_PROMPT_VERSION]))
        self.reused = 0

    async def judge(self, conversation: Conversation, *, afresh: bool = False) -> Score | Unscored:
        """An error is not kept, so it is tried again the next time."""
        prompt = self._judge.prompt_for(conversation, self._notes)
        key = _digest(prompt)
        if not afresh and (known := self._stored.get(key)):
            self.reused += 1
            if known.score is None:
                return Unscored(known.reason)
            return Score(known.score, known.reason)
        result = await self._judge.ask(prompt)
        if isinstance(result, Score):
            self._stored.add(Judgement(prompt=key, score=result.value, reason=result.justification))
        elif is_abstention(result.cause):
            self._stored.add(Judgement(prompt=key, score=None, reason=result.cause))
        return result


async def judge_cases(
    journal: Journal, judge: LogJudge, evaluation: Evaluation, ids: Sequence[str], concurrency: int
) -> None:
    """Records a score, or the cause for none, for each of these that has neither yet. In order.

    Raises `RunStopped` at the budget, and when the judge fails time after time.
    """
    one_pass, errors_in_a_row = evaluation.passes[0], 0
    pending = [case for case in ids if one_pass.score_at(case) is None]

    async def judge_one(case: str) -> None:
        nonlocal errors_in_a_row
        result = await judge.judge(conversation_of(journal.view, one_pass, case))
        event = ScoreRecorded(evaluation=evaluation.number, case=case, rep=0)
        if isinstance(result, Score):
            journal.record(event.replace(score=result.value, justification=result.justification))
        else:
            journal.record(event.replace(error=result.cause, raw_reply=result.raw_reply))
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


def conversation_of(view: RunView, one_pass: Pass, case_id: str) -> Conversation:
    """A case and its recorded output. Its error is the output's, or `error` in its metadata."""
    case, recorded = view.cases()[case_id], view.output(one_pass, case_id)
    output, trace = (recorded.output, recorded.trace) if recorded else (None, None)
    given = case.input if is_chat(case.input) else [{"role": "user", "content": case.input}]
    start = 1 if case.input == [] else 0  # the assistant spoke first
    error = (recorded and recorded.error) or (case.metadata or {}).get("error")
    messages = (messages_of(given, trace, output) or [])[start:]
    return Conversation(case.id, messages, error, expected=case.expected)


def _digest(value: Json) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
