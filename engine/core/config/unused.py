"""Settings that could have no effect, and which of the others a command leaves aside.

One file serves every command, so a key is refused only if none of them would follow it. A key
that repeats its default asks for nothing, a limit that is never reached still holds, and the
address of a service that nobody calls does no harm.
"""

from collections.abc import Iterator

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.models import ROLES
from llmobs_tui.engine.core.config.section import KeyProblem, Section

_WITHOUT_CONVERSATION = (
    'without [conversation], whose `replay` is "simulated", "logged" or "last-turn"'
)
_OF_A_SERVER = ("base_url", "api_key_env", "api_key_command", "query", "headers", "headers_env")
_NO_RUN = "without `files_to_optimize`, as only `run` reads it"


def check_all_used(config: Config) -> None:
    """Raises `KeyProblem` for the first that is not."""
    for rules in (_data, _datadog, _app, _models, _scores, _search):
        for problem in rules(config):
            raise problem


def left_aside(config: Config, searches: bool) -> Iterator[str]:
    """What a command says of another's settings that might seem to hold for it too."""
    if not searches and (config.experiment_id or config.datadog.create_experiment):
        yield "Only `run` reports to a Datadog experiment. [export] sends an evaluation's scores."
    if searches and config.gate:
        yield "A run does not apply [gate]. `llmobs-tui compare` holds its branch to it."


def _unused(
    section: Section, table: tuple[str | int, ...], keys: tuple[str, ...], why: str
) -> Iterator[KeyProblem]:
    for key in keys:
        if getattr(section, key) != type(section).model_fields[key].default:
            header = ".".join(step for step in table if isinstance(step, str))
            under = f" under [{header}]" if header else ""
            yield KeyProblem(f"`{key}`{under} has no effect {why}.", *table, key)


def _data(config: Config) -> Iterator[KeyProblem]:
    if config.local_dataset_path:
        yield from _unused(
            config, (), ("expected_count",), "on a file, as it checks Datadog's count"
        )
    else:
        yield from _unused(config.data, ("data",), ("sheet", "key"), "without `local_dataset_path`")
    if not (config.conversation and config.conversation.replay == "simulated"):
        why = 'without `replay = "simulated"` under [conversation]'
        yield from _unused(config.data, ("data",), ("scenario",), why)


def _datadog(config: Config) -> Iterator[KeyProblem]:
    datadog, table = config.datadog, ("datadog",)
    if not config.ml_app:
        yield from _unused(config, (), ("trace_ids",), "without `ml_app`")
        yield from _unused(datadog, table, ("window", "max_traces"), "without `ml_app`")
    if config.trace_ids:
        yield from _unused(datadog, table, ("max_traces",), "beside `trace_ids`")
    if config.experiment_id:
        yield from _unused(datadog, table, ("create_experiment",), "beside `experiment_id`")
    if config.local_dataset_path and not (config.experiment_id or datadog.create_experiment):
        why = "without `experiment_id`, `create_experiment` or cases from Datadog"
        yield from _unused(config, (), ("project_id",), why)
        if config.export:
            why = "on [export]. Say where that goes under [[export.destinations]]"
            yield from _unused(datadog, table, ("site", "api_url", "mcp_url"), why)
    for index, each in enumerate(config.export.destinations if config.export else ()):
        if each.agent_url:
            place = ("export", "destinations", index)
            yield from _unused(each, place, ("api_key_env",), "on an Agent, which has its own key")


def _app(config: Config) -> Iterator[KeyProblem]:
    app = config.app
    if config.conversation is None:
        why = f"{_WITHOUT_CONVERSATION}, as a tool call is then the output"
        yield from _unused(app, ("app",), ("tool_results",), why)
    if app.prompt:
        yield from _unused(app, ("app",), ("returns",), "with a `prompt`")
        has_code = app.tool_results or any(each.callable for each in config.output_metrics)
        if not (has_code or app.setup):
            keys = ("thread_safe", "setup_timeout_s")
            yield from _unused(app, ("app",), keys, "with a `prompt`, which runs no code")


def _models(config: Config) -> Iterator[KeyProblem]:
    if (model := config.model) is None:
        return
    is_price = model.app and model.app.price and model.app.model_fields_set <= {"name", "price"}
    if model.app and not config.app.prompt and not (config.app.callable and is_price):
        message = "[model.app] has no effect, as [app] is no `prompt` and calls its own model."
        if config.app.callable:
            message += " It can only give that model's `name` and `price`."
        yield KeyProblem(message, "model", "app")
    if model.simulator and config.conversation is None:
        message = f"[model.simulator] has no effect {_WITHOUT_CONVERSATION}."
        yield KeyProblem(message, "model", "simulator")
    for role in (None, *ROLES):
        settings, table = (getattr(model, role), ("model", role)) if role else (model, ("model",))
        if settings and settings.provider == "local":
            yield from _unused(settings, table, _OF_A_SERVER, 'with `provider = "local"`')


def _scores(config: Config) -> Iterator[KeyProblem]:
    for index, metric in enumerate(config.metrics):
        table = ("metrics", index)
        if not metric.needs_evaluators:
            yield from _unused(metric, table, ("evaluators",), 'without `kind = "judge"`')
        if not config.files_to_optimize:
            why = "without `files_to_optimize`, the files that it measures"
            yield from _unused(metric, table, ("size",), why)
        for key in ("min", "max") if metric.reads_output and not metric.callable else ():
            if not 0 <= (getattr(metric, key) or 0) <= 1:
                message = (
                    f"`{key}` under [metrics] must be from 0 to 1, as {metric.kind} scores are."
                )
                yield KeyProblem(message, *table, key)
    scorer, minimizes = config.scorer, config.direction == "minimize"
    has_line = not minimizes or "pass_at" in scorer.model_fields_set
    is_share = not (scorer.callable or scorer.usage)
    if config.gate and (not has_line or (is_share and scorer.pass_at == float(minimizes))):
        why = "until `pass_at` under [scorer] says which scores fail"
        yield from _unused(config.gate, ("gate",), ("must_pass", "max_broken"), why)


def _search(config: Config) -> Iterator[KeyProblem]:
    if not config.proposer.command:
        keys = ("stdin", "timeout_s", "cost_usd")
        yield from _unused(config.proposer, ("proposer",), keys, "without a `command`")
    if config.proposer.resolved_kind == "human":
        yield from _unused(config.rounds, ("search",), ("proposers",), 'with `kind = "human"`')
    if config.rounds.proposers > (trials := config.rounds.trials):
        yield from _unused(config.rounds, ("search",), ("proposers",), f"above `trials`, {trials}")
    if not config.files_to_optimize:
        yield from _unused(config, (), ("max_runs",), f"{_NO_RUN}. `eval` takes --runs")
        yield from _unused(config, (), ("reuse", "experiment_id"), _NO_RUN)
        yield from _unused(config.datadog, ("datadog",), ("create_experiment",), _NO_RUN)
