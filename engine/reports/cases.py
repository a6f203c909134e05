"""One case as screens and reports show it, and which cases to list. Its text is unescaped."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from llmobs_tui.engine.core.buckets import Bucket, Description
from llmobs_tui.engine.core.case import NO_SCORE_IN_LOGS, Case, Split
from llmobs_tui.engine.core.conversation import Conversation, Message, is_chat, messages_of
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.results import SeenCall
from llmobs_tui.engine.core.steps import (
    Step,
    doubts_about,
    preamble,
    step_at,
    steps_of,
    tool_errors,
    users_words,
)
from llmobs_tui.engine.core.values import Json, as_text, counted
from llmobs_tui.engine.core.wording import dollars
from llmobs_tui.engine.reports.conversations import (
    LOG,
    LOGGED_OUTCOMES,
    Parting,
    how_it_stopped,
    tools_called,
    what_happened,
    with_ending,
)
from llmobs_tui.engine.reports.document import Cases
from llmobs_tui.engine.reports.iterations import (
    CaseMetric,
    VersionScores,
    case_metrics,
    version_name,
    versions,
)
from llmobs_tui.engine.review.labels import OutputLabels, output_digest
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.events import OutputRecorded as OutputRecorded  # for screens
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import Attempt, RunView

_SHORT_VALUE = 60  # a longer object is laid out on several lines
_CAUSES = {"app": "the app", "user": "the user", "outside": "an outside service", "none": "none"}


@dataclass(frozen=True)
class Described:
    """What a census says of a case."""

    description: Description | None = None
    bucket: Bucket | None = None
    of_other: str = ""  # the version whose output it describes, where that is another output

    @property
    def message(self) -> int | None:
        """The one that it cites, which has that place only in the output that was described."""
        return self.description.message if self.description and not self.of_other else None


@dataclass(frozen=True)
class CaseView:
    """One case in one pass of one version. A lone census may have no version."""

    view: RunView
    case: str
    version: VersionScores | None
    pass_index: int = 0

    @classmethod
    def in_worst_pass(cls, view: RunView, case: str, version: VersionScores | None) -> Self:
        index = version.worst_pass(case, view.state.objective) if version else 0
        return cls(view, case, version, index)

    @property
    def split(self) -> Split:
        return self.version.split if self.version else "val"

    @property
    def one_pass(self) -> Pass | None:
        return self.version.passes[self.pass_index] if self.version else None

    @property
    def attempt(self) -> Attempt:
        return self.view.attempt(self.one_pass, self.case) if self.one_pass else Attempt(None, None)

    @property
    def score(self) -> float | None:
        return self.one_pass.score(self.case) if self.one_pass else None

    @property
    def error(self) -> str | None:
        error = self.one_pass.error(self.case) if self.one_pass else None
        return None if error == NO_SCORE_IN_LOGS else error

    @property
    def digest(self) -> str | None:
        return output_digest(self.view, self.one_pass, self.case) if self.one_pass else None

    @property
    def described(self) -> Described:
        """By the newest census of this very output, or else the newest that has the case."""
        view, found = self.view, Described()
        rounds = list(enumerate(view.state.censuses)) if self.split == "val" else []
        for index, taken in reversed(rounds):
            census = view.census(index)
            buckets = census.buckets if census else []
            bucket = next((each for each in buckets if self.case in each.members), None)
            if (description := taken.descriptions.get(self.case)) or bucket:
                evidence = pass_of(view.state, taken)
                if evidence is None or output_digest(view, evidence, self.case) == self.digest:
                    return Described(description, bucket)
                if not found.of_other:
                    name = version_name(view.state, taken.opened.iteration)
                    found = Described(description, bucket, name)
        return found

    @property
    def has_wrong_reference(self) -> bool:
        census = self.view.census()
        return census is not None and self.case in census.wrong_references

    def is_overruled_by(self, label: Label | None) -> bool:
        if label is None or self.score is None:
            return False
        return self.view.state.objective.fails(self.score) != (label.label == "fail")

    @property
    def label_effect(self) -> str:
        """What a label that goes against the score does, and what it leaves alone."""
        state = self.view.state
        scorer = "judge" if state.created.judged else "scorer"
        if self.split == "test":
            return "A label on a held-out case changes nothing."
        if not state.is_ours:
            return "The label goes against the score. This copy's census and scores stay."
        if not state.calls_app:
            return "The label overrules the score in the census."
        if state.searches:
            return (
                f"The label overrules the {scorer} in the census and the briefing. "
                f"Keeps and the verdict still go by the {scorer}'s scores."
            )
        return (
            f"The label overrules the {scorer} in the census. "
            f"The scorecard and the gate still go by the {scorer}'s scores."
        )

    def in_each_version(self) -> list["CaseView"]:
        """In order of time. A trial, which is no version of the run, has its before and after."""
        known = [each for each in versions(self.view.state) if each.split == self.split]
        if (own := self.version) and all(each.key != own.key for each in known):
            known = [own.compared_with, own] if own.before else [own]
        return [self._in(each) for each in known]

    def side_by_side(self) -> list["CaseView"]:
        """Every variant, or else before and after. Empty where there is nothing to compare."""
        if (version := self.version) and self.view.state.has_scorecard:
            sides = self.in_each_version()
        elif version and any(each.is_finished(self.case) for each in version.before):
            sides = [CaseView.in_worst_pass(self.view, self.case, version.compared_with), self]
        else:
            sides = []
        return sides if len(sides) > 1 else []

    def counterpart(self) -> "CaseView":
        """Where there is room for two of `side_by_side`: the first, or beside that the next."""
        return next(each for each in self.side_by_side() if each is not self)

    def _in(self, version: VersionScores) -> "CaseView":
        is_own = self.version is not None and self.version.key == version.key
        return self if is_own else CaseView.in_worst_pass(self.view, self.case, version)

    @property
    def recorded(self) -> OutputRecorded | None:
        return self.view.output(self.one_pass, self.case) if self.one_pass else None

    @property
    def is_rerun(self) -> bool:
        return (recorded := self.recorded) is not None and recorded.conversation is not None

    def replies(self) -> list[Message]:
        return _replies(self.recorded)

    def messages(self, case: Case | None) -> list[Message]:
        return messages_in(case, self.recorded)

    def steps(self, case: Case | None) -> list[Step]:
        return _steps(case, self.recorded)

    def counts_messages(self, case: Case | None) -> bool:
        """Whether `messages` have the places that a label would give them."""
        if case is None or (recorded := self.recorded) is None:
            return False
        whole = messages_of(case.input, recorded.trace, recorded.output)
        return is_chat(case.input) or (self.is_rerun and whole is not None)

    def cited(self, case: Case | None) -> int | None:
        """The place among `messages` of the one that its description cites."""
        return _cited(self.described.message, case, self.recorded)

    def texts(self, case: Case | None) -> dict[str, str]:
        """Each part that the case has, uncut."""
        attempt = self.attempt
        output, score = attempt.output, attempt.score
        parts: dict[str, Json] = {
            "Scenario": case and case.scenario,
            "Input": None if case is None or case.input == [] else case.input,
            "Expected": case and case.expected,
            "Output": output and output.output,
            "Error": (output and output.error) or self.error,
            "Trace": output and output.trace,
            "Reason": (score and score.justification) or None,
            "Reply": score and score.raw_reply,
        }
        return {name: laid_out(value) for name, value in parts.items() if value is not None}

    def texts_beside_messages(self, case: Case | None) -> dict[str, str]:
        """Those of `texts` that the conversation does not hold whole."""
        recorded = self.attempt.output
        held = {"Scenario", "Output"}
        if case is None or is_chat(case.input) or chat_in(case.input) is None:
            held.add("Input")
        if recorded and (is_chat(recorded.trace) or not recorded.trace):
            held.add("Trace")
        return {name: text for name, text in self.texts(case).items() if name not in held}

    def metrics(self) -> list[CaseMetric]:
        """Those that the config names, but for what `usage` gives."""
        state = self.view.state
        scored = {each.name for each in state.settings.metrics if each.usage is None}
        return [each for each in case_metrics(state, self.attempt) if each.name in scored]

    def usage(self) -> list[str]:
        return usage_words(recorded) if (recorded := self.attempt.output) else []


def usage_words(recorded: OutputRecorded) -> list[str]:
    """The cost, tokens and latency of the app's call, as far as they are known."""
    cost, tokens, seconds = recorded.cost_usd, recorded.usage("tokens"), recorded.seconds
    known = [] if cost is None else [dollars(cost)]
    if tokens is not None:
        known.append(counted(int(tokens), "token"))
    if recorded.untied:
        known.append("without calls that belong to no case")
    return [*known, _duration(seconds)] if seconds else known


def call_words(call: SeenCall) -> list[str]:
    """Of a model call that the app made."""
    words = [] if call.cost_usd is None else [dollars(call.cost_usd)]
    if call.input_tokens is not None:
        words.append(f"{call.input_tokens:,} tokens in, {call.output_tokens or 0:,} out")
    return [*words, *(["estimated"] if call.is_estimate else []), _duration(call.seconds)]


def _duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def laid_out(value: Json) -> str:
    text = as_text(value)
    return text if len(text) <= _SHORT_VALUE else as_text(value, indent=2)


def steps_in(messages: list[Message]) -> list[Step]:
    return steps_of(Conversation("", messages))


def chat_in(value: Json) -> list[Message] | None:
    """The value if it is a chat, or else its first field that is one."""
    fields = value.values() if isinstance(value, dict) else ()
    return next((each for each in (value, *fields) if is_chat(each)), None)


def _replies(recorded: OutputRecorded | None) -> list[Message]:
    """What the app did and said, as messages. A trace that is no chat is left out."""
    if recorded is None:
        return []
    steps, output = recorded.trace if is_chat(recorded.trace) else [], recorded.output
    if is_chat(output) or is_chat([output]):
        return [*steps, *(output if is_chat(output) else [output])]
    return steps if output is None else [*steps, {"role": "assistant", "content": output}]


def messages_in(case: Case | None, recorded: OutputRecorded | None) -> list[Message]:
    """Empty where neither the input nor what the app did is a chat."""
    given, replies = case and case.input, _replies(recorded)
    if chat := _opening(given, recorded):
        return [*chat, *replies]
    if recorded is None:
        return []
    parts = (recorded.trace, recorded.output, [recorded.output])
    if not (recorded.conversation or any(map(is_chat, parts))):
        return []
    asked = [] if given in (None, []) else [{"role": "user", "content": given}]
    # A trace may begin with the input itself, which then has no place of its own.
    return (asked and messages_of(given, replies, None)) or [*asked, *replies]


def _opening(given: Json, recorded: OutputRecorded | None) -> list[Message] | None:
    """A re-run takes an object for the user's first turn, whatever its fields hold."""
    return chat_in(given) if is_chat(given) or not (recorded and recorded.conversation) else None


def _cited(message: int | None, case: Case | None, recorded: OutputRecorded | None) -> int | None:
    """A describer counts an object as one message, even where a field of it is a whole chat."""
    if message is None or case is None or is_chat(case.input):
        return message
    return message + len(_opening(case.input, recorded) or [case.input]) - 1


def _steps(case: Case | None, recorded: OutputRecorded | None) -> list[Step]:
    steps = with_ending(steps_in(messages_in(case, recorded)), recorded)
    return [*_preamble(case), *steps] if steps else []


def logged_steps(case: Case | None) -> list[Step]:
    """Empty where it has no log, or that holds no more than its input."""
    if case is None or not case.log or case.log == case.input:
        return []
    return [*_preamble(case), *steps_in(case.log)]


def _preamble(case: Case | None) -> list[Step]:
    return preamble(case.tools, case.system, case.scenario) if case else []


def cause_of(description: Description | None) -> str:
    return f"cause: {_CAUSES[description.cause]}" if description and description.cause else ""


def input_words(case: Case) -> Json:
    """For a row of a list: the scenario, or of a chat what the user said."""
    if case.scenario and case.log in (None, case.input):
        return case.scenario
    if (chat := case.log or chat_in(case.input)) is None:
        return case.input
    return users_words(steps_in([each for each in chat if each["role"] == "user"] or chat))


def output_words(value: Json) -> Json:
    """For a row of a list: of messages, the last that was said, or else the tools called."""
    if (chat := chat_in(value) or chat_in([value])) is None:
        return value
    steps = steps_in(chat)
    said = [step.text for step in steps if step.kind == "assistant"]
    return said[-1] if said else ", ".join(f"{s.tool}()" for s in steps if s.kind == "tool")


@dataclass(frozen=True)
class CaseQuery:
    """Which of a version's cases to list."""

    filter: str = "all"
    bucket: Bucket | None = None
    text: str = ""

    def tests(
        self,
        view: RunView,
        version: VersionScores | None,
        cases: Mapping[str, Case],
        label_of: Callable[[CaseView], Label | None],
    ) -> list[Callable[[str], bool]]:
        """A case is listed if it passes them all. The cheapest come first."""
        wanted = self.text.strip().casefold()
        filters = version.filters(view.state.objective) if version else {}
        scored_failing = filters.get("failing", lambda case: False)

        def shown(case_id: str) -> CaseView:
            return CaseView.in_worst_pass(view, case_id, version)

        def is_failing(case_id: str) -> bool:
            label = label_of(subject := shown(case_id))
            if label and subject.split == "val":
                return label.label == "fail"
            return scored_failing(case_id)

        def has_wanted(values: Iterable[Json]) -> bool:
            return any(wanted in as_text(each).casefold() for each in values if each is not None)

        def mentions(case_id: str) -> bool:
            case, subject = cases.get(case_id), shown(case_id)
            if has_wanted((case_id, *((case.input, case.expected, case.scenario) if case else ()))):
                return True
            attempt, label = subject.attempt, label_of(subject)
            if (said := attempt.output) and has_wanted((said.error, said.output, said.trace)):
                return True
            reason = attempt.score and attempt.score.justification
            # In stored messages, the quotes and accents of a tool's JSON are escaped.
            steps = (step.whole for step in subject.steps(case) if step.is_message)
            return has_wanted((reason, label and label.observation, *steps))

        filters |= {
            "failing": is_failing,
            "labelled": lambda case: label_of(shown(case)) is not None,
            "errors": lambda case: tool_errors(shown(case).steps(cases.get(case))) > 0,
        }
        tests: list[Callable[[str], bool]] = []
        if self.bucket:
            tests.append(set(self.bucket.members).__contains__)
        if self.filter != "all":
            tests.append(filters.get(self.filter, lambda case: False))
        if wanted:
            tests.append(mentions)
        return tests


@dataclass(frozen=True)
class ShownOutput:
    label: str  # whose it is
    score: float | None
    output: Json
    reason: str
    metrics: list[CaseMetric]
    opinion: str  # a person's label of it
    steps: list[Step]  # the whole conversation, where the case is one
    offset: int | None  # of the output in the run's log, which tells it from any other
    counts: str = ""  # these three: of a re-run
    called: str = ""
    stopped: str = ""


@dataclass(frozen=True)
class Talk:
    """One conversation to read, or several side by side."""

    case: "ShownCase"
    sides: list[ShownOutput]
    has_log: bool = False  # as its first side

    @property
    def identity(self) -> Hashable:
        """The same in every list that shows the same conversation."""
        marks = tuple(step.mark for side in self.sides for step in side.steps)
        return (
            self.case.id,
            self.case.description,
            marks,
            *((s.label, s.offset) for s in self.sides),
        )

    @cached_property
    def parting(self) -> Parting:
        return Parting.of([side.steps for side in self.sides], own=len(self.sides) - 1)

    @property
    def steps(self) -> list[Step]:
        own = (step for turn in self.parting.turns for side in turn for step in side)
        return [*self.parting.shared, *own]


@dataclass(frozen=True)
class ShownCase:
    id: str
    input: Json  # of a conversation, the user's words
    input_name: str
    expected: Json
    description: str
    doubts: list[str]
    answers: list[ShownOutput]
    log: ShownOutput | None

    @cached_property
    def talks(self) -> list[Talk]:
        """The versions beside each other, and each beside the log."""
        sides = [each for each in self.answers if each.steps]
        with_log = [Talk(self, [self.log, each], has_log=True) for each in sides if self.log]
        return with_log if len(sides) == len(with_log) <= 1 else [Talk(self, sides), *with_log]


def read_cases(cases: Cases, most: int, labels: OutputLabels | None = None) -> list[ShownCase]:
    """Outputs are read only here, so a long list costs no more than a short one."""
    return [_read_case(cases, case_id, labels) for case_id in cases.ids[:most]]


def _read_case(cases: Cases, case_id: str, labels: OutputLabels | None) -> ShownCase:
    case = cases.view.cases(cases.split).get(case_id) or Case(case_id, None, None)
    found = (_read_output(cases, version, case, labels) for version in cases.versions)
    description, logged = cases.descriptions.get(case_id), logged_steps(case)
    cause, outcome = cause_of(description), LOGGED_OUTCOMES[case.logged_pass]
    name = "Scenario" if case.scenario else "User" if chat_in(case.input) else "Input"
    return ShownCase(
        id=case_id,
        input=input_words(case),
        input_name="Logged user" if logged else name,
        expected=case.expected,
        description=description.text + (f" ({cause})" if cause else "") if description else "",
        doubts=doubts_about(Conversation(case_id, [], metadata=case.metadata or {})),
        answers=[answer for answer in found if answer],
        log=ShownOutput(LOG, None, outcome, "", [], "", logged, None) if logged else None,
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
    steps, description = _steps(case, recorded), cases.descriptions.get(case.id)
    if description:
        _mark(steps, _cited(description.message, case, recorded), description.author)
    if person:
        _mark(steps, person.message, person.author or "a person")
    return ShownOutput(
        version,
        mean,
        steps[-1].whole.strip() if steps and is_chat([output]) else output,
        reason,
        case_metrics(view.state, attempt),
        _opinion(person, description),
        steps,
        typical.output_at(case.id),
        ", ".join(what_happened(recorded)),
        tools_called(recorded),
        how_it_stopped(recorded),
    )


def _opinion(label: Label | None, description: Description | None) -> str:
    if label is None:
        return ""
    is_said = description is not None and description.is_observation
    observation = f": {label.observation}" if label.observation and not is_said else "."
    return f"Labelled {label.label} by {label.author or 'a person'}{observation}"


def _mark(steps: list[Step], message: int | None, author: str) -> None:
    if message is not None and (index := step_at(steps, message)) is not None:
        steps[index].mark = f"First wrong, says {author}."
