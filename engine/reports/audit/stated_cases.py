"""Data files and per-case results, and the ids and scores that other files take from them."""

from collections.abc import Iterator

from llmobs_tui.engine.core.results import Finding, error, some, warning
from llmobs_tui.engine.reports.upstream.cases import DataFile, ResultFile
from llmobs_tui.engine.reports.upstream.census import StatedCensus
from llmobs_tui.engine.reports.upstream.documents import repeated
from llmobs_tui.engine.reports.upstream.run import StatedRun


def check_cases(run: StatedRun) -> Iterator[Finding]:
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
    """None where there is no complete list to hold an id against."""
    is_whole = data is not None and data.has_ids and not data.unreadable
    return {case.id for case in data.cases} if data and is_whole else None


def _check_data(run: StatedRun) -> Iterator[Finding]:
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
        yield warning("There is no test split: every score is of cases that the changes saw.")
    if shared := (_ids(run.data.get("val")) or set()) & (_ids(run.data.get("test")) or set()):
        yield error(f"Cases are in both the validation and the test split: {some(sorted(shared))}.")


def _check_ids(run: StatedRun, file: ResultFile) -> Iterator[Finding]:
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


def _check_scores(run: StatedRun, file: ResultFile) -> Iterator[Finding]:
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


def _check_test_scores(run: StatedRun, file: ResultFile, mean: float) -> Iterator[Finding]:
    test = run.config.child("final_result").child("test")
    stated = [test.number("baseline_score"), test.number("best_score")]
    blocks = (each.on_split(file.split or "test") for each in run.rows)
    stated += [block.after_score for block in blocks if block]
    if not any(score is not None and run.rounding.agrees(score, mean) for score in stated):
        yield warning(f"{file.name} holds {file.split} cases; no file states their {mean:.4g}.")


def _check_census_ids(run: StatedRun, census: StatedCensus) -> Iterator[Finding]:
    cited = [each.id for each in census.descriptions or [] if each.id]
    cited += [case for bucket in census.buckets for case in bucket.members]
    val, test = _ids(run.val_data), _ids(run.data.get("test")) or set()
    if leaked := dict.fromkeys(case for case in cited if case in test):
        yield error(f"The census cites test cases: {some(leaked)}.")
    if val is None:
        return
    if unknown := dict.fromkeys(case for case in cited if case not in val and case not in test):
        yield error(f"The census cites ids that are no validation case: {some(unknown)}.")
    if census.failing_total is not None and census.failing_total > len(val):
        yield error(f"failing_total is {census.failing_total}, of {len(val)} validation cases.")


def _check_census_scores(run: StatedRun, census: StatedCensus) -> Iterator[Finding]:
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


def _check_described(run: StatedRun, census: StatedCensus, file: ResultFile) -> Iterator[Finding]:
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
