"""experiment.toml as typed models."""

import re
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.config.app import AppConfig, CallableName, Command
from llmobs_tui.engine.config.datadog import DatadogConfig, ExportConfig
from llmobs_tui.engine.config.domain_notes import parse_notes
from llmobs_tui.engine.config.models import ModelConfig, Role
from llmobs_tui.engine.config.section import KeyProblem, Section

Direction: TypeAlias = Literal["maximize", "minimize"]
ScorerKind: TypeAlias = Literal["exact", "contains", "regex", "numeric", "f1", "json", "judge"]


_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _uuid(text: str) -> str:
    if not _UUID.fullmatch(text := text.strip().lower()):
        raise ValueError("must be a UUID, such as 3f2a9c1e-7b4d-4e8a-9c60-5d1e2f3a4b5c")
    return text


Uuid: TypeAlias = Annotated[str, AfterValidator(_uuid)]


class DataConfig(Section):
    input: str | list[str] = "input"
    expected: str = "expected_output"
    id: str = "id"
    group: str | None = None
    test_fraction: float = Field(default=0.3, gt=0, lt=1)
    sheet: str | None = None
    key: str | None = None
    hide: list[str] = []  # further files that hold cases, left out of the worktree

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
        return [*self.input_columns, self.expected, self.id, *filter(None, [self.group])]


class Metric(Section):
    """How one output becomes a number."""

    kind: ScorerKind = "exact"
    callable: CallableName | None = None
    ignore: list[str] = []
    see_trace: bool = False
    pattern: str | None = None  # for regex, in place of each case's reference
    tolerance: float = Field(default=0.0, ge=0)  # for numeric

    @model_validator(mode="after")
    def _scores_one_way(self) -> Self:
        if self.callable and "kind" in self.model_fields_set:
            raise KeyProblem("a scorer has a `kind` or a `callable`, not both.", "callable")
        for key, kind in (("pattern", "regex"), ("tolerance", "numeric"), ("ignore", "json")):
            if getattr(self, key) and (self.callable or self.kind != kind):
                raise KeyProblem(f'`{key}` has no effect without `kind = "{kind}"`.', key)
        return self

    @model_serializer(mode="wrap")
    def _dump_one_way(self, dump: SerializerFunctionWrapHandler) -> Json:
        """The default kind is left out where it is not used, so that a dump validates again."""
        values = dump(self)
        if not self._uses_kind:
            values.pop("kind", None)
        return values

    @property
    def _uses_kind(self) -> bool:
        return self.callable is None

    @property
    def is_judge(self) -> bool:
        return self.callable is None and self.kind == "judge"

    @property
    def needs_reference(self) -> bool:
        return self.callable is None and self.kind != "judge" and self.pattern is None


class ScorerConfig(Metric):
    pass_at: float = 1.0

    @model_validator(mode="after")
    def _can_be_passed(self) -> Self:
        if self.callable is None and not 0 <= self.pass_at <= 1:
            raise KeyProblem(
                f"`pass_at` must be from 0 to 1, as {self.kind} scores are.", "pass_at"
            )
        return self


class Guardrail(Metric):
    """A bound on the validation mean of a further metric, or of latency in seconds."""

    name: str
    latency: bool = False
    evaluators: str | None = None  # the criteria, for kind = "judge"
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _bounds_one_thing(self) -> Self:
        if self.min is None and self.max is None:
            raise KeyProblem(f'guardrail "{self.name}" needs a `min` or a `max`.')
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem(f'guardrail "{self.name}" has a `min` above its `max`.', "min")
        if self.latency == bool(self.callable or "kind" in self.model_fields_set):
            raise KeyProblem(
                f'guardrail "{self.name}" needs exactly one of `kind`, `callable` and '
                "`latency = true`."
            )
        if self.is_judge and not self.evaluators:
            raise KeyProblem(f'guardrail "{self.name}" needs `evaluators` for its judge.')
        return self

    @property
    def _uses_kind(self) -> bool:
        return self.callable is None and not self.latency

    @property
    def needs_reference(self) -> bool:
        return not self.latency and super().needs_reference


class CensusConfig(Section):
    max_described: int = Field(default=200, ge=0)
    excerpts: bool = True


class ProposerConfig(Section):
    kind: Literal["model", "command", "human"] | None = None
    command: Command | None = None
    timeout_s: float = Field(default=1800, gt=0)
    max_failures: int = Field(default=200, ge=1)
    stdin: Literal["json", "prompt"] = "json"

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
    max_usd: float | None = Field(default=None, ge=0)


class ClusterConfig(Section):
    scheduler: str


class Config(Section):
    goal: str
    evaluators: str
    files_to_optimize: list[str] = Field(min_length=1)
    local_dataset_path: str | None = None
    dataset_id: str | None = None
    expected_count: int | None = Field(default=None, ge=1)
    ml_app: str | None = None
    trace_ids: list[str] = []
    domain_notes: Annotated[list[str], BeforeValidator(parse_notes)] = []
    direction: Direction = "maximize"
    max_iterations: int = Field(default=5, ge=1, le=50)
    max_runs: int = Field(default=3, ge=3, le=20)
    plateau: int = Field(default=3, ge=1)
    concurrency: int = Field(default=16, ge=1, le=4096)
    seed: int = 0
    max_error_rate: float = Field(default=0.5, ge=0, le=1)
    reuse: bool = False
    single_pass: bool = False
    env_file: str | None = None
    experiment_id: Uuid | None = None
    project_id: str | None = None
    datadog_backend: Literal["mcp", "pup", "rest"] = "mcp"

    data: DataConfig = Field(default_factory=DataConfig)
    app: AppConfig
    scorer: ScorerConfig = Field(default_factory=ScorerConfig)
    guardrails: list[Guardrail] = []
    model: ModelConfig | None = None
    census: CensusConfig = Field(default_factory=CensusConfig)
    proposer: ProposerConfig = Field(default_factory=ProposerConfig)
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    cluster: ClusterConfig | None = None
    datadog: DatadogConfig = Field(default_factory=DatadogConfig)
    export: ExportConfig | None = None

    @field_validator("guardrails")
    @classmethod
    def _names_differ(cls, guardrails: list[Guardrail]) -> list[Guardrail]:
        names = [guardrail.name for guardrail in guardrails]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise KeyProblem(f'two guardrails are named "{name}".', index, "name")
        return guardrails

    @property
    def judges_per_case(self) -> int:
        return sum(metric.is_judge for metric in (self.scorer, *self.guardrails))

    @property
    def model_roles(self) -> list[Role]:
        """The roles that call [model] in this run."""
        uses: dict[Role, bool] = {
            "app": self.app.prompt is not None,
            "judge": self.judges_per_case > 0,
            "describer": self.census.max_described > 0,
            "synthesizer": self.census.max_described > 0,
            "proposer": self.proposer.resolved_kind == "model",
        }
        return [role for role, used in uses.items() if used]
