"""What one judge has said of conversations so far, so that none is paid for twice."""

from pathlib import Path

from pydantic import ValidationError

from llmobs_tui.engine.base.files import read_lines
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Record


class Judgement(Record):
    prompt: str  # a digest
    score: float | None  # None: it abstained
    reason: str


class Judgements:
    """A file that only grows. Several processes may add to it, and a damaged line costs a call."""

    def __init__(self, home: Path, judge: str) -> None:
        self._path = home / "judgements" / f"{judge}.jsonl"
        self._known: dict[str, Judgement] = {}
        for _, line in read_lines(self._path):
            try:
                judgement = Judgement.model_validate_json(line)
            except ValidationError:
                continue
            self._known[judgement.prompt] = judgement

    def get(self, prompt: str) -> Judgement | None:
        return self._known.get(prompt)

    def add(self, judgement: Judgement) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            file.write(redact(judgement.model_dump_json()).encode() + b"\n")
        self._known[judgement.prompt] = judgement
