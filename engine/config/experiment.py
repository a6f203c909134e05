"""experiment.toml as typed models."""

from typing import Literal, TypeAlias

from pydantic import Field

from llmobs_tui.engine.config.datadog import DatadogConfig
from llmobs_tui.engine.config.export import ExportConfig
from llmobs_tui.engine.config.models import ModelConfig, Role
from llmobs_tui.engine.config.section import Section

Direction: TypeAlias = Literal["maximize", "minimize"]
ScorerKind: TypeAlias = Literal["exact", "contains", "regex", "numeric", "f1", "json", "judge"]


class DataConfig(Section):
    input: str | list[str] = "input"
    expected: str = "expected_output"
    id: str = "id"
    group: str | None = None
    test_fraction: float = Field(default=0.3, gt=0, lt=1)
    sheet: str | None = None
    key: str | None = None
    hide: list[str] = []  # further files that hold cases, left out of the worktree

    @property
    def input_columns(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input

    @property
    def columns(self) -> list[str]:
        return [*self.input_columns, self.expected, self.id, *filter(None, [self.group])]


class AppConfig(Section):
    callable: str | None = None
    command: list[str] | None = None
    prompt: str | None = None
    timeout_s: float = Field(default=120, gt=0)
    retries: int = Field(default=1, ge=0)
    returns: Literal["output", "record"] = "output"
    python: str | None = None
    setup: list[str] | None = None
    setup_timeout_s: float = Field(default=1800, gt=0)
    link: list[str] = []
    thread_safe: bool = True


class Metric(Section):
    """How one output becomes a number."""

    kind: ScorerKind = "exact"
    callable: str | None = None
    ignore: list[str] = []
    see_trace: bool = False
    pattern: str | None = None  # for regex, in place of each case's reference
    tolerance: float = Field(default=0.0, ge=0)  # for numeric

    @property
    def is_judge(self) -> bool:
        return self.callable is None and self.kind == "judge"

    @property
    def needs_reference(self) -> bool:
        return self.callable is None and self.kind != "judge" and self.pattern is None


class ScorerConfig(Metric):
    pass_at: float = 1.0


class Guardrail(Metric):
    """A bound on the validation mean of a further metric, or of latency in seconds."""

    name: str
    latency: bool = False
    evaluators: str | None = None  # the criteria, for kind = "judge"
    min: float | None = None
    max: float | None = None


class CensusConfig(Section):
    max_described: int = Field(default=200, ge=0)
    excerpts: bool = True


class ProposerConfig(Section):
    kind: Literal["model", "command", "human"] | None = None
    command: list[str] | None = None
    timeout_s: float = Field(default=1800, gt=0)
    max_failures: int = Field(default=200, ge=1)
    stdin: Literal["json", "prompt"] = "json"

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
    files_to_optimize: list[str]
    local_dataset_path: str | None = None
    dataset_id: str | None = None
    expected_count: int | None = Field(default=None, ge=1)
    ml_app: str | None = None
    trace_ids: list[str] = []
    domain_notes: list[str] = []
    direction: Direction = "maximize"
    max_iterations: int = Field(default=5, ge=1, le=50)
    max_runs: int = Field(default=3, ge=3, le=20)
    plateau: int = Field(default=3, ge=1)
    concurrency: int = Field(default=16, ge=1, le=4096)
    seed: int = 0
    max_error_rate: float = Field(default=0.5, ge=0, lt=1)
    reuse: bool = False
    env_file: str | None = None
    experiment_id: str | None = None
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
