"""The cases behind a figure, read from the log in order to be shown."""

from collections.abc import Hashable
from dataclasses import dataclass

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.conversation import Conversation, is_chat, messages_of
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.steps import Step, step_at, steps_of, users_words
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.reports.document import Cases
from llmobs_tui.engine.reports.metrics import CaseMetric, case_metrics
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.evaluation import case_mean


@dataclass(frozen=True)
class ShownStep:
    step: Step
    mark: str  # who says that it is the first that went wrong


@dataclass(frozen=True)
class ShownOutput:
    label: str  # whose it is
    score: float | None
    output: Json
    reason: str
    metrics: list[CaseMetric]
    opinion: str  # a person's label of it
    steps: list[ShownStep]  # the whole conversation, where the case is one
    offset: int | None  # of the output in the log, which tells it from any other


@dataclass(frozen=True)
class ShownCase:
    id: str
    input: Json  # of a conversation, the user's words
    expected: Json
    description: str
    answers: list[ShownOutput]
    opening: list[ShownStep]  # of a conversation, the part that every answer follows

    @property
    def identity(self) -> Hashable:
        """The same in every list that shows the same conversation."""
        marks = tuple(each.mark for answer in self.answers for each in answer.steps)
        return self.id, self.description, marks, *((a.label, a.offset) for a in self.answers)

    @property
    def steps(self) -> list[Step]:
        own = (each for answer in self.answers for each in answer.steps[len(self.opening) :])
        return [each.step for each in (*self.opening, *own)]


def read_cases(cases: Cases, most: int, labels: OutputLabels | None = None) -> list[ShownCase]:
    """Outputs are read only here, so a long list costs no more than a short one."""
    return [_read_case(cases, case_id, labels) for case_id in cases.ids[:most]]


def _read_case(cases: Cases, case_id: str, labels: OutputLabels | None) -> ShownCase:
    case = cases.view.cases(cases.split).get(case_id) or Case(case_id, None, None)
    found = (_read_output(cases, version, case, labels) for version in cases.versions)
    answers = [answer for answer in found if answer]
    opening = steps_of(Conversation(case_id, case.input)) if is_chat(case.input) else []
    # A call that ends the input has its result in each answer.
    while opening and opening[-1].kind == "tool" and opening[-1].result_message is None:
        opening.pop()
    marks = [
        " ".join(dict.fromkeys(a.steps[index].mark for a in answers if a.steps[index].mark))
        for index in range(len(opening))
    ]
    description = cases.descriptions.get(case_id)
    return ShownCase(
        id=case_id,
        input=users_words(opening) if opening else case.input,
        expected=case.expected,
        description=description.text if description else "",
        answers=answers,
        opening=list(map(ShownStep, opening, marks)),
    )


def _read_output(
    cases: Cases, version: str, case: Case, labels: OutputLabels | None
) -> ShownOutput | None:
    """The case's mean score, with the output of the pass that comes closest to it."""
    view, passes = cases.view, cases.versions[version]
    mean = case_mean(passes, case.id)
    finished = [each for each in reversed(passes) if each.is_finished(case.id)]
    if not finished:
        return None
    scored = [each for each in finished if each.score(case.id) is not None] or finished
    typical = min(scored, key=lambda each: abs((each.score(case.id) or 0.0) - (mean or 0.0)))
    attempt = view.attempt(typical, case.id)
    reason = typical.error(case.id) or (attempt.score.justification if attempt.score else "")
    recorded, person = attempt.output, labels.label_of(typical, case.id) if labels else None
    output = recorded and recorded.output
    messages = messages_of(case.input, recorded and recorded.trace, output)
    steps = steps_of(Conversation(case.id, messages or []))
    description = cases.descriptions.get(case.id)
    return ShownOutput(
        version,
        mean,
        steps[-1].whole.strip() if steps and is_chat([output]) else output,
        reason,
        case_metrics(view.state, attempt),
        _opinion(person, description),
        _marked(steps, person, description),
        typical.output_at(case.id),
    )


def _opinion(label: Label | None, description: Description | None) -> str:
    if label is None:
        return ""
    is_said = description is not None and description.is_observation
    observation = f": {label.observation}" if label.observation and not is_said else "."
    return f"Labelled {label.label} by {label.author or 'a person'}{observation}"


def _marked(
    steps: list[Step], label: Label | None, description: Description | None
) -> list[ShownStep]:
    marks = {}
    if description and description.message is not None:
        marks[step_at(steps, description.message)] = f"First wrong, says {description.author}."
    if label and label.message is not None:
        marks[step_at(steps, label.message)] = f"First wrong, says {label.author or 'a person'}."
    return [ShownStep(step, marks.get(index, "")) for index, step in enumerate(steps)]
