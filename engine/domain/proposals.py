"""What a proposer is told of earlier changes, and what it may say besides making one."""

from typing import Literal

from llmobs_tui.engine.base.values import Record, listed


class BrokenCase(Record):
    id: str
    input: str
    before: str  # the output
    after: str


class EarlierAttempt(Record):
    iteration: int
    target: str | None
    summary: str
    decision: str
    basis: str | None
    delta: float | None
    reasoning: str
    error: str | None
    run: str | None = None  # where it is of an earlier run
    diff: str = ""  # cut, and left out of all but the latest
    fixed: int = 0
    broken: int = 0
    broken_cases: list[BrokenCase] = []  # a few of them


class Remark(Record):
    kind: Literal["better_target", "wrong_references", "out_of_scope"]
    text: str  # its reason
    target: str | None = None  # the bucket that it was asked to aim at, by tag
    better_target: str | None = None
    cases: list[str] = []
    proposal: int = 0  # how many the run had asked for by then

    def in_words(self) -> str:
        if self.kind == "better_target":
            said = f"that {self.better_target} is the better bucket to aim at"
        elif self.kind == "wrong_references":
            said = f"that the reference looks wrong in {listed(self.cases, 10)}"
        else:
            said = (
                f"that the cause of {self.target or 'the failures'} lies outside the files in scope"
            )
        return f"The proposer says {said}" + (f": {self.text}" if self.text else ".")
