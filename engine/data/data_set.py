"""An experiment's cases, from a data set or from logs, each set to where its run starts."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.config.experiment import Config, DataConfig
from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Conversation,
    Message,
    is_chat,
    text_of,
    unread_in,
)
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import Place, suffix_of
from llmobs_tui.engine.core.label import is_criterion
from llmobs_tui.engine.core.messages import chat_messages
from llmobs_tui.engine.core.redaction import masked
from llmobs_tui.engine.core.values import Fields, counted, listed
from llmobs_tui.engine.data.load import cases_from_records, load_cases
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.logs.format import LogFormat, LogOptions
from llmobs_tui.engine.data.logs.reading import Logs, format_of, read_logs, was_imported
from llmobs_tui.engine.data.promptfoo import holds_tests
from llmobs_tui.engine.data.records import kind_of

_PROSE = re.compile(r"(README|LICEN[CS]E|NOTICE)(\.\w+)?|.*\.(md|rst)", re.IGNORECASE)
_CHOOSE_REPLAY = """\
The cases are logs with several turns of the user, such as {id}. Say how to run them again:

[conversation]
replay = "simulated"    # the first turn as logged, and the rest by a model that plays the user
# replay = "logged"     # the logged turns in order, whatever the app says
# replay = "last-turn"  # the logged history, frozen; the app answers once"""


def load_data_set(path: Path, config: Config) -> tuple[list[Case], list[str]]:
    """The cases, and warnings. A file that has the columns of `[data]` is read by those."""
    data = config.data
    if path.is_file():
        _check_fits(path, data)
    named = {} if data.id == DataConfig().id else {"id": data.id}
    options = LogOptions(named, sheet=data.sheet, key=data.key)
    if not path.is_dir() and not was_imported(path, options):
        found = format_of(path, options)
        try:
            cases = load_cases(
                path,
                data,
                needs_reference=config.needs_reference,
                carry=config.carried_columns,
                finish=partial(_started, config, is_logged=False),
            )
        except InputError:
            if found is None or (config.needs_reference and holds_tests(path, data)):
                raise
        else:
            if config.conversation and _names_whole_logs(data, cases):
                options = replace(options, messages=data.input_columns[0])
                data = data.model_copy(update={"input": DataConfig().input})
            elif found is None:
                return cases, []
            elif not _are_parts_of_logs(config, cases):
                safe = [Case.from_row(masked(case.to_row())) for case in cases]
                changed = [new.id for new, old in zip(safe, cases, strict=True) if new != old]
                keys = [f"Keys in {path} are masked ({listed(changed, 3)})."] if changed else []
                return safe, [*_row_warnings(path, found, cases), *keys]
    logs = read_logs([path], options)
    records = _log_records(path, logs, config, is_whole=data.input == DataConfig().input)
    cases = cases_of(records, config, data.model_copy(update={"id": "id"}), is_logged=True)
    return cases, logs.notes


def _names_whole_logs(data: DataConfig, cases: list[Case]) -> bool:
    """Whether `input` is a column of logs, which then keep their scores and labels."""
    if "input" not in data.model_fields_set or not isinstance(data.input, str):
        return False
    is_plain = all(case.log and case.expected is None and not case.scenario for case in cases)
    return is_plain and data.input != DataConfig().input


def _are_parts_of_logs(config: Config, cases: list[Case]) -> bool:
    """A scenario makes a case of any row, and a span has an input, but a log is more than that."""
    is_unnamed = "input" not in config.data.model_fields_set
    if config.conversation and is_unnamed and all(case.expected is None for case in cases):
        return True
    return all(case.input == [] for case in cases)


def _row_warnings(path: Path, found: LogFormat | str, cases: list[Case]) -> Iterator[str]:
    if isinstance(found, LogFormat):
        yield (
            f"{path} has the columns of [data], so each of its rows is a case. For whole "
            "conversations, use the file that `llmobs-tui import` makes of it."
        )
    chats = (case for case in cases if is_chat(case.input))
    if unread := [case.id for case in chats if unread_in(chat_messages(case.input))]:
        yield (
            f"{path} has {counted(len(unread), 'case')} with unread content ({listed(unread, 3)}). "
            "The app gets it as the file has it."
        )


def _check_fits(path: Path, data: DataConfig) -> None:
    kind = kind_of(path)
    is_document = kind in ("json", "yaml") and suffix_of(path) not in (".jsonl", ".ndjson")
    for key, fits in (("sheet", kind == "zip"), ("key", is_document)):
        if getattr(data, key) and not fits:
            raise InputError(f"`{key}` under [data] has no effect on {path}. Remove it.")


def cases_of(
    records: Iterable[tuple[Place | str, Fields]],
    config: Config,
    data: DataConfig,
    *,
    is_logged: bool,
) -> list[Case]:
    return cases_from_records(
        records,
        data,
        needs_reference=config.needs_reference,
        carry=config.carried_columns,
        finish=partial(_started, config, is_logged=is_logged),
    )


def _log_records(
    path: Path, logs: Logs, config: Config, *, is_whole: bool
) -> Iterator[tuple[str, Fields]]:
    labels, conversations = LogLabels([path]), []
    for conversation in logs.conversations():
        labels.add(conversation, logs.file)
        conversations.append(conversation)
    _refuse_damage(path, logs, conversations)
    passes = _passes_by_score(conversations, config) | labels.passes()
    for each in conversations:
        record = each.metadata | each.to_row() | {"logged_pass": passes.get(each.id)}
        if is_whole:
            record |= {"log": each.messages, "whole_log": True}
        yield f"{path}, conversation {each.id}", record


def _refuse_damage(path: Path, logs: Logs, conversations: list[Conversation]) -> None:
    """A score of what happened to be readable would pass for one of the logs."""
    if skips := [each for each in logs.skipped if not _PROSE.fullmatch(each.place.file.name)]:
        raise InputError(
            f"{counted(len(skips), 'part')} of {path} cannot be read. The first: "
            f"{skips[0]}. Repair the logs. To do without those parts, use the file that "
            "`llmobs-tui import` makes of the rest."
        )
    if unread := [each.id for each in conversations if each.metadata.get("unread")]:
        raise InputError(
            f"{path} has {counted(len(unread), 'conversation')} with unread content "
            f"({listed(unread, 3)}), so the app would not get what the logged one got. In the file "
            "that `llmobs-tui import` makes, remove those rows. To use one as it is, remove its "
            'parts of the type "unread", and its `metadata.unread`.'
        )


def _passes_by_score(conversations: list[Conversation], config: Config) -> dict[str, bool]:
    scores = {each.id: each.score for each in conversations if each.score is not None}
    pass_at = config.scorer.pass_at
    # On any other scale, where a pass begins is not known.
    if not all(0 <= score <= 1 for score in scores.values()):
        return {}
    objective = Objective(pass_at=pass_at if 0 < pass_at <= 1 else 1.0)
    return {name: not objective.fails(score) for name, score in scores.items()}


def _started(config: Config, case: Case, record: Fields, *, is_logged: bool) -> Case:
    log = record.get("log")
    log = log if is_chat(log) and is_chat(case.input) else None
    is_whole = log is not None and record.get("whole_log") is True
    is_reviewed = log is not None or is_criterion(case.expected)
    if _is_own_log(config, case) and not is_reviewed:
        log, is_whole = case.input, True
        is_logged = is_logged or any(each["role"] == "assistant" for each in case.input)
    if is_whole and is_criterion(case.expected):
        _check_replayed_whole(config, case)
    start = _start_of(config, case.id, log) if log and is_whole else case.input
    case = replace(case, input=start, log=log if config.conversation else None)
    if isinstance(passed := record.get("logged_pass"), bool):
        case = replace(case, logged_pass=passed)
    if any(metric.callable for metric in config.output_metrics):
        own = ("log", "whole_log", "logged_pass") if log else ()
        case = replace(case, row={key: record[key] for key in record if key not in own})
    # In a data set that a person wrote, a system message is meant to be sent.
    return _without_system(case) if config.app.prompt and (is_logged or is_reviewed) else case


def _check_replayed_whole(config: Config, case: Case) -> None:
    """Its fault may lie anywhere, so a frozen history could hold it."""
    if config.conversation is None or config.conversation.replay == "last-turn":
        raise InputError(
            f"Case {case.id} is a whole conversation, with no message marked as the fault. Run it "
            'from its start: set replay to "simulated" or "logged" under [conversation].'
        )


def _is_own_log(config: Config, case: Case) -> bool:
    """A chat in a data set. A reference answers its last turn, so that one is not cut off."""
    if config.conversation is None or not is_chat(case.input):
        return False
    return config.conversation.replay != "last-turn" or case.expected is None


def _start_of(config: Config, name: str, log: list[Message]) -> list[Message]:
    roles = [message["role"] for message in log]
    turns = [place for place, role in enumerate(roles) if role == "user"]
    if not turns:
        return Conversation(name, log).input
    if "assistant" in roles:  # then messages with no answer between them are one turn
        turns = [place for place in turns if roles[place + 1 : place + 2] != ["user"]]
    if config.conversation is None and len(turns) > 1:
        raise InputError(_CHOOSE_REPLAY.format(id=name))
    if config.conversation and config.conversation.replay == "last-turn":
        answered = [place for place in turns if "assistant" in roles[place:]]
        return log[: (answered or turns)[-1] + 1]
    return log[: turns[0] + 1]


def _without_system(case: Case) -> Case:
    """A logged prompt would follow the one under test, and overrule every change to it."""
    if not is_chat(case.input):
        return case
    prompt = list(takewhile(lambda message: message["role"] in INSTRUCTIONS, case.input))
    if not 0 < (count := len(prompt)) < len(case.input):
        return case
    system = "\n\n".join(map(text_of, prompt))
    return replace(case, input=case.input[count:], log=case.log and case.log[count:], system=system)
