"""experiment.toml as typed models."""

import re
from typing import Annotated, Literal, Self, TypeAlias, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from llmobs_tui.engine.core.config.app import AppConfig, CallableName, Command, JsonPath
from llmobs_tui.engine.core.config.models import ModelConfig, ModelSettings, Role
from llmobs_tui.engine.core.config.scorers import SCORERS, ScorerName, kinds_by_key
from llmobs_tui.engine.core.config.section import KeyProblem, Section, parse_notes
from llmobs_tui.engine.core.http import http_parts
from llmobs_tui.engine.core.values import Json


class DatadogConfig(Section):
    site: str | None = None
    """Default: DD_SITE, then datadoghq.com."""
    api_url: str | None = None
    """In place of the site's REST host."""
    mcp_url: str | None = None
    """In place of the site's MCP endpoint."""
    window: str = "7d"
    """How far back traces are looked for, in m, h, d or w."""
    max_traces: int = Field(default=30, ge=1, le=10_000)
    """How many of the latest traces become cases."""
    create_experiment: str | None = None
    """The name of a new experiment for each run. Needs `project_id`."""

    @field_validator("window")
    @classmethod
    def _is_a_duration(cls, window: str) -> str:
        if not re.fullmatch(r"[1-9][0-9]{0,5}[mhdw]", window):
            raise ValueError('must be a number and a unit (m, h, d or w), such as "7d"')
        return window

    @field_validator("api_url", "mcp_url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is not None and not _is_plain_url(url):
            raise ValueError("must be an http:// or https:// address, with no password in it")
        return url


def _is_plain_url(url: str) -> bool:
    parts = http_parts(url)
    return bool(parts and not parts.password and re.fullmatch(r"https?://[!-~]+", url))


class Destination(Section):
    """One of `agent_url` and `site`. With neither, the DD_* variables say where."""

    name: str | None = None
    """What results call it."""
    agent_url: str | None = None
    """A Datadog Agent."""
    site: str | None = None
    """A Datadog site, reached directly."""
    api_key_env: str = "DD_API_KEY"
    """The variable with the site's key."""
    base_url: str | None = None
    """In place of both of the site's hosts."""


class ExportConfig(Section):
    ml_app: str
    """The app's name in Datadog."""
    include_content: bool = False
    """Also send inputs, outputs and reasons."""
    destinations: list[Destination] = []


Direction: TypeAlias = Literal["maximize", "minimize"]
UsageKind: TypeAlias = Literal["latency", "cost", "tokens"]

_ROUNDING = 1e-12
_USUAL_MOST_TURNS = 20

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _uuid(text: str) -> str:
    if not _UUID.fullmatch(text := text.strip().lower()):
        raise ValueError("must be a UUID, such as 3f2a9c1e-7b4d-4e8a-9c60-5d1e2f3a4b5c")
    return text


Uuid: TypeAlias = Annotated[str, AfterValidator(_uuid)]


class DataConfig(Section):
    input: str | list[str] = "input"
    """A column, a dotted path, or a list of them."""
    expected: str = "expected_output"
    """The column of references."""
    id: str = "id"
    """The column of ids."""
    group: str | None = None
    """A column. Cases with one value in it count as one, and stay on one side of the split."""
    scenario: str | None = None
    """A column that says what the simulated user wants and knows."""
    test_fraction: float = Field(default=0.3, gt=0, lt=1)
    """The share that a run holds out."""
    sheet: str | None = None
    """A workbook's sheet, where several fit."""
    key: str | None = None
    """The path to the cases in a JSON object, where several fit."""
    slices: list[str] = []
    """Columns to break an evaluation's score down by."""
    hide: list[str] = []
    """Further files to hide from a proposer."""

    @field_validator("input", mode="before")
    @classmethod
    def _names_columns(cls, columns: Json) -> Json:
        names = columns if isinstance(columns, list) else [columns]
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise ValueError("must be a column's name in quotes, or a list of them")
        return columns

    @property
    def input_columns(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input

    @property
    def columns(self) -> list[str]:
        optional = filter(None, [self.group, self.scenario])
        return [*self.input_columns, self.expected, self.id, *optional]


class Metric(Section):
    """How one output becomes a number."""

    kind: ScorerName = "exact"
    """A built-in scorer."""
    callable: CallableName | None = None
    """Your own, as `module:function`."""
    cost_usd: float | None = Field(default=None, ge=0, exclude_if=lambda usd: usd is None)
    """What one call of that costs, if it pays for more than model calls that are seen."""
    ignore: list[str] = []
    """For `json`: fields to leave out."""
    see_trace: bool = False
    """For `judge`, `assertions`, `contains` and `regex`: the trace is scored too."""
    rubric: str | None = None
    """A file with a judge's criteria. It turns on `yes_no` and `see_trace`."""
    yes_no: bool = False
    """For `judge`: pass or fail, and no grade."""
    pattern: str | None = None
    """For `regex`: one pattern, in place of the references."""
    tolerance: float = Field(default=0.0, ge=0)
    """For `numeric`: the distance that still passes."""
    decimal_comma: bool = False
    """For `numeric`: 1,5 is one and a half."""
    percent: Literal["fraction"] | None = None
    """For `numeric`: 50% is 0.5."""
    extract: str | None = None
    """A pattern for the part of output and reference to score."""
    field: JsonPath | None = None
    """The path to the part of a structured output to score."""
    allow: list[str] = []
    """For `tools`: further calls that do no harm, as names or globs."""
    forbid: list[str] = []
    """For `tools`: calls that fail the case."""
    ordered: bool = False
    """For `tools`: the calls must come in the reference's order."""
    column: str | None = Field(default=None, exclude_if=lambda column: column is None)
    """For `recall`: what is to be retrieved, in place of the reference."""
    rubrics: int = Field(default=0, ge=0)
    """For `assertions`: the most rubrics in one case. 0 has them counted."""
    latency: bool = False
    """The score is the app's seconds."""
    cost: bool = False
    """The score is its dollars."""
    tokens: bool = False
    """The score is its tokens."""

    @model_validator(mode="after")
    def _scores_one_way(self) -> Self:
        if self.callable and "kind" in self.model_fields_set:
            raise KeyProblem("a scorer has a `kind` or a `callable`, not both.", "callable")
        if len(ways := self._ways) > 1:
            raise KeyProblem(
                f"{self._title} has both `{ways[0]}` and `{ways[1]}`. Keep one.", ways[1]
            )
        for key, kinds in kinds_by_key().items():
            if getattr(self, key) and (self.callable or self.kind not in kinds):
                needed = " or ".join(f'`kind = "{kind}"`' for kind in kinds)
                raise KeyProblem(f"`{key}` has no effect without {needed}.", key)
        if self.cost_usd is not None and not self.callable:
            raise KeyProblem("`cost_usd` has no effect without a `callable`.", "cost_usd")
        if self.field and not self.reads_output:
            raise KeyProblem("`field` has no effect where the output is not scored.", "field")
        if self.extract and not self._uses_kind:
            raise KeyProblem("`extract` has no effect without a `kind`.", "extract")
        return self

    @model_serializer(mode="wrap")
    def _dump_one_way(self, dump: SerializerFunctionWrapHandler) -> Json:
        """The default kind is left out where it is not used, so that a dump validates again."""
        values = dump(self)
        if not self._uses_kind:
            values.pop("kind", None)
        return values

    @property
    def _title(self) -> str:
        return "[scorer]"

    @property
    def _ways(self) -> list[str]:
        given = ["kind"] if "kind" in self.model_fields_set else []
        return given + [key for key in ("callable", *get_args(UsageKind)) if getattr(self, key)]

    @property
    def usage(self) -> UsageKind | None:
        return next((key for key in get_args(UsageKind) if getattr(self, key)), None)

    @property
    def _uses_kind(self) -> bool:
        return self.callable is None and self.reads_output

    @property
    def reads_output(self) -> bool:
        return self.usage is None

    @property
    def needs_evaluators(self) -> bool:
        return SCORERS[self.kind].needs_judge

    @property
    def judge_calls(self) -> int:
        """At most, for one output."""
        return 1 if self.needs_evaluators else self.rubrics

    @property
    def is_judge(self) -> bool:
        return self.judge_calls > 0

    @property
    def needs_reference(self) -> bool:
        has_own = self.pattern is not None or bool(self.forbid or self.column)
        return self._uses_kind and SCORERS[self.kind].needs_reference and not has_own


class ScorerConfig(Metric):
    pass_at: float = 1.0
    """A worse score is a failure."""

    @model_validator(mode="after")
    def _can_be_passed(self) -> Self:
        if self._uses_kind and not 0 <= self.pass_at <= 1:
            raise KeyProblem(
                f"`pass_at` must be from 0 to 1, as {self.kind} scores are.", "pass_at"
            )
        return self


class NamedMetric(Metric):
    """A further number for each case, perhaps with bounds on its mean."""

    name: str
    """Unique."""
    evaluators: str | None = None
    """A judge's criteria."""
    size: bool = False
    """The metric is the bytes of the files in scope."""
    min: float | None = None
    """A bound on the mean."""
    max: float | None = None
    """A bound on the mean."""

    @model_validator(mode="after")
    def _can_be_measured(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem(f"{self._title} has a `min` above its `max`.", "min")
        if not self._ways:
            raise KeyProblem(
                f"{self._title} needs exactly one of `kind`, `callable`, `latency = true`, "
                "`cost = true`, `tokens = true` and `size = true`."
            )
        if self.needs_evaluators and not self.evaluators:
            raise KeyProblem(f"{self._title} needs `evaluators` for its judge.")
        return self

    @property
    def _title(self) -> str:
        return f'metric "{self.name}"'

    @property
    def _ways(self) -> list[str]:
        return [*super()._ways, "size"] if self.size else super()._ways

    @property
    def reads_output(self) -> bool:
        return super().reads_output and not self.size

    @property
    def is_bounded(self) -> bool:
        return self.min is not None or self.max is not None

    def excess(self, value: float) -> float:
        """How far outside the bounds it is."""
        below = 0.0 if self.min is None else self.min - value
        above = 0.0 if self.max is None else value - self.max
        excess = max(0.0, below, above)
        # A mean of values that are all at the bound may miss it in the last digit.
        return excess if excess > _ROUNDING * abs(value) else 0.0


class Variant(Section):
    env: dict[str, str] = {}
    """Variables for the app."""
    model: ModelSettings | None = None
    """Keys of `[model]`, laid over a prompt app's."""
    prompt: str | None = None
    """Another prompt file."""


class GateConfig(Section):
    min_score: float | None = None
    """The lowest score that passes."""
    max_score: float | None = None
    """The highest, for a score that is minimized."""
    must_pass: str | None = None
    """A column. Each case with a true value in it must pass in every pass."""
    max_broken: int | None = Field(default=None, ge=0)
    """For `compare`: the most cases that may go from passing to failing."""


class ConversationConfig(Section):
    replay: Literal["simulated", "logged", "last-turn"] = "simulated"
    """Who takes the user's turns."""
    max_turns: int | None = Field(default=None, ge=1, le=1000)
    """Of the user. Default: 20, or twice the log's if that is more."""

    def most_turns(self, logged: int) -> int:
        """By default, no conversation is cut short for being as long as its log."""
        return self.max_turns or max(_USUAL_MOST_TURNS, 2 * logged)


class SearchConfig(Section):
    trials: int = Field(default=16, ge=1, le=64)
    """The most changes tried in one iteration. Without this table, 1."""
    proposers: int = Field(default=1, ge=1)
    """How many work at once."""


class CensusConfig(Section):
    max_described: int = Field(default=200, ge=0)
    """The most failures that a model describes. With 0, no model is needed."""
    excerpts: bool = True
    """census.json quotes each described case. A description may quote it anyway."""


class ProposerConfig(Section):
    kind: Literal["model", "command", "human"] | None = None
    """Default: `command` if there is one, and else `model`."""
    command: Command | None = None
    """A program that gets the briefing on standard input, and edits the files."""
    timeout_s: float = Field(default=1800, gt=0)
    """Seconds for it."""
    max_failures: int = Field(default=200, ge=1)
    """The most cases in a briefing's JSON."""
    stdin: Literal["json", "prompt"] = "json"
    """`prompt` gives the briefing as text alone, for a coding agent."""
    read: list[str] = []
    """Files, folders or globs to show, which a change may not touch."""
    cost_usd: float | None = Field(default=None, ge=0)
    """What one call of the command costs."""

    @model_validator(mode="after")
    def _kind_fits_command(self) -> Self:
        if self.kind == "command" and not self.command:
            raise KeyProblem('[proposer] has `kind = "command"` but no `command`.', "kind")
        if self.kind in ("model", "human") and self.command:
            raise KeyProblem(
                f'[proposer] has both `kind = "{self.kind}"` and a `command`. Keep one.', "command"
            )
        return self

    @property
    def resolved_kind(self) -> Literal["model", "command", "human"]:
        return self.kind or ("command" if self.command else "model")


class BudgetConfig(Section):
    max_calls: int | None = Field(default=None, ge=0)
    """Of the app and the models together."""
    max_usd: float | None = Field(default=None, ge=0)
    """US dollars."""


class ClusterConfig(Section):
    scheduler: str
    """The address of a Dask scheduler whose workers run the app."""


class Config(Section):
    goal: str = ""
    """What should get better. A run needs it."""
    evaluators: str = ""
    """How one case is scored, in words. A run and a judge need it."""
    files_to_optimize: list[str] = Field(default=[], min_length=1)
    """The scope: files, folders or globs that a run may change."""
    local_dataset_path: str | None = None
    """A file of cases, or logs."""
    dataset_id: str | None = None
    """Or a Datadog data set."""
    expected_count: int | None = Field(default=None, ge=1)
    """Stop unless Datadog gives just so many cases."""
    ml_app: str | None = None
    """Or the latest traces of this Datadog app."""
    trace_ids: list[str] = []
    """Or these traces of it."""
    domain_notes: Annotated[list[str], BeforeValidator(parse_notes)] = []
    """Facts for the models, of up to 10,000 characters each."""
    direction: Direction = "maximize"
    """Which way a score is better."""
    max_iterations: int = Field(default=5, ge=1, le=50)
    """Of a run."""
    max_runs: int = Field(default=3, ge=1, le=20)
    """The most passes over the held-out cases, where scores are noisy."""
    plateau: int = Field(default=3, ge=1)
    """A run ends after so many discarded iterations in a row that were within noise."""
    concurrency: int = Field(default=16, ge=1, le=4096)
    """Calls in flight."""
    seed: int = 0
    """Decides the split and every sample."""
    max_error_rate: float = Field(default=0.5, ge=0, le=1)
    """The share of cases that may be unscored."""
    reuse: bool = False
    """As `run --reuse`."""
    single_pass: bool = False
    """Never repeat a case to measure noise."""
    env_file: str | None = None
    """Variables for the app, and keys. One that is set already wins."""
    experiment_id: Uuid | None = None
    """A Datadog experiment to report to."""
    project_id: str | None = None
    """Its project."""
    datadog_backend: Literal["mcp", "pup", "rest"] = "mcp"
    """How Datadog is reached."""

    data: DataConfig = Field(default_factory=DataConfig)
    app: AppConfig
    scorer: ScorerConfig = Field(default_factory=ScorerConfig)
    metrics: list[NamedMetric] = []
    variants: dict[str, Variant] = {}
    gate: GateConfig | None = None
    conversation: ConversationConfig | None = None
    search: SearchConfig | None = None
    model: ModelConfig | None = None
    census: CensusConfig = Field(default_factory=CensusConfig)
    proposer: ProposerConfig = Field(default_factory=ProposerConfig)
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    cluster: ClusterConfig | None = None
    datadog: DatadogConfig = Field(default_factory=DatadogConfig)
    export: ExportConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _judges_see_whole_conversations(cls, table: Json) -> Json:
        def seeing(metric: Json) -> Json:
            if not isinstance(metric, dict) or metric.get("kind") != "judge":
                return metric
            if metric.get("see_trace") is False:
                message = "with [conversation] a judge sees all of it. Remove `see_trace = false`."
                raise KeyProblem(message, "conversation")
            return {"see_trace": True} | metric

        if not isinstance(table, dict) or table.get("conversation") is None:
            return table
        seen = {"scorer": seeing(table["scorer"])} if "scorer" in table else {}
        if isinstance(table.get("metrics"), list):
            seen["metrics"] = list(map(seeing, table["metrics"]))
        return table | seen

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        seen = set()
        for index, metric in enumerate(self.metrics):
            if metric.name in seen:
                message = f'two metrics are named "{metric.name}".'
                raise KeyProblem(message, "metrics", index, "name")
            seen.add(metric.name)
        for name, variant in self.variants.items():
            if name in ("default", "all"):
                raise KeyProblem(f'a variant cannot be named "{name}".', "variants", name)
            if not (variant.env or variant.model or variant.prompt):
                message = f"[variants.{name}] changes nothing. Give it `env`, `model` or `prompt`."
                raise KeyProblem(message, "variants", name)
        return self

    @property
    def output_metrics(self) -> list[Metric]:
        """The scorer and each further metric, as far as they look at the output."""
        return [each for each in (self.scorer, *self.metrics) if each.reads_output]

    @property
    def needs_reference(self) -> bool:
        return any(metric.needs_reference for metric in self.output_metrics)

    @property
    def carried_columns(self) -> list[str]:
        must_pass = [self.gate.must_pass] if self.gate and self.gate.must_pass else []
        of_metrics = [each.column for each in self.output_metrics if each.column]
        return [*self.data.slices, *must_pass, *of_metrics]

    @property
    def rounds(self) -> SearchConfig:
        return self.search or SearchConfig(trials=1)

    @property
    def judges_per_case(self) -> int:
        return sum(metric.judge_calls for metric in self.output_metrics)

    @property
    def rubrics(self) -> int | None:
        """The most llm-rubrics in one case. None: no metric has `kind = "assertions"`."""
        counts = [each.rubrics for each in self.output_metrics if each.kind == "assertions"]
        return max(counts, default=None)

    def with_rubrics(self, count: int | None) -> Self:
        def with_count(metric: Metric) -> Metric:
            if metric.kind != "assertions" or count is None:
                return metric
            return metric.model_copy(update={"rubrics": count})

        update = {"scorer": with_count(self.scorer), "metrics": list(map(with_count, self.metrics))}
        return self.model_copy(update={k: v for k, v in update.items() if v != getattr(self, k)})

    @property
    def simulates(self) -> bool:
        """Whether a model may have to play the user, or a tool."""
        if self.conversation is None:
            return False
        plays_tools = self.app.prompt is not None and self.app.tool_results is None
        return plays_tools or self.conversation.replay == "simulated"

    @property
    def model_roles(self) -> list[Role]:
        """The roles that call [model] in a run."""
        uses: dict[Role, bool] = {
            "app": self.app.prompt is not None,
            "simulator": self.simulates,
            "judge": self.judges_per_case > 0,
            "describer": self.census.max_described > 0,
            "synthesizer": self.census.max_described > 0,
            "proposer": self.proposer.resolved_kind == "model",
        }
        return [role for role, used in uses.items() if used]
