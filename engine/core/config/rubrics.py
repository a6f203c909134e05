"""A rubric file: a judge's criteria as plain text, which a command or a config names."""

from pathlib import Path

from llmobs_tui.engine.core.config.section import KeyProblem
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import read_text
from llmobs_tui.engine.core.label import Grade
from llmobs_tui.engine.core.outputs import LABELS_SUFFIX
from llmobs_tui.engine.core.tally import ErrorRates
from llmobs_tui.engine.core.values import Json, Record

MAX_RUBRIC_BYTES = 100_000
# So that a config gets the judge that `judge --rubric` measured.
_DEFAULTS = {"kind": "judge", "yes_no": True, "see_trace": True}


class Example(Record):
    """A labelled conversation that the judge is shown."""

    id: str
    transcript: str
    label: Grade
    observation: str = ""


class Rubric(Record):
    """All that a judge of logs is told, besides the domain notes."""

    text: str
    yes_no: bool = True  # otherwise it scores from 0 to 1
    pass_at: float = 1.0
    examples: list[Example] = []


def read_rubric(path: Path) -> str:
    """With plain line ends, so that an editor's habits do not make it another rubric."""
    if not path.is_file():
        raise InputError(f"The rubric {path} is not a file. Write the criteria there, in words.")
    if path.stat().st_size > MAX_RUBRIC_BYTES:
        raise InputError(f"The rubric {path} is over the limit of {MAX_RUBRIC_BYTES:,} bytes.")
    text = "\n".join(read_text(path).splitlines()).strip()
    if not text:
        raise InputError(f"The rubric {path} is empty. Say in it what passes and what fails.")
    return text


def read_rubrics(table: dict[str, Json], folder: Path) -> None:
    """Puts each named file's text in place as `evaluators`, so that a run stores it."""
    places: list[tuple[Json, Json, tuple[str | int, ...]]] = [
        (table.get("scorer"), table, ("scorer",))
    ]
    if isinstance(metrics := table.get("metrics"), list):
        places += [(each, each, ("metrics", index)) for index, each in enumerate(metrics)]
    for metric, holder, location in places:
        if not (isinstance(metric, dict) and isinstance(metric.get("rubric"), str)):
            continue
        if holder.get("evaluators"):
            message = "`rubric` and `evaluators` both give the criteria. Keep one."
            raise KeyProblem(message, *location, "rubric")
        try:
            holder["evaluators"] = read_rubric(folder / metric["rubric"])
        except InputError as error:
            raise KeyProblem(error.message, *location, "rubric") from None
        if "callable" not in metric:
            metric.update(_DEFAULTS | metric)


class JudgeTask(Record):
    """What the `judge` command was given. Its folder stores this, with absolute paths."""

    rubric: Rubric
    rubric_path: str
    logs: list[str]
    labels: str | None = None  # None: beside the first log
    max_unlabelled: int | None = None
    measured: ErrorRates | None = None  # by an earlier check of this judge, on other logs

    @property
    def has_own_labels(self) -> bool:
        """They lie beside the rubric, as those of a bucket's judge do."""
        return self.labels == self.rubric_path + LABELS_SUFFIX
