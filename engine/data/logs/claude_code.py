"""Claude Code's sessions, as it keeps them or prints them with `--output-format stream-json`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from llmobs_tui.engine.core.conversation import Conversation, Message, text_of, unread_message
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    first_of,
    items_of,
    mapping,
    named,
    payload,
    to_str,
    tokens_in,
    without_nulls,
)
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.format import Context, Line, LogFormat, LogOptions
from llmobs_tui.engine.data.logs.spans import usage_of

# Lines that hold the program's own state, or repeat what another line holds.
_STATE = (
    *("summary", "file-history-snapshot", "file-history-delta", "queue-operation", "progress"),
    *("stream_event", "last-prompt"),
)
_OF_STATE = ("leafUuid", "messageId", "sessionId", "uuid")
# The program speaks in the user's place, and marks that in these ways.
_NOT_TYPED = re.compile(
    r"\s*(<(system-reminder|command-name|local-command-\w+|bash-\w+|task-notification|ide_\w+)>"
    r"|\[Request interrupted by user)"
)
_BEFORE_TYPED = re.compile(r"(\s*<(system-reminder|ide_\w+)>.*?</\2>)++\s*(?=\S)", re.DOTALL)


def _recognises(record: Fields) -> bool:
    kind = record.get("type")
    if kind in _STATE:
        return not record.keys().isdisjoint(_OF_STATE)
    if not isinstance(kind, str) or "role" in record:
        return False
    is_setting = record.keys().isdisjoint(("content", "text", "message", "input", "messages"))
    if "session_id" in record:
        return "parent_tool_use_id" in record or ("uuid" in record and is_setting)
    has_message = "uuid" in record and isinstance(record.get("message"), dict)
    return "sessionId" in record and ("parentUuid" in record or has_message or is_setting)


def _read(record: Fields, context: Context) -> Iterator[Line]:
    if record["type"] not in _STATE or _typed_meanwhile(record):
        record.pop("toolUseResult", None)  # it repeats the result
        if "message" in record:
            record["message"] = payload(record["message"])  # a table holds it as JSON text
        yield Line(to_str(first_of(record, "sessionId", "session_id")), record, _join)


def _typed_meanwhile(line: Fields) -> Json:
    """Some versions keep it only in the line that takes it off their queue."""
    is_taken = (line["type"], line.get("operation")) == ("queue-operation", "remove")
    return is_taken and line.get("content")


def _join(name: str, lines: list[Fields], options: LogOptions) -> Conversation:
    lines = list({to_str(line.get("uuid") or n): line for n, line in enumerate(lines)}.values())
    if lines[0].get("parentUuid") in {line.get("uuid") or "" for line in lines}:  # newest first
        lines.sort(key=lambda line: to_str(line.get("timestamp")))
    if any(map(_typed_meanwhile, lines)):
        said = (each for line in lines if not _typed_meanwhile(line) for each in _said(line))
        known = set(map(text_of, chat_messages(list(said))))
        lines = [e for e in lines if not (_typed_meanwhile(e) and to_str(e["content"]) in known)]
    threads: dict[str, list[Fields]] = defaultdict(list)
    for line in lines:
        agent = line.get("isSidechain") and (line.get("agentId") or "sidechain")
        threads[to_str(agent or line.get("parent_tool_use_id") or "")].append(line)
    # A sub-agent's own file may be all that was given.
    main, rewound = _without_rewound(threads.pop("" if "" in threads else next(iter(threads))))
    messages = _messages(main)
    notices = [_notice(line) for line in main if not _said(line)]
    while messages and messages[-1]["role"] == "system":
        notices.append(text_of(messages.pop()))
    metadata = _metadata(lines) | without_nulls(
        side_calls=[_messages(each) for each in threads.values()] or None,
        rewound=[_messages(each) for each in rewound] or None,
        notices=list(filter(None, notices)) or None,
    )
    return Conversation(name, messages, _error(main), metadata=metadata)


def _without_rewound(lines: list[Fields]) -> tuple[list[Fields], list[list[Fields]]]:
    """A prompt that has the parent of an earlier one took its place, and that of all after it."""
    kept: list[Fields] = []
    rewound = []
    places: dict[str, int] = {}
    is_linked = all(line.get("parentUuid") for line in lines if line["type"] == "assistant")
    for line in lines:
        parent = to_str(line.get("parentUuid"))
        if (
            (parent or (is_linked and "parentUuid" in line))
            and line["type"] == "user"
            and _is_prompt(line)
        ):
            if (place := places.get(parent)) is not None:
                rewound.append(kept[place:])
                del kept[place:]
                places = {key: each for key, each in places.items() if each < place}
            places[parent] = len(kept)
        kept.append(line)
    return kept, rewound


def _is_prompt(line: Fields) -> bool:
    return any(each["role"] == "user" for each in chat_messages(_said(line)))


def _messages(lines: list[Fields]) -> list[Message]:
    """Each block of a reply has a line of its own, and results may come between them."""
    items: list[Fields] = []
    replies: dict[str, Fields] = {}
    for line in lines:
        for item in _said(line):
            key = to_str(at(line, "message", "id")) if item["role"] == "assistant" else ""
            if key in replies:
                blocks = replies[key]["content"]
                blocks += [block for block in item["content"] if block not in blocks]
            else:
                items.append(item)
                if key:
                    replies[key] = item
    return _with_commands(chat_messages(list(items)))


def _with_commands(messages: list[Message]) -> list[Message]:
    """A command that the model answered was the user's turn. Any other is the program's own."""
    command = None
    for message in messages:
        if message["role"] == "assistant" and command:
            command["role"] = "user"
        if message["role"] != "system":
            command = None
        elif text_of(message).lstrip().startswith("<command-name>"):
            command = message
    return messages


def _said(line: Fields) -> list[Fields]:
    kind, content = line["type"], at(line, "message", "content")
    if at(line, "attachment", "type") == "queued_command":  # typed while the agent was at work
        line = mapping(line["attachment"])
        kind, content = "user", line.get("prompt")
    elif typed := _typed_meanwhile(line):
        kind, content = "user", typed
    if kind == "assistant":
        is_made_up = line.get("isApiErrorMessage") or at(line, "message", "model") == "<synthetic>"
        return [] if is_made_up else [{"role": kind, "content": list(items_of(content))}]
    if kind != "user":
        is_known = kind in ("system", "attachment", "result")
        has_content = first_of(line, "message", "content", "text")
        return [unread_message(named("line", kind), line)] if has_content and not is_known else []
    is_meta = any(map(line.get, ("isMeta", "isCompactSummary", "isSynthetic")))
    is_meta = is_meta or at(line, "origin", "kind") not in (None, "human")
    blocks: dict[str, list[Json]] = {"results": [], "system": [], "user": []}
    if isinstance(content, str) and (added := _BEFORE_TYPED.match(content)):
        content = [added[0].strip(), content[added.end() :]]
    for block in items_of(content):
        text = block if isinstance(block, str) else to_str(at(block, "text"))
        role = "system" if is_meta or _NOT_TYPED.match(text) else "user"
        blocks["results" if at(block, "type") == "tool_result" else role].append(block)
    return [
        {"role": "system" if role == "system" else "user", "content": each}
        for role, each in blocks.items()
        if each
    ]


def _notice(line: Fields) -> Json:
    return first_of(line, "attachment", "content") or at(line, "message", "content")


def _error(lines: list[Fields]) -> str | None:
    for line in reversed(lines):
        if line["type"] == "result":
            cause = line.get("errors") or line.get("result") or line.get("subtype")
            return to_str(cause) if line.get("is_error") else None
        if line.get("isApiErrorMessage"):
            return text_of(mapping(line.get("message")))
        if any(each["role"] != "system" for each in _said(line)):
            break
    return None


def _metadata(lines: list[Fields]) -> Fields:
    """Every line of a reply has its usage so far, so the last one counts."""
    replies = [mapping(line.get("message")) for line in lines if line["type"] == "assistant"]
    last = {to_str(reply.get("id") or n): reply for n, reply in enumerate(replies)}
    tokens: Counter[str] = Counter()
    for reply in last.values():
        tokens.update(tokens_in(reply))
    models = Counter(to_str(reply["model"]) for reply in last.values() if reply.get("model"))
    times = sorted(to_str(line["timestamp"]) for line in lines if line.get("timestamp"))
    about: Fields = {
        key: line[key] for line in lines[::-1] for key in ("cwd", "gitBranch") if key in line
    }
    about |= {"started": times[0], "ended": times[-1]} if times else {}
    about |= {"model": models.most_common(1)[0][0]} if models else {}
    return about | tokens | usage_of(None, None, lines[-1].get("total_cost_usd"))


FORMAT = LogFormat("claude-code", "Claude Code", _recognises, _read)
