"""A re-run as it is read: what it consisted of, how it ended, and where it parts from another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, takewhile, zip_longest

from llmobs_tui.engine.core.conversation import tool_calls_of
from llmobs_tui.engine.core.steps import Step
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.store.events import OutputRecorded

LOG = "log"  # the name of its side
LOGGED_OUTCOMES = {True: "passed", False: "failed", None: ""}


def how_it_stopped(recorded: OutputRecorded | None) -> str:
    """In a word or three. Empty for a re-run that came to its end, and for any other output."""
    if recorded is None or (counts := recorded.conversation) is None:
        return ""
    if counts.simulator_failed:
        return "simulator failed"
    return "ended in an error" if recorded.error else "cut short" if counts.cut_short else ""


def what_happened(recorded: OutputRecorded | None) -> list[str]:
    """Such as "4 turns (3 simulated)" and "2 tool calls (1 recorded, 1 invented)"."""
    if recorded is None or (counts := recorded.conversation) is None:
        return []
    origins = [each.get("origin") for each in recorded.trace or []]

    def part(total: int, noun: str, *kinds: str) -> str:
        among = [f"{origins.count(kind):,} {kind}" for kind in kinds if kind in origins]
        listed = ", ".join(among).replace("function", "by your function")
        return counted(total, noun) + (f" ({listed})" if listed else "")

    turns = part(counts.turns, "turn", "simulated")
    calls = part(counts.tool_calls, "tool call", "function", "recorded", "invented")
    return [turns, calls] if counts.tool_calls else [turns]


def tools_called(recorded: OutputRecorded | None) -> str:
    """A re-run's last answer is often only a goodbye, and these say more of what it did."""
    trace = recorded.trace if recorded and recorded.conversation else None
    names = Counter(call.name for each in trace or [] for call in tool_calls_of(each))
    return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in names.items())


def with_ending(steps: list[Step], recorded: OutputRecorded | None) -> list[Step]:
    """A re-run that did not come to its end says so where it stopped."""
    if recorded is None or recorded.conversation is None or not how_it_stopped(recorded):
        return steps
    if recorded.conversation.simulator_failed:
        why = f"Not the app's fault. {recorded.error}"
    elif recorded.error:
        return [*steps, Step("stopped", None, f"The app failed: {recorded.error}", is_error=True)]
    elif recorded.output == "" and len(steps) > 1 and steps[-2].kind == "tool":
        # In place of an answer that it never gave, and which a mark may point at.
        why = "Cut short: it went on calling tools, and never answered."
        return [*steps[:-1], Step("stopped", steps[-1].message, why)]
    else:
        why = "Cut short: the user would have gone on past max_turns."
    return [*steps, Step("stopped", None, why)]


@dataclass(frozen=True)
class Parting:
    """Conversations that begin alike."""

    shared: list[Step]
    turns: list[tuple[list[Step], ...]]  # what follows, from one turn of the user to the next

    @classmethod
    def of(cls, sides: Sequence[Sequence[Step]], own: int = 0) -> "Parting":
        """The shared steps are those of the side `own`, with the marks of every side."""
        # Thoughts are never twice the same, and most logs have none.
        said = [
            [(at, step) for at, step in enumerate(side) if step.kind != "reasoning"]
            for side in sides
        ]
        alike = list(takewhile(_are_alike, zip(*said, strict=False)))
        starts = [at + 1 for at, _ in alike[-1]] if alike else [0] * len(sides)
        shared = list(sides[own][: starts[own]])
        for same in alike:
            if marks := dict.fromkeys(step.mark for _, step in same if step.mark):
                at, step = same[own]
                shared[at] = replace(step, mark=" ".join(marks))
        rests = (_by_turn(side[start:]) for side, start in zip(sides, starts, strict=True))
        nothing: list[Step] = []
        return cls(shared, [each for each in zip_longest(*rests, fillvalue=nothing) if any(each)])

    @cached_property
    def firsts(self) -> list[Step]:
        """What is said or done next, on each side that goes on."""
        sides = (chain(*side) for side in zip(*self.turns, strict=True))
        found = ((s for s in side if s.is_message and s.kind != "reasoning") for side in sides)
        return [step for steps in found for step in islice(steps, 1)]

    @cached_property
    def folded(self) -> list[Step]:
        """The last shared step stays in sight, since it is what each side goes on from.

        Unless two sides go on, the shared part is what there is to read.
        """
        is_long = sum(step.is_message for step in self.shared) > 2
        return self.shared[:-1] if is_long and len(self.firsts) > 1 else []

    def opens(self, step: Step) -> bool:
        """Where they part in calls of one tool, a line of each might look the same."""
        others = [each for each in self.firsts if each is not step]
        is_first = len(others) < len(self.firsts)
        return is_first and step.kind == "tool" and any(each.tool == step.tool for each in others)

    @property
    def about_folded(self) -> str:
        places = {at for step in self.folded for at in (step.message, step.result_message)}
        origins = [step.origin for step in self.folded]
        made_up = [f"{origins.count(k)} {k}" for k in ("simulated", "invented") if k in origins]
        among = f" ({', '.join(made_up)})" if made_up else ""
        return f"{counted(len(places - {None}), 'shared message')}{among}"


def _are_alike(steps: Sequence[tuple[int, Step]]) -> bool:
    first, *others = (step for _, step in steps)
    return first.kind not in ("stopped", "end") and all(map(first.is_like, others))


def _by_turn(steps: Sequence[Step]) -> list[list[Step]]:
    """The first has what comes before the user speaks again, which may be nothing."""
    turns: list[list[Step]] = [[]]
    for step in steps:
        if step.kind == "user" and [each.kind for each in turns[-1][-1:]] != ["user"]:
            turns.append([])
        turns[-1].append(step)
    return turns
