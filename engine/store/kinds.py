"""What a run folder is of, what that can do, and the settings that every reader may rely on."""

from dataclasses import dataclass

from llmobs_tui.engine.core.config.experiment import (
    BudgetConfig,
    CensusConfig,
    Config,
    DataConfig,
    GateConfig,
    NamedMetric,
    ScorerConfig,
)
from llmobs_tui.engine.core.values import Record


@dataclass(frozen=True)
class Kind:
    noun: str
    searches: bool = False  # it tries changes, and ends in a verdict on held-out cases
    has_scorecard: bool = False  # it scores given versions side by side, and may fail a gate
    checks_judge: bool = False  # it sets a judge's verdicts on logs beside people's labels
    has_rubric_as_app: bool = False  # its versions are a rubric's, and it has no repository


KINDS = {
    "experiment": Kind("run", searches=True),
    "comparison": Kind("comparison", has_scorecard=True),
    "evaluation": Kind("evaluation", has_scorecard=True),
    "census": Kind("census"),
    "judge": Kind("judge check", checks_judge=True),
    "rubric": Kind("rubric run", searches=True, has_rubric_as_app=True),
    "foreign": Kind("foreign run"),
}


class StoredSettings(Record):
    """Of a stored config, what is read back. Each kind of folder stores only some of these."""

    local_dataset_path: str | None = None
    dataset_id: str | None = None
    ml_app: str | None = None
    datadog_backend: str = Config.model_fields["datadog_backend"].default
    max_runs: int = Config.model_fields["max_runs"].default
    single_pass: bool = False
    seed: int = 0
    domain_notes: list[str] = []
    metrics: list[NamedMetric] = []
    gate: GateConfig | None = None
    data: DataConfig = DataConfig()
    scorer: ScorerConfig = ScorerConfig()
    budget: BudgetConfig = BudgetConfig()
    census: CensusConfig = CensusConfig()
    model_flags: dict[str, str] = {}  # of a census, as given on its command line
    logs: list[str] = []  # of a census: what it read, and the file that --labels named
    labels: str | None = None
    follows_review: bool = False  # it holds only what was labelled, and grows with that
