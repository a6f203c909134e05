"""census.json: upstream's keys, and enough beside them to check the census on its own."""

from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json, as_text, shorten
from llmobs_tui.engine.domain.buckets import UNGROUPED, Bucket, Census, Description
from llmobs_tui.engine.domain.notes import standing_texts
from llmobs_tui.engine.store.events import FORMAT_VERSION
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

LONGEST_EXCERPT = 1_000
_EXAMPLES = 5


def census_document(view: RunView, *, excerpts: bool) -> dict[str, Json]:
    """The latest census, with people's edits applied. Empty while the run has none."""
    history, original = view.censuses(), view.census(edited=False)
    if original is None:
        return {}
    census, latest = history[-1], view.state.censuses[-1]
    created, inbox = view.state.created, view.inbox.read()
    return {
        "format_version": FORMAT_VERSION,
        "run_id": created.id,
        "goal": created.goal,
        "evaluators": created.evaluators,
        "direction": "maximize" if created.maximize else "minimize",
        "pass_at": created.pass_at,
        "domain_notes": standing_texts(inbox.notes),
        "iteration": census.iteration,
        "failing_total": census.failing_total,
        "described": census.described,
        "coverage": census.coverage,
        "finished": latest.is_finished,
        "grouped_by": latest.grouped_by,
        "descriptions": [
            _description(each) | (_excerpt(view, each) if excerpts else {})
            for _, each in sorted(census.descriptions.items())
        ],
        "buckets": [_bucket(each) for each in census.buckets if each.count],
        "emptied_buckets": [_bucket(each) for each in census.buckets if not each.count],
        "original_buckets": [_bucket(each) | {"merged": each.merged} for each in original.buckets],
        "edits": [edit.model_dump(exclude_defaults=True) for edit in inbox.edits],
        "supersedes_edits": latest.supersedes_edits,
        "wrong_references": sorted(census.wrong_references),
        "labels": [{"id": case} | used.model_dump() for case, used in census.labels.items()],
        "history": [_counts(each) for each in history],
    }


def _description(description: Description) -> dict[str, Json]:
    ours = description.model_dump(include={"author", "iteration", "notes_seen", "message"})
    return {
        "id": description.id,
        "score": description.score,
        "description": description.text,
        "reference_doubt": description.reference_doubt or None,
        "label": "fail" if description.is_labelled else None,
        "source": "observation" if description.is_observation else None,
    } | ours


def _excerpt(view: RunView, description: Description) -> dict[str, Json]:
    """Of the output that was described, which may be an earlier version's."""
    for census in view.state.censuses:
        evidence = pass_of(view.state, census)
        if evidence and census.descriptions.get(description.id) == description:
            failure = view.failure(evidence, description.id)
            return {"excerpt": _bounded(failure.model_dump(exclude={"id", "score"}))}
    return {}


def _bounded(parts: dict[str, Json]) -> dict[str, Json]:
    """A short value keeps its type. A long one becomes the start of its text, and is named."""
    texts = {name: redact(as_text(value)) for name, value in parts.items()}
    cut = {n: shorten(t, LONGEST_EXCERPT) for n, t in texts.items() if len(t) > LONGEST_EXCERPT}
    return parts | cut | {"cut": list(cut)}


def _bucket(bucket: Bucket) -> dict[str, Json]:
    return {
        "key": bucket.key,
        "tag": bucket.tag,
        "count": bucket.count,
        "definition": bucket.definition,
        "examples": bucket.members[:_EXAMPLES],
        "members": bucket.members,
        "ungrouped": bucket.key == UNGROUPED,
        "not_apps_fault": bucket.not_apps_fault,
    }


def _counts(census: Census) -> dict[str, Json]:
    return {
        "iteration": census.iteration,
        "failing_total": census.failing_total,
        "described": census.described,
        "counts": {bucket.key: bucket.count for bucket in census.buckets},
    }
