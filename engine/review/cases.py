"""Test cases from labelled conversations: a failure to be fixed, or a pass to be kept."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmobs_tui.engine.core.conversation import Conversation, Message, text_of, tool_calls_of
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import read_text_file, write_atomically
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.label import CRITERION, PASS_CRITERION, Label
from llmobs_tui.engine.core.outputs import check_output
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Fields, counted, listed, on_one_line, shorten
from llmobs_tui.engine.data.columns import id_text
from llmobs_tui.engine.data.ids import with_suffix
from llmobs_tui.engine.data.labels import CASES_SUFFIX, SUFFIX
from llmobs_tui.engine.data.log_labels import LogLabels, saved_in
from llmobs_tui.engine.store.folder import list_runs
from llmobs_tui.engine.store.view import RunView

_SHARED_IDS = ("conversation_id", "session_id", "thread_id")
_LONGEST_STEP, _MOST_STEPS = 400, 40


@dataclass
class WrittenCases:
    path: Path
    written: list[str] = field(default_factory=list)
    whole: list[str] = field(default_factory=list)  # written, to be replayed from the first turn
    already_there: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def is_nothing(self) -> bool:
        return not (self.written or self.already_there)

    def __str__(self) -> str:
        asides = (
            (self.whole, "To be run from the first turn, which needs [conversation]"),
            (self.already_there, "Already there, and left as they are"),
            (self.unread, "Skipped, as a part of the conversation is unread"),
            (self.left_out, "Skipped, as a case needs an input, and a failure an observation"),
        )
        first = f"Wrote {counted(len(self.written), 'case')} to {self.path}."
        if not any(ids for ids, _ in asides) and not self.written:
            first += (
                " Only labelled conversations are written. The logs serve as cases as they are."
            )
        return " ".join([first, *(f"{why}: {listed(ids, 3)}." for ids, why in asides if ids)])


def cases_path(labels: Path) -> Path:
    return labels.with_name(labels.name.removesuffix(SUFFIX) + CASES_SUFFIX)


def case_row(conversation: Conversation, label: Label | None) -> Fields | None:
    """Where the app is to go on, what it must do from there, and the log to go by."""
    if label is None or (label.label == "fail" and not label.observation):
        return None
    messages, passed = conversation.messages, label.label == "pass"
    start, is_whole = _start(messages, None if passed else label.message)
    if not messages[:start]:
        return None
    criterion = _as_logged(messages[start:], label) if passed else CRITERION + label.observation
    row = {
        "id": conversation.id,
        "input": messages[:start],
        "expected_output": criterion,
        "conversation_id": shared_id(conversation),
        "logged_pass": passed,
        "log": messages,
    }
    more = {"tools": conversation.tools, "whole_log": is_whole}
    return row | {key: value for key, value in more.items() if value}


def shared_id(conversation: Conversation) -> str:
    """The same for rows of the logs that are parts of one conversation."""
    ids = (id_text(conversation.metadata.get(key)) for key in _SHARED_IDS)
    return next(filter(None, ids), conversation.id)


def _start(messages: list[Message], wrong: int | None) -> tuple[int, bool]:
    """Before something that the app said, which is all that it can say differently.

    Where the fault is not known to follow that, the log is replayed whole, which is the flag.
    """
    roles = [message.get("role") for message in messages]
    replies = [place for place, role in enumerate(roles) if role == "assistant"]
    turns = [place for place, role in enumerate(roles) if role == "user"]
    if wrong is not None and wrong < len(messages):
        if roles[wrong] in ("tool", "function"):
            cut = max((place for place in replies if place < wrong), default=None)
        else:
            cut = next((place for place in replies if place >= wrong), None)
        if cut is None and turns[-1:] == [wrong]:  # it got no answer
            return wrong + 1, False
        if cut is not None and (not turns or cut > turns[0]):
            return cut, False
    if not turns:
        return [*replies, len(messages)][0], False
    # A log often ends with a goodbye that nothing answers.
    answered = [place for place in turns if replies and place < replies[-1]]
    return turns[0] + 1, len(answered) > 1


def _as_logged(messages: list[Message], label: Label) -> str:
    def steps() -> Iterator[str]:
        for message in (each for each in messages if each.get("role") == "assistant"):
            if text := text_of(message).strip():
                yield f"said: {text}"
            yield from (f"called {call.name}({call.arguments})" for call in tool_calls_of(message))

    lines = [f"- {shorten(on_one_line(step), _LONGEST_STEP)}" for step in steps()]
    if len(lines) > _MOST_STEPS:
        half = _MOST_STEPS // 2
        lines[half:-half] = [f"- ({len(lines) - _MOST_STEPS} more steps)"]
    note = f"The reviewer noted: {label.observation} " if label.observation else ""
    return "\n".join([f"{PASS_CRITERION}{note}There, the assistant:", *(lines or ["- was silent"])])


def with_described_faults(labels: LogLabels, ids: Sequence[str], start: Path) -> dict[str, Label]:
    """A failure with no marked message gets the one that the newest census of it cites."""
    found = labels.current_labels.copy()
    failures = (found[case] for case in ids if case in found and found[case].label == "fail")
    unmarked = {labels.known[each.id].key: each for each in failures if each.message is None}
    for folder in list_runs(start, "censuses") if unmarked else ():
        saved = saved_in(folder.path).conversations
        there = {each.id: each.key for each in saved if each.key in unmarked}
        with suppress(InputError):  # reported when that census is opened
            census = RunView.load(folder).census() if there else None
            for case, described in census.descriptions.items() if census else ():
                is_cited = described.message is not None and not described.is_observation
                if is_cited and described.is_apps_fault and there.get(case) in unmarked:
                    label = unmarked.pop(there[case])
                    found[label.id] = replace(label, message=described.message)
    return found


def write_cases(
    conversations: Iterable[Conversation], labels: Mapping[str, Label], path: Path
) -> WrittenCases:
    """Adds to the file. The cases in it stay as they are, since a person may have edited them."""
    check_output(path, is_own=holds_cases)
    text, logs = _cases_in(path)
    result, lines = WrittenCases(path), []
    for conversation in conversations:
        if (row := case_row(conversation, labels.get(conversation.id))) is None:
            result.left_out.append(conversation.id)
            continue
        if _is_other(logs.get(row["id"]), conversation.messages):
            row["id"] = with_suffix(conversation)
        if row["id"] in logs:
            result.already_there.append(row["id"])
        elif conversation.unread:
            result.unread.append(conversation.id)
        else:
            lines.append(redact(json.dumps(row, ensure_ascii=False)) + "\n")
            result.written.append(row["id"])
            result.whole += [row["id"]] if "whole_log" in row else []
    if lines:
        write_lines(path, [text.rstrip("\n") + "\n", *lines] if text.strip() else lines)
    return result


def _is_other(log: object, messages: list[Message]) -> bool:
    """Whether a case has this id from another conversation, as where ids are used again."""
    if not isinstance(log, list):
        return False
    return bool(log != json.loads(redact(json.dumps(messages[: len(log)], ensure_ascii=False))))


def holds_cases(path: Path) -> bool:
    """Raises `InputError` where it does not."""
    return bool(_cases_in(path))


def _cases_in(path: Path) -> tuple[str, dict[str, object]]:
    """Its text, and each case's log by id."""
    refusal = f"{path} is not a JSONL file of cases. Name another file."
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(refusal)
    try:
        if (text := read_text_file(path) if path.exists() else "") is None:
            raise InputError(refusal)
        lines = text.removeprefix("\ufeff").split("\n")
        rows = [parse_json(line) for line in lines if line.strip()]
    except (ValueError, OSError):
        raise InputError(refusal) from None
    if not all(isinstance(row, dict) and "input" in row and "output" not in row for row in rows):
        raise InputError(refusal)
    return text, {str(row.get("id")): row.get("log") for row in rows}


def write_lines(path: Path, lines: list[str]) -> None:
    try:
        write_atomically(path.resolve(), lines)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
