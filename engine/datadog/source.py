"""A run's cases, from a Datadog data set or from traces."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted, shorten
from llmobs_tui.engine.cases.load import cases_from_records
from llmobs_tui.engine.config.experiment import Config, DataConfig
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.backend import Backend, Fields, ModelCall, flattened
from llmobs_tui.engine.datadog.calls import BadData, CallFailed, CallLog, text_in
from llmobs_tui.engine.datadog.client import Datadog, connect
from llmobs_tui.engine.datadog.mcp_backend import DATASET_NOTE
from llmobs_tui.engine.datadog.outbox import Receipt
from llmobs_tui.engine.datadog.traces import record_of
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.store.events import BackendRecorded, Noticed

_TRACES_AT_ONCE = 4


@dataclass(frozen=True)
class LoadedCases:
    cases: list[Case]
    trace_ids: list[str]  # every trace that was read, with or without a case
    backend: BackendRecorded
    notices: list[Noticed]
    receipts: list[Receipt]


@dataclass(frozen=True)
class _Corpus:
    cases: list[Case]
    note: str
    trace_ids: list[str] = field(default_factory=list)
    notices: list[Noticed] = field(default_factory=list)


def load_datadog_cases(experiment: Experiment) -> LoadedCases:
    """Checks access as `check_datadog` does, then loads. Raises `InputError`."""
    config, log = experiment.config, CallLog()
    datadog = connect(experiment, log)
    try:
        if config.dataset_id:
            corpus = _from_dataset(datadog, config, config.dataset_id)
        else:
            corpus = _from_traces(datadog, config)
    except CallFailed as failure:
        raise InputError(f"The cases cannot be loaded from Datadog: {failure.message}.") from None
    if config.expected_count not in (None, len(corpus.cases)):
        raise InputError(
            f"Datadog gave {counted(len(corpus.cases), 'case')}, and expected_count is "
            f"{config.expected_count:,}. Check the source, or correct expected_count."
        )
    backend = datadog.provenance.replace(data_note=corpus.note)
    notices = log.notices + corpus.notices
    return LoadedCases(corpus.cases, corpus.trace_ids, backend, notices, log.receipts)


def _from_dataset(datadog: Datadog, config: Config, dataset_id: str) -> _Corpus:
    records = [flattened(each) for each in datadog.do(lambda backend: backend.records(dataset_id))]
    if not records:
        raise BadData(f"data set {dataset_id} has no records. Check dataset_id and the site")
    seen: set[str] = set()
    for record in records:
        # Checked here too, because [data] may take the case's id from another field.
        if (record_id := text_in(record, "id")) in seen:
            raise BadData(f"record {record_id} came twice, so the paging cannot be trusted")
        seen.add(record_id)
    located = [(f"Data set {dataset_id}, record {record['id']}", record) for record in records]
    how = DATASET_NOTE if datadog.backend.name == "mcp" else "paged to its end"
    note = f"Data set {dataset_id}: {counted(len(records), 'record')}, {how}."
    return _Corpus(_cases(located, config, config.data), note)


def _from_traces(datadog: Datadog, config: Config) -> _Corpus:
    traces = datadog.do(lambda backend: _read_traces(backend, config))
    located, left_out = [], []
    for trace_id, calls in traces.items():
        # A prompt app's file is the system prompt, so the recorded one must make way.
        if record := record_of(trace_id, calls, keep_system=config.app.prompt is None):
            located.append((f"Trace {trace_id}", record))
        else:
            left_out.append(trace_id)
    if not located:
        raise BadData(f"of {counted(len(traces), 'trace')}, none has an LLM span with an input")

    which = "named in trace_ids" if config.trace_ids else f"of {config.ml_app}, the latest"
    note = f"{counted(len(traces), 'trace')} {which} in the last {config.datadog.window}"
    note += f"; {len(left_out):,} left out with nothing to score."
    notices = []
    if left_out:
        message = (
            f"Left out {len(left_out):,} of {counted(len(traces), 'trace')}, for having no LLM "
            f"span with an input: {shorten(', '.join(left_out), 200)}"
        )
        notices.append(Noticed(key="traces_left_out", message=message))
    data = config.data
    if _needs_reference(config) and data.expected == DataConfig().expected:
        data = data.model_copy(update={"expected": "output"})
        message = (
            "Traces have no references, so each case is compared with the answer that was "
            "recorded. The score measures agreement with that answer, not correctness."
        )
        notices.append(Noticed(key="trace_references", message=message))
    return _Corpus(_cases(located, config, data), note, list(traces), notices)


def _read_traces(backend: Backend, config: Config) -> dict[str, list[ModelCall]]:
    found = config.trace_ids or backend.latest_traces(
        config.ml_app or "", config.datadog.max_traces
    )
    if not found:
        raise BadData(
            f"{config.ml_app} has no traces in the last {config.datadog.window}. "
            "Check ml_app and the site, or widen `window` under [datadog]"
        )
    # Sorted, so that naming the recorded ids gives the same cases in the same order.
    trace_ids = sorted(set(found))
    with ThreadPoolExecutor(_TRACES_AT_ONCE) as pool:
        return dict(zip(trace_ids, pool.map(backend.model_calls, trace_ids), strict=True))


def _needs_reference(config: Config) -> bool:
    return any(metric.needs_reference for metric in config.output_metrics)


def _cases(located: list[tuple[str, Fields]], config: Config, data: DataConfig) -> list[Case]:
    return cases_from_records(located, data, needs_reference=_needs_reference(config))
