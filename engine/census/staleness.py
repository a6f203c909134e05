"""Whether a description still holds, and the descriptions that cost no call."""

from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import shorten, storable
from llmobs_tui.engine.census.describer import LONGEST_DESCRIPTION
from llmobs_tui.engine.census.labels import output_digest
from llmobs_tui.engine.domain.buckets import Description
from llmobs_tui.engine.domain.conversation import messages_of
from llmobs_tui.engine.domain.label import Label
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

_UNSIGNED = "a person"


def is_stale(
    view: RunView, description: Description, new_pass: Pass | None, label: Label | None
) -> bool:
    """`label` is on the present output. `new_pass` is None where only labels can have changed."""
    case, evidence = description.id, new_pass or pass_of(view.state, view.state.censuses[-1])
    observed = evidence and observation_of(view, evidence, label)
    if observed or description.is_observation:
        told = {"text", "author", "message", "is_observation"}
        if not observed or observed.model_dump(include=told) != description.model_dump(
            include=told
        ):
            return True
    if new_pass is None:
        return False
    return _digest_described(view, description) != output_digest(view, new_pass, case)


def observation_of(view: RunView, evidence: Pass, label: Label | None) -> Description | None:
    if label is None or label.label != "fail" or not label.observation:
        return None
    place = label.message
    if place is not None:
        failure = view.failure(evidence, label.id)
        if place >= len(messages_of(failure.input, failure.trace, failure.output) or []):
            place = None
    return Description(
        id=label.id,
        text=observation_text(label),
        author=storable(redact(label.author)) or _UNSIGNED,
        message=place,
        is_labelled=True,
        is_observation=True,
    )


def observation_text(label: Label) -> str:
    return shorten(storable(redact(label.observation)), LONGEST_DESCRIPTION)


def described_before(view: RunView, evidence: Pass, case: str) -> Description | None:
    """A noisy app goes back and forth between a few outputs, and each is paid for once."""
    earlier = (census.descriptions.get(case) for census in reversed(_every_round(view)))
    for description in dict.fromkeys(each for each in earlier if each and not each.is_observation):
        if _digest_described(view, description) == output_digest(view, evidence, case):
            return description
    return None


def _digest_described(view: RunView, description: Description) -> str | None:
    for census in _every_round(view):
        if census.descriptions.get(description.id) == description:
            evidence = pass_of(view.state, census)
            return output_digest(view, evidence, description.id) if evidence else None
    return None


def _every_round(view: RunView) -> list[CensusRound]:
    return [each for census in view.state.censuses for each in (*census.amended, census)]
