"""What comes from Datadog: a run's cases, from a data set or traces, and an app's conversations."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config, DataConfig, DatadogConfig
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.conversation import DOUBTS, Conversation, Message, is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.messages import at, chat_messages
from llmobs_tui.engine.core.values import Fields, Json, counted, listed, shorten
from llmobs_tui.engine.data.data_set import cases_of
from llmobs_tui.engine.data.logs.datadog import conversation_of, conversations_of, record_of
from llmobs_tui.engine.datadog.backend import PAGE_SIZE, Backend, Connection, flattened, text_in
from llmobs_tui.engine.datadog.calls import BadData, CallFailed, CallLog
from llmobs_tui.engine.datadog.client import Datadog, check_name, connect
from llmobs_tui.engine.datadog.outbox import Receipt
from llmobs_tui.engine.store.events import BackendRecorded, Noticed

_TRACES_AT_ONCE = 4
_MCP_DATASET_NOTE = "read by REST paging, because the MCP tool stops near 19 records"


@dataclass(frozen=True)
class LoadedCases:
    cases: list[Case]
    trace_ids: list[str]  # every trace that was read, with or without a case
    backend: BackendRecorded
    notices: list[Noticed]
    receipts: list[Receipt]


@dataclass(frozen=True)
class RecentConversations:
    conversations: list[Conversation]  # the newest first
    notices: list[str]


def load_datadog_cases(experiment: Experiment) -> LoadedCases:
    """Checks access as `check_datadog` does, then loads. Raises `InputError`."""
    config, log = experiment.config, CallLog()
    datadog = connect(experiment, log)
    trace_ids: list[str] = []
    try:
        if config.dataset_id:
            cases, note = _from_dataset(datadog, config, config.dataset_id)
        else:
            traces = _read_traces(datadog, config.trace_ids, config.ml_app or "", config.datadog)
            cases, note = _from_traces(traces, config, log.notices)
            trace_ids = list(traces)
    except CallFailed as failure:
        raise InputError(f"The cases cannot be loaded from Datadog: {failure.message}.") from None
    if config.expected_count not in (None, len(cases)):
        raise InputError(
            f"Datadog gave {counted(len(cases), 'case')}, and expected_count is "
            f"{config.expected_count:,}. Check the source, or correct expected_count."
        )
    backend = datadog.provenance.replace(data_note=note)
    return LoadedCases(cases, trace_ids, backend, log.notices, log.receipts)


def recent_conversations(
    ml_app: str,
    env: Mapping[str, str],
    *,
    window: str = "7d",
    count: int = 30,
    backend: Literal["mcp", "pup", "rest"] = "rest",
    settings: DatadogConfig | None = None,
) -> RecentConversations:
    """An app's latest `count` traces, with those of one session joined. Raises `InputError`.

    `env` holds the keys and the site. `settings` takes the place of `window` and `count`.
    """
    check_name("ml_app", ml_app)
    try:
        settings = settings or DatadogConfig(window=window, max_traces=count)
    except ValidationError:
        raise InputError(
            'The window must be a number and a unit (m, h, d or w), such as "7d", and the count '
            "of traces from 1 to 10,000."
        ) from None
    log = CallLog()
    datadog = Datadog(Connection.of(settings, env), log, BackendRecorded(backend_used=backend))
    try:
        datadog.check()
        traces = _read_traces(datadog, [], ml_app, settings)
    except CallFailed as failure:
        raise InputError(f"The traces cannot be read from Datadog: {failure.message}.") from None
    notices = [notice.message for notice in log.notices]
    if len(traces) == settings.max_traces:
        notices.append(
            f"These are only the latest {counted(len(traces), 'trace')} of {ml_app}. The last "
            f"{settings.window} may hold more, and a session may lack its earlier turns."
        )
    left_out = [each for each, spans in traces.items() if conversation_of(each, spans) is None]
    if left_out:
        notices.append(_skipped_notice(left_out, len(traces), "messages that can be read"))
    conversations = conversations_of([span for spans in traces.values() for span in spans])
    if unread := sum((each.unread for each in conversations), Counter[str]()):
        kinds = [f"{what} ({count:,})" for what, count in unread.items()]
        notices.append(f"Not understood, and marked as unread: {listed(kinds)}.")
    if doubted := [each.id for each in conversations if DOUBTS in each.metadata]:
        notices.append(
            f"{counted(len(doubted), 'conversation')} can be read in more than one way "
            f"({listed(doubted, 3)}). See `doubts` in the metadata."
        )
    return RecentConversations(conversations[::-1], notices)


def _from_dataset(datadog: Datadog, config: Config, dataset_id: str) -> tuple[list[Case], str]:
    """The cases, and a note on where they came from."""
    records = [flattened(each) for each in datadog.do(lambda backend: backend.records(dataset_id))]
    if not records:
        raise BadData(f"data set {dataset_id} has no records. Check dataset_id and the site")
    # pup takes a malformed page for the end, and nobody chose it here.
    is_unsure = datadog.provenance.backend_fallback and len(records) % PAGE_SIZE == 0
    if is_unsure and config.expected_count is None:
        raise BadData(
            f"pup stood in for MCP, and may have stopped early, as its last page was full. If the "
            f"data set has {len(records):,} records, set expected_count = {len(records)}"
        )
    seen: set[str] = set()
    for record in records:
        # Checked here too, because [data] may take the case's id from another field.
        if (record_id := text_in(record, "id")) in seen:
            raise BadData(f"record {record_id} came twice, so the paging cannot be trusted")
        seen.add(record_id)
    located = [
        (f"Data set {dataset_id}, record {record['id']}", _with_openai_tools(record))
        for record in records
    ]
    how = _MCP_DATASET_NOTE if datadog.backend.name == "mcp" else "paged to its end"
    note = f"Data set {dataset_id}: {counted(len(records), 'record')}, {how}."
    return cases_of(located, config, config.data, is_logged=False), note


def _with_openai_tools(value: Json) -> Json:
    """A record that was made from a trace holds Datadog's tool calls, which no provider takes."""
    if isinstance(value, dict):
        return {name: _with_openai_tools(item) for name, item in value.items()}
    if is_chat(value) and any(map(_has_datadog_tool_use, value)):
        with suppress(ValueError):
            return chat_messages(value)
    return value


def _has_datadog_tool_use(message: Message) -> bool:
    calls = message.get("tool_calls")
    has_call = isinstance(calls, list) and any(at(call, "tool_id") for call in calls)
    return has_call or bool(message.get("tool_results"))


def _from_traces(
    traces: dict[str, list[Fields]], config: Config, notices: list[Noticed]
) -> tuple[list[Case], str]:
    located, left_out = [], []
    for trace_id, spans in traces.items():
        if record := record_of(trace_id, spans):
            located.append((f"Trace {trace_id}", record))
        else:
            left_out.append(trace_id)
    if not located:
        raise BadData(f"of {counted(len(traces), 'trace')}, none has an LLM span with an input")

    which = "named in trace_ids" if config.trace_ids else f"of {config.ml_app}, the latest"
    note = f"{counted(len(traces), 'trace')} {which} in the last {config.datadog.window}"
    note += f"; {len(left_out):,} left out with nothing to score."
    if left_out:
        message = _skipped_notice(left_out, len(traces), "LLM span with an input that can be read")
        notices.append(Noticed(key="traces_left_out", message=message))
    data = config.data
    if config.needs_reference and data.expected == DataConfig().expected:
        data = data.model_copy(update={"expected": "output"})
        message = (
            "Traces have no references, so each case is compared with the answer that was "
            "recorded. The score measures agreement with that answer, not correctness."
        )
        notices.append(Noticed(key="trace_references", message=message))
    return cases_of(located, config, data, is_logged=True), note


def _read_traces(
    datadog: Datadog, trace_ids: Sequence[str], ml_app: str, settings: DatadogConfig
) -> dict[str, list[Fields]]:
    """The spans of the named traces, or else of the app's latest."""

    def read(backend: Backend) -> dict[str, list[Fields]]:
        # Sorted, so that naming the recorded ids gives the same cases in the same order.
        ids = sorted(set(trace_ids or backend.latest_traces(ml_app, settings.max_traces)))
        with ThreadPoolExecutor(_TRACES_AT_ONCE) as pool:
            return dict(zip(ids, pool.map(backend.trace, ids), strict=True))

    if not (traces := datadog.do(read)):
        raise BadData(
            f"{ml_app} has no traces in the last {settings.window}. "
            "Check ml_app and the site, or widen the window"
        )
    return traces


def _skipped_notice(left_out: list[str], read: int, lacking: str) -> str:
    return (
        f"Left out {len(left_out):,} of {counted(read, 'trace')}, for having no {lacking}: "
        f"{shorten(', '.join(left_out), 200)}"
    )
