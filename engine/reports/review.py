"""How far a review has come, and what its labels say, for the screen and the terminal."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.label import Label, PassRate, pass_rate, percent
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.reports.spool import ERROR, TOOL

Status: TypeAlias = Literal["unreviewed", "fail", "pass", "disputed"]


@dataclass(frozen=True)
class Tally:
    conversations: int
    reviewed: int
    failed: int
    not_random: int
    unknown: list[str]  # ids that have a label, and are not among the conversations
    rate: PassRate | None

    @classmethod
    def of(cls, standing: Mapping[str, Label], known: Container[str], count: int) -> "Tally":
        labels = [label for case, label in standing.items() if case in known]
        return cls(
            conversations=count,
            reviewed=len(labels),
            failed=sum(label.label == "fail" for label in labels),
            not_random=sum(not label.random for label in labels),
            unknown=[case for case in standing if case not in known],
            rate=pass_rate(labels),
        )

    @property
    def progress(self) -> str:
        return f"{self.reviewed:,} of {self.conversations:,} reviewed · {self.failed:,} fail"

    @property
    def rate_in_brief(self) -> str:
        if (rate := self.rate) is None:
            return ""
        low, high = map(percent, rate.ci95)
        of = f" of {rate.n:,} random" if self.not_random else ""
        return f"{percent(rate.rate)}{of} pass (95%: {low[:-1]}–{high})"

    @property
    def rate_in_words(self) -> str:
        words = "There is no pass rate until a conversation is labelled in the random order."
        if rate := self.rate:
            low, high = map(percent, rate.ci95)
            words = (
                f"{percent(rate.rate)} pass (95% interval {low} to {high}), from "
                f"{counted(rate.n, 'random label')}."
            )
        if self.not_random:
            words += f" Left out as not random: {counted(self.not_random, 'label')}."
        return words

    @property
    def unknown_in_words(self) -> str:
        if not self.unknown:
            return ""
        return (
            f"Left out, as their ids are not in the logs: {counted(len(self.unknown), 'label')} "
            f"({listed(self.unknown)})."
        )

    def to_json(self) -> dict[str, Json]:
        rate = self.rate and {"rate": self.rate.rate, "n": self.rate.n, "ci95": self.rate.ci95}
        return {
            "conversations": self.conversations,
            "reviewed": self.reviewed,
            "passed": self.reviewed - self.failed,
            "failed": self.failed,
            "not_random": self.not_random,
            "unknown_labels": len(self.unknown),
            "pass_rate": rate,
        }


@dataclass(frozen=True)
class Filter:
    """A conversation must meet every part."""

    status: Status | None = None
    facets: Mapping[str, str] = field(default_factory=dict)
    words: str = ""
    bucket: str = ""  # its name
    members: frozenset[str] = frozenset()  # of that bucket

    def __bool__(self) -> bool:
        return self.status is not None or self.picks

    @property
    def picks(self) -> bool:
        """Whether it goes by what happened, so that what it shows is no fair sample."""
        by_label = self.status not in (None, "unreviewed")
        return bool(by_label or self.facets or self.words or self.members)

    def __str__(self) -> str:
        parts: list[str] = [self.status] if self.status else []
        if self.members:
            parts.append(f"the bucket {self.bucket}")
        for name, value in self.facets.items():
            parts.append(
                {ERROR: "with an error", TOOL: f"calls {value}"}.get(name, f"{name} = {value}")
            )
        if self.words:
            parts.append(f'"{self.words}"')
        return ", ".join(parts)
