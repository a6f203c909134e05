"""What a person tells a run besides notes and edits: a review of the judge, or a request."""

from typing import Literal

from llmobs_tui.engine.base.values import Record


class JudgementReview(Record):
    """A person's view of one judgement. A later review of the same one replaces it."""

    case: str
    evaluation: int
    rep: int
    score: float
    agrees: bool
    number: int = 0
    time: str = ""


class Request(Record):
    """Something for the process that drives the run to do."""

    action: Literal[
        "pause",
        "continue",
        "stop",
        "edit_done",
        "describe_more",
        "describe_again",
        "regroup",
        "use_labels",
    ]
    cases: list[str] = []  # for describe_again
    text: str = ""  # for edit_done: what the person changed
    number: int = 0
    time: str = ""


CENSUS_WORK = ("describe_more", "describe_again", "regroup", "use_labels")
