"""A census.json as its author wrote it, faults and all."""

from bisect import bisect_left
from dataclasses import dataclass

from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.reports.upstream.cases import StatedResult, result_of
from llmobs_tui.engine.reports.upstream.documents import LenientObject, as_id

_TEXT = ("description", "what_happened", "text", "desc", "observation", "summary", "note")
_TAG = ("tag", "name", "label", "bucket", "category", "title")
_COUNT = ("count", "failures", "size", "n", "n_cases", "num_cases", "case_count", "total", "cases")
_SAMPLE = ("examples", "example_ids", "ids", "case_ids", "cases", "failures", "sample_ids")
_WHOLE = ("members", "member_ids")
_BUCKETS = ("buckets", "tags", "categories", "groups", "clusters", "failure_buckets", "census")
_FAILING = ("failing_total", "total_failing", "total_failures", "failures_total", "n_failing")
_DESCRIBED = ("described", "described_count", "n_described", "inspected")
_PRESET_TAGS = (
    "wrong_retrieval",
    "wrong_reasoning",
    "format/parse",
    "refusal/empty",
    "judge_disagreement",
    "data/label",
)
_SHORTEST_PREFIX = 6


@dataclass(frozen=True)
class StatedDescription:
    id: str | None
    text: str
    score: float | None
    fields: LenientObject

    @property
    def excerpt(self) -> StatedResult | None:
        """The start of the case's input, reference and output, where the census carries it."""
        parts = LenientObject(self.fields.raw | self.fields.child("excerpt").raw)
        return result_of(self.id, parts) if self.id and parts.has("input", "output") else None


@dataclass(frozen=True)
class StatedBucket:
    key: str | None
    tag: str
    definition: str
    count: float | None
    members: list[str]
    lists_all: bool  # otherwise `members` may be a sample
    fields: LenientObject


@dataclass(frozen=True)
class StatedCensus:
    failing_total: int | None
    described: int | None
    descriptions: list[StatedDescription] | None
    buckets: list[StatedBucket]
    fields: LenientObject

    @property
    def is_ours(self) -> bool:
        return self.fields.has("format_version")

    @property
    def history(self) -> list[LenientObject]:
        """In ours, the counts of each version's census, this one's last."""
        return (
            [LenientObject(each) for each in self.fields.array("history") or []]
            if self.is_ours
            else []
        )


def read_census(document: Json) -> StatedCensus | None:
    """None for a document that is no census."""
    fields = LenientObject(document)
    entries = _entries(fields.value("descriptions", "failure_descriptions"), "id", "description")
    descriptions = None if entries is None else [_description(each) for each in entries]
    listed = _entries(fields.value(*_BUCKETS), "tag", "count")
    if listed is None and entries is None and not fields.has(*_FAILING):
        listed = _bare_buckets(document)
        if not listed:
            return None
    listed = (listed or []) + [
        LenientObject(each) for each in fields.array("emptied_buckets") or []
    ]
    ids = sorted({each.id for each in descriptions or [] if each.id})
    lists_all = fields.has("format_version")
    coverage = fields.child("coverage") or fields
    return StatedCensus(
        failing_total=(fields if fields.has(*_FAILING) else coverage).whole(*_FAILING),
        described=(fields if fields.has(*_DESCRIBED) else coverage).whole(*_DESCRIBED),
        descriptions=descriptions,
        buckets=[_bucket(each, ids, lists_all) for each in listed],
        fields=fields,
    )


def _entries(value: Json, name_key: str, value_key: str) -> list[LenientObject] | None:
    """The objects of a list, or of a map from each one's name to the rest of it."""
    if isinstance(value, list):
        bare_key = name_key if name_key == "tag" else value_key
        return [
            LenientObject(each if isinstance(each, dict) else {bare_key: each}) for each in value
        ]
    if not isinstance(value, dict):
        return None
    entries = []
    for name, rest in value.items():
        if not isinstance(rest, dict):
            rest = {"members" if isinstance(rest, list) else value_key: rest}
        entries.append(LenientObject({name_key: name} | rest))
    return entries


def _bare_buckets(document: Json) -> list[LenientObject]:
    """The oldest censuses can be a list or a map of buckets and nothing else."""
    if isinstance(document, dict) and not _is_tally(document):
        document = {
            name: rest
            for name, rest in document.items()
            if name in _PRESET_TAGS or LenientObject(rest).whole("count") is not None
        }
    entries = _entries(document, "tag", "count") or []
    are_buckets = any(each.text(*_TAG) and each.has(*_COUNT, *_WHOLE) for each in entries)
    return entries if are_buckets else []


def _is_tally(document: dict[str, Json]) -> bool:
    """Any JSON may map names to numbers; in a census, some name is one of upstream's tags."""
    are_counts = all(isinstance(rest, int | list) for rest in document.values())
    return are_counts and any(name in _PRESET_TAGS for name in document)


def _description(fields: LenientObject) -> StatedDescription:
    case = fields.id("id", "case_id", "case", "row_id", "trace_id")
    return StatedDescription(case, fields.text(*_TEXT) or "", fields.number("score"), fields)


def _bucket(fields: LenientObject, described_ids: list[str], lists_all: bool) -> StatedBucket:
    whole = fields.array(*_WHOLE)
    listed = whole if whole is not None else fields.array(*_SAMPLE) or []
    members = [case for each in listed if (case := as_id(each)) is not None]
    return StatedBucket(
        key=fields.text("key"),
        tag=fields.text(*_TAG) or "(unnamed)",
        definition=fields.text("definition", "description", "summary", "desc") or "",
        count=fields.number(*_COUNT),
        members=members if lists_all else [_lengthened(case, described_ids) for case in members],
        lists_all=lists_all or whole is not None,
        fields=fields,
    )


def _lengthened(case: str, sorted_ids: list[str]) -> str:
    """Models cut long ids short, as people do commit hashes."""
    stem = case.rstrip(".…")
    start = bisect_left(sorted_ids, stem)
    matches = [each for each in sorted_ids[start : start + 2] if each.startswith(stem)]
    is_clear = len(matches) == 1 and _SHORTEST_PREFIX <= len(stem) <= len(matches[0]) // 2
    return matches[0] if is_clear else case
