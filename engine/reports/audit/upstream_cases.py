"""Checks of census.json, the data files and the per-case results, alone and against each other."""

from collections.abc import Iterator
from dataclasses import replace

from llmobs_tui.engine.core.results import Finding, WeakResult, error, some, warning
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports.audit.log import differences
from llmobs_tui.engine.reports.upstream.cases import (
    DataFile,
    ResultFile,
    UpstreamBucket,
    UpstreamCensus,
    read_census,
)
from llmobs_tui.engine.reports.upstream.documents import repeated
from llmobs_tui.engine.reports.upstream.run import UpstreamRun, objective_of


def check_census(census: UpstreamCensus) -> Iterator[Finding]:
    yield from _check_coverage(census)
    yield from _check_descriptions(census)
    for bucket in census.buckets:
        yield from _check_bucket(bucket)
    yield from _check_membership(census)
    yield from _check_total(census)
    if census.is_ours:
        yield from _check_restatements(census)
        yield from _check_history(census)
        if original := read_census({"buckets": census.fields.raw.get("original_buckets", [])}):
            for bucket in original.buckets:
                yield from _check_bucket(replace(bucket, lists_all=True))


def _check_coverage(census: UpstreamCensus) -> Iterator[Finding]:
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


def _check_descriptions(census: UpstreamCensus) -> Iterator[Finding]:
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


def _check_bucket(bucket: UpstreamBucket) -> Iterator[Finding]:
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


def _check_membership(census: UpstreamCensus) -> Iterator[Finding]:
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


def _check_total(census: UpstreamCensus) -> Iterator[Finding]:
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


def _check_restatements(census: UpstreamCensus) -> Iterator[Finding]:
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


def _check_history(census: UpstreamCensus) -> Iterator[Finding]:
    for entry in census.history:
        iteration, counts = entry.whole("iteration"), entry.child("counts").raw
        where = f"In the history, at iteration {iteration}: "
        if (earlier := census.of_history(entry)) is None:
            total = sum(each for each in counts.values() if isinstance(each, int))
            if any(each.has("descriptions") for each in census.history):
                yield error(f"{where}its descriptions are missing.")
            elif total > (most := entry.whole("described") or 0):
                yield error(f"{where}the counts add up to {total}, of {most} described.")
            continue
        yield from (replace(each, message=where + each.message) for each in check_census(earlier))
        held = {bucket.key: len(bucket.members) for bucket in earlier.buckets}
        for key in dict.fromkeys([*counts, *held]):
            if (count := counts.get(key or "", 0)) != held.get(key, 0):
                described = counted(held.get(key, 0), "description")
                yield error(f"{where}{key} has a count of {count}, and {described}.")


def check_history_is_backed(census: UpstreamCensus) -> Iterator[Finding]:
    """For a file with no event log beside it, which would have them."""
    bare = (each for each in census.history[:-1] if not each.has("descriptions"))
    if iterations := dict.fromkeys(each.whole("iteration") for each in bare):
        yield warning(f"No descriptions back the history's counts of iteration {some(iterations)}.")


def check_cases(run: UpstreamRun) -> Iterator[Finding]:
    yield from _check_data(run)
    if not run.results:
        yield warning("The folder has no per-case results, so no score can be traced to a case.")
    for file in run.results:
        yield from _check_ids(run, file)
        yield from _check_scores(run, file)
    if run.census is not None:
        yield from _check_census_ids(run, run.census)
        yield from _check_census_scores(run, run.census)


def _ids(data: DataFile | None) -> set[str] | None:
    """None where there is no complete list to check an id against."""
    is_whole = data is not None and data.has_ids and not data.unreadable
    return {case.id for case in data.cases} if data and is_whole else None


def _check_data(run: UpstreamRun) -> Iterator[Finding]:
    files: list[DataFile | ResultFile] = [*run.data.values(), *run.results]
    for file in files:
        if file.unreadable:
            yield warning(f"{file.name}: line {some(file.unreadable)} is no JSON object.")
        if not file.has_ids:
            yield warning(f"{file.name} has rows with no id, so its ids cannot be checked.")
    for data in run.data.values():
        if twice := repeated(case.id for case in data.cases):
            yield error(f"{data.name} gives one id to more than one case: {some(twice)}.")
    if not run.data:
        yield warning("The folder has no data files, so ids cannot be checked against cases.")
    if run.config.text("split_mode") == "all_rows" or (run.data and "test" not in run.data):
        yield WeakResult(
            "warning", "There is no held-out split: every score is of cases that the changes saw."
        )
    if shared := (_ids(run.data.get("val")) or set()) & (_ids(run.data.get("test")) or set()):
        yield error(
            f"Cases are in both the validation and the held-out split: {some(sorted(shared))}."
        )


def _check_ids(run: UpstreamRun, file: ResultFile) -> Iterator[Finding]:
    if not file.has_ids:
        return
    if twice := repeated((each.id, each.rep) for each in file.results):
        yield error(f"{file.name} scores a case twice in one pass: {some(c for c, _ in twice)}.")
    lists = [_ids(data) for data in run.data.values()]
    is_covered = "all" in run.data or {"val", "test"} <= set(run.data)
    if is_covered and None not in lists and file.split != "select":
        known = {case for ids in lists for case in ids or ()}
        if unknown := dict.fromkeys(each.id for each in file.results if each.id not in known):
            yield error(f"{file.name} has results of cases in no data file: {some(unknown)}.")


def _check_scores(run: UpstreamRun, file: ResultFile) -> Iterator[Finding]:
    mean, rounding = file.mean(), run.rounding
    if not rounding.is_exact and (odd := [s for s in file.scores if not 0 <= s <= 1]):
        yield warning(f"{file.name} has scores outside 0 to 1: {some(odd)}.")
    if mean is None:
        yield warning(f"{file.name} holds no score.")
        return
    iteration = run.iteration_of(file)
    stated = next((each for each in run.rows if each.row.iteration == iteration), None)
    if file.split in ("test", "select"):
        yield from _check_test_scores(run, file, mean)
    elif iteration is None and run.rows:
        facts = f"{file.name} averages {mean:.4g}, and its scores match no iteration's."
        yield error(facts) if rounding.is_exact else warning(f"{facts} It is not used as evidence.")
    elif stated is not None and not file.has_reps and stated.distribution.has("values"):
        values, scores = sorted(stated.distribution.numbers("values")), sorted(file.scores)
        if len(values) != len(scores) or not all(map(rounding.agrees, values, scores)):
            facts = f"{file.name} does not hold the per-case scores of iteration {iteration}."
            yield (
                warning(facts) if file.iteration is None and not rounding.is_exact else error(facts)
            )
    elif stated is not None and not stated.row.run_means:
        score = stated.row.after_score
        if score is not None and not rounding.agrees(score, mean):
            yield warning(
                f"{file.name} averages {mean:.4g}, and iteration {iteration} scored {score:.4g}: "
                "that score is not checkable from these rows."
            )


def _check_test_scores(run: UpstreamRun, file: ResultFile, mean: float) -> Iterator[Finding]:
    test = run.config.child("final_result").child("test")
    stated = [test.number("baseline_score"), test.number("best_score")]
    blocks = (each.on_split(file.split or "test") for each in run.rows)
    stated += [block.after_score for block in blocks if block]
    if not any(score is not None and run.rounding.agrees(score, mean) for score in stated):
        which = "held-out" if file.split == "test" else "validation"
        yield warning(f"{file.name} holds {which} cases; no file states their {mean:.4g}.")


def _check_census_ids(run: UpstreamRun, census: UpstreamCensus) -> Iterator[Finding]:
    cited = [each.id for each in census.descriptions or [] if each.id]
    cited += [case for bucket in census.buckets for case in bucket.members]
    val, test = _ids(run.val_data), _ids(run.data.get("test")) or set()
    if leaked := dict.fromkeys(case for case in cited if case in test):
        yield error(f"The census cites held-out cases: {some(leaked)}.")
    if val is None:
        return
    if unknown := dict.fromkeys(case for case in cited if case not in val and case not in test):
        yield error(f"The census cites ids that are no validation case: {some(unknown)}.")
    if census.failing_total is not None and census.failing_total > len(val):
        yield error(f"failing_total is {census.failing_total}, of {len(val)} validation cases.")


def _check_census_scores(run: UpstreamRun, census: UpstreamCensus) -> Iterator[Finding]:
    """Against the version that the census is of, as far as the folder still has its results."""
    iteration, objective = run.census_iteration, run.objective
    file = next((each for each in run.results if run.iteration_of(each) == iteration), None)
    stated = next((each for each in run.rows if each.row.iteration == iteration), None)
    values = stated.distribution.numbers("values") if stated else []
    if file is not None and not file.has_reps:
        values = file.scores
        if file.has_ids:
            yield from _check_described(run, census, file)
    elif census.descriptions:
        yield warning("The results that the census describes are not in the folder.")
    failing = sum(map(objective.fails, values))
    # Ours also counts crashes, which have no score. Upstream leaves the threshold open.
    crashes = stated.row.errors if stated else 0
    total = census.failing_total
    if values and total is not None and not failing <= total <= failing + crashes:
        finding = error if total > len(values) + crashes else warning
        yield finding(
            f"failing_total is {total}, but {failing} of the {len(values)} scores of iteration "
            f"{iteration} fall short of {objective.pass_at:g}."
        )


def _check_described(
    run: UpstreamRun, census: UpstreamCensus, file: ResultFile
) -> Iterator[Finding]:
    scores = {each.id: each.score for each in file.results}
    described = [each for each in census.descriptions or [] if each.id and each.score is not None]
    if absent := [each.id for each in described if each.id not in scores]:
        yield error(f"The census describes cases with no result in {file.name}: {some(absent)}.")
    differing = [
        each.id
        for each in described
        if (score := scores.get(each.id or "")) is not None
        and not run.rounding.agrees(each.score or 0.0, score)
    ]
    if differing:
        # Matching scores alone do not prove that the file is of the version that was described.
        is_sure = file.iteration is not None or (len(run.rows) <= 1 and not run.result)
        facts = f"The census and {file.name} give different scores for {some(differing)}."
        yield error(facts) if is_sure and not run.rounding.is_exact else warning(facts)
