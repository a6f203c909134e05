"""A census against itself: counts against members, ids against descriptions, and coverage."""

from collections.abc import Iterator

from llmobs_tui.engine.core.results import Finding, error, some, warning
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports.audit.differences import differences
from llmobs_tui.engine.reports.upstream.census import StatedBucket, StatedCensus
from llmobs_tui.engine.reports.upstream.documents import repeated
from llmobs_tui.engine.reports.upstream.generations import objective_of


def check_census(census: StatedCensus) -> Iterator[Finding]:
    yield from _check_coverage(census)
    yield from _check_descriptions(census)
    for bucket in census.buckets:
        yield from _check_bucket(bucket)
    yield from _check_membership(census)
    yield from _check_total(census)
    if census.is_ours:
        yield from _check_restatements(census)


def _check_coverage(census: StatedCensus) -> Iterator[Finding]:
    failing, described = census.failing_total, census.described
    for name, count in (("failing_total", failing), ("described", described)):
        if count is None:
            yield warning(f"The census gives no {name}, so its counts may come from a sample.")
        elif count < 0:
            yield error(f"The census gives {name} as {count}, and no count is below 0.")
    written = None if census.descriptions is None else len(census.descriptions)
    if described is not None and written is not None and described != written:
        yield error(
            f"The census says that {described} cases were described, but holds "
            f"{counted(written, 'description')}."
        )
    inspected = written if described is None else described
    if failing is not None and inspected is not None and inspected > failing:
        yield error(f"The census describes {inspected} cases, but failing_total is {failing}.")


def _check_descriptions(census: StatedCensus) -> Iterator[Finding]:
    if census.descriptions is None:
        yield warning("The census has no descriptions, so nothing backs its buckets.")
        return
    ids = [each.id for each in census.descriptions if each.id is not None]
    if twice := repeated(ids):
        yield error(f"The census describes the same case twice: {some(twice)}.")
    if nameless := len(census.descriptions) - len(ids):
        yield warning(f"The census has {counted(nameless, 'description')} with no case id.")
    if blank := [each.id for each in census.descriptions if each.id and not each.text.strip()]:
        yield warning(f"The census has no text in its description of {some(blank)}.")
    objective = objective_of(census.fields)
    unlabelled = [each for each in census.descriptions if each.fields.text("label") != "fail"]
    scored = [(each.id, each.score) for each in unlabelled if each.score is not None]
    passing = [case for case, score in scored if not objective.fails(score)]
    if passing and census.fields.has("pass_at"):
        yield error(f"The census describes cases whose score is no failure: {some(passing)}.")
    unscored = [each.id for each in census.descriptions if each.id and each.score is None]
    # In ours, a description without a score is of a crash.
    if unscored and not census.is_ours:
        yield warning(f"The census gives no score for {some(unscored)}.")


def _check_bucket(bucket: StatedBucket) -> Iterator[Finding]:
    name, count, listed = f"Bucket {bucket.tag}", bucket.count, len(set(bucket.members))
    if twice := repeated(bucket.members):
        yield error(f"{name} lists the same case twice: {some(twice)}.")
    if count is None:
        yield warning(f"{name} gives no count; it lists {counted(listed, 'case')}.")
    elif count < 0 or not count.is_integer():
        yield error(f"{name} has a count of {count:g}, which is no number of cases.")
    elif listed > count or (listed < count and bucket.lists_all):
        yield error(f"{name} has a count of {count:.0f}, but lists {counted(listed, 'case')}.")
    elif listed < count:
        yield warning(
            f"{name} has a count of {count:.0f} and lists {listed} of them, so the count cannot "
            "be checked against its members."
        )
    strays = set(bucket.fields.ids("examples")) - set(bucket.fields.ids("members"))
    if strays and bucket.fields.has("members"):
        yield error(f"{name} has examples that are not its members: {some(sorted(strays))}.")


def _check_membership(census: StatedCensus) -> Iterator[Finding]:
    members = [case for bucket in census.buckets for case in dict.fromkeys(bucket.members)]
    if shared := repeated(members):
        yield error(f"The census counts a case in more than one bucket: {some(shared)}.")
    if twice := repeated(bucket.tag for bucket in census.buckets):
        yield warning(f"More than one bucket is named {some(twice)}.")
    described = {each.id for each in census.descriptions or []}
    if census.descriptions is None or None in described:
        return
    for bucket in census.buckets:
        if unknown := [case for case in bucket.members if case not in described]:
            yield error(f"Bucket {bucket.tag} lists cases with no description: {some(unknown)}.")


def _check_total(census: StatedCensus) -> Iterator[Finding]:
    total = sum(
        len(bucket.members) if bucket.count is None else int(bucket.count)
        for bucket in census.buckets
    )
    described = census.described
    if described is None and census.descriptions is not None:
        described = len(census.descriptions)
    if described is not None and total > described:
        yield error(f"The buckets' counts add up to {total}, but only {described} were described.")
    elif described is None and census.failing_total is not None and total > census.failing_total:
        yield error(f"The buckets' counts add up to {total}, but {census.failing_total} failed.")
    elif described is not None and total < described:
        yield warning(f"The buckets hold {total} of the {described} described cases.")


def _check_restatements(census: StatedCensus) -> Iterator[Finding]:
    """Ours gives its figures again, in words and as the last entry of its history."""
    coverage = census.fields.text("coverage")
    if coverage and coverage != f"{census.described} of {census.failing_total} inspected":
        yield error(
            f'The census gives its coverage as "{coverage}", but described is {census.described} '
            f"and failing_total is {census.failing_total}."
        )
    if census.history:
        derived = {
            "failing_total": census.failing_total,
            "described": census.described,
            "counts": {bucket.key: bucket.count for bucket in census.buckets if bucket.key},
        }
        name = "The last entry of the census's history"
        yield from differences(name, census.history[-1].raw, derived, "the census itself has")
