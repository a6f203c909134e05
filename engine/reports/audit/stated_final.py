"""The final result and the noise calibration of config.json, against the rows."""

from collections.abc import Iterator

from llmobs_tui.engine.core.results import FinalResult, Finding, error, warning
from llmobs_tui.engine.core.stats import ALPHA
from llmobs_tui.engine.reports.audit.stated_numbers import check_passes
from llmobs_tui.engine.reports.upstream.generations import Generation
from llmobs_tui.engine.reports.upstream.rows import calibration_of
from llmobs_tui.engine.reports.upstream.run import StatedRun


def check_final(run: StatedRun) -> Iterator[Finding]:
    yield from _check_calibration(run)
    if run.final is None:
        yield warning("The run records no final result: it is unfinished, or stopped early.")
        return
    yield from _check_best(run, run.final)
    yield from _check_held_out(run, run.final)
    recorded = {each.row.iteration for each in run.rows} - {0}
    stated = run.final.iterations_run
    if stated is not None and stated < len(recorded):
        yield error(f"final_result.iterations_run is {stated}, but {len(recorded)} have rows.")
    elif stated is not None and stated > len(recorded):
        yield warning(f"final_result.iterations_run is {stated}; only {len(recorded)} have rows.")


def _check_calibration(run: StatedRun) -> Iterator[Finding]:
    calibration = calibration_of(run.config)
    spread = calibration.number("baseline_stdev", "baseline_stdev_val")
    # The score is left out: where more passes were wanted, these may be the pilot's alone.
    is_pilot = calibration.whole("runs_pilot") != calibration.whole("runs_final")
    baseline = next((each.row for each in run.rows if each.row.iteration == 0), None)
    is_regraded = (run.config.whole("grader_version") or 1) > 1
    score = baseline.after_score if baseline and not (is_pilot or is_regraded) else None
    means = calibration.numbers("run_means")
    for finding in check_passes("The baseline's calibration", means, score, spread, run.rounding):
        yield warning(finding.message) if is_pilot else finding
    stated, inner = run.config.number("min_delta"), calibration.number("min_delta")
    if inner is not None:
        yield from run.rounding.compare(
            "min_delta", stated, inner, "noise_calibration gives", [inner]
        )


def _check_best(run: StatedRun, final: FinalResult) -> Iterator[Finding]:
    rows = {each.row.iteration: each.row for each in run.rows if each.is_measured}
    kept = [row.iteration for row in rows.values() if row.decision == "kept"]
    number = final.best_iteration
    if number is not None and number != 0 and number in rows and number not in kept:
        yield error(f"final_result names iteration {number} as best, which was not kept.")
    elif number and kept and number < max(kept):
        yield error(
            f"final_result names iteration {number} as best, but {max(kept)} was kept later."
        )
    elif number and number not in rows:
        yield warning(f"final_result names iteration {number} as best, which has no scored row.")
    # When the baseline wins the held-out test, either row may be given as the best.
    last = rows.get(max(kept, default=0))
    named = rows.get(number) if number is not None else last
    candidates = {
        "baseline_score": [rows.get(0)],
        "best_score": [named] if final.best_sha else [named, last, rows.get(0)],
    }
    wrong = []
    for key, sources in candidates.items():
        stated = getattr(final, key)
        scores = [row.after_score for row in sources if row and row.after_score is not None]
        if stated is None or not scores:
            continue
        if not any(run.rounding.agrees(stated, score, [score]) for score in scores):
            wrong.append(f"final_result.{key} is {stated:.6g}, but its row has {scores[0]:.6g}.")
    may_be_others = len(wrong) == len(candidates) or any(
        each.row.basis in ("promoted", "regraded") for each in run.rows
    )
    for facts in wrong:
        if may_be_others and not run.rounding.is_exact:
            yield warning(f"{facts} It may be from the test split, or from a later measurement.")
        else:
            yield error(facts)
    # Either may be abbreviated.
    if named and named.sha and final.best_sha and named.sha[:7] != final.best_sha[:7]:
        yield warning(f"final_result.best_sha is not the commit of iteration {named.iteration}.")


def _check_held_out(run: StatedRun, final: FinalResult) -> Iterator[Finding]:
    fields = run.config.child("final_result")
    for split in ("val", "test", "held_out"):
        block = fields.child(split)
        before, after = (
            block.number("baseline_score", "baseline"),
            block.number("best_score", "best"),
        )
        if before is not None and after is not None:
            yield from run.rounding.compare(
                f"final_result.{split}.delta",
                block.number("delta"),
                after - before,
                "its two scores give",
                [before, after],
            )
    test = final.grounds
    if test is None and run.generation is not Generation.OURS:
        yield warning("final_result gives no held-out interval, so no gain in it is confirmed.")
    gains = test is not None and run.objective.improves(test.delta)
    is_clear = gains and test is not None and test.p_value < ALPHA
    if (final.verdict == "improved" and not is_clear) or (
        final.verdict == "inconclusive" and not gains
    ):
        yield error(
            f"The verdict is {final.verdict}, which final_result.held_out does not bear out."
        )
    recommends = fields.text("merge_recommendation") == "merge"
    if recommends and test is not None and (not gains or test.ci95[0] < 0 < test.ci95[1]):
        yield error("final_result recommends a merge, but its interval is not clear of 0.")
