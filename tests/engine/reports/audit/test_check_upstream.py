import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.reports.upstream.run import Generation, read_upstream_run
from tests.engine.reports.audit import samples
from tests.engine.reports.audit.samples import messages, put, rows_of, without, write

GENERATIONS = [each for each in Generation if each is not Generation.OURS]
SAMPLES = {
    Generation.FIRST_DRAFT: samples.first_draft,
    Generation.NOISE_BAND: samples.pr_76,
    Generation.T_TEST: samples.pr_78,
    Generation.SIGNIFICANCE: samples.pr_83,
    Generation.DISTRIBUTIONS: samples.pr_84,
    Generation.DOMAIN_NOTES: samples.pr_87,
    Generation.INTERMEDIATE: samples.intermediate,
    Generation.NEWEST: samples.newest,
}
ROW = "config.json/iteration_results"
FINAL = "config.json/final_result"


def sample_of(generation):
    return SAMPLES[generation]()


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda each: each.name)
def test_each_generation_is_known_and_has_no_errors(tmp_path, generation):
    folder = write(tmp_path, sample_of(generation))
    assert read_upstream_run(folder).generation is generation
    assert not messages(check_run(folder), "error")


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (f"{ROW}/1/delta", 0.42, "Iteration 1: delta is 0.42"),
        (f"{ROW}/1/after_score", 0.9, "Iteration 2 starts from a score of 0.8333"),
        (f"{ROW}/1/se_diff", 0.02, "the standard deviations give 0.0453"),
        (f"{ROW}/1/t_stat", 3.0, "t_stat is 3"),
        (f"{ROW}/1/significant", False, "labelled not significant"),
        (f"{ROW}/1/basis", "within_noise", "has the basis within_noise"),
        (f"{ROW}/1/basis", "audit_failed", "is kept, but its basis is audit_failed"),
        (f"{ROW}/1/decision", "discarded", "Iteration 1 is discarded, but its score moved by +0.3"),
        (f"{ROW}/2/decision", "kept", "Iteration 2 is kept, but its score moved by -0.1667"),
        (f"{ROW}/2/is_best", True, "is_best is true"),
        (f"{ROW}/2/best_score", 0.6667, "best_score is 0.6667"),
        (f"{ROW}/2/iteration", 1, "more than one row for iteration 1"),
        (f"{ROW}/1/run_means", [0.5, 0.5, 0.5], "its run means give 0.5"),
        (f"{ROW}/1/score_distribution/perfect", 6, "perfect is 6, but its values give 5"),
        (f"{ROW}/1/score_distribution/n", 7, "n is 7"),
        (f"{ROW}/1/score_distribution/median", 0.4, "median is 0.4"),
        (f"{FINAL}/best_score", 0.9, "final_result.best_score is 0.9"),
        (f"{FINAL}/best_iteration", 2, "iteration 2 as best, which was not kept"),
        (f"{FINAL}/iterations_run", 1, "iterations_run is 1, but 2 have rows"),
        (f"{FINAL}/noise_calibration/baseline_stdev", 0.2, "stdev is 0.2"),
        ("result.json/after_score", 0.9, "result.json: delta is -0.1667"),
        ("census.json/descriptions/0/id", "h-1", "cites held-out cases: h-1"),
        ("census.json/descriptions/0/id", "v-99", "no validation case: v-99"),
        ("census.json/failing_total", 7, "of 6 validation cases"),
        ("data.test.jsonl/0/id", "v-1", "both the validation and the held-out split: v-1"),
        ("data.val.jsonl/0/id", "v-2", "one id to more than one case: v-2"),
        ("eval_results.jsonl/0/id", "v-2", "scores a case twice in one pass: v-2"),
        ("eval_results.jsonl/0/id", "x-1", "cases in no data file: x-1"),
    ],
)
def test_a_contradiction_is_an_error(tmp_path, path, value, said):
    findings = check_run(write(tmp_path, put(samples.pr_87(), path, value)))
    assert said in messages(findings, "error")


def small_gain(generation, decision):
    """A gain of 0.03 with a t of 0.7, inside a noise band of 0.05."""
    sample = without(sample_of(generation), "result.json", "final_result", "score_distribution")
    row = {"iteration": 1, "decision": decision, "before_score": 0.4444, "after_score": 0.4744}
    if generation >= Generation.NOISE_BAND:
        row |= {"after_stdev": 0.05}
    if generation >= Generation.T_TEST:
        row |= {"best_stdev": 0.05, "t_stat": 0.73}
    if generation >= Generation.SIGNIFICANCE:
        row |= {"basis": "within_noise"}
    rows_of(sample)[1:] = [row]
    return sample


@pytest.mark.parametrize(
    ("generation", "right", "wrong"),
    [
        (Generation.FIRST_DRAFT, "kept", "discarded"),
        (Generation.NOISE_BAND, "discarded", "kept"),
        (Generation.T_TEST, "discarded", "kept"),
        (Generation.SIGNIFICANCE, "kept", "discarded"),
        (Generation.DOMAIN_NOTES, "kept", "discarded"),
    ],
)
def test_a_run_is_held_to_its_own_keep_rule(tmp_path, generation, right, wrong):
    assert not messages(check_run(write(tmp_path, small_gain(generation, right))), "error")
    errors = messages(check_run(write(tmp_path, small_gain(generation, wrong))), "error")
    assert f"Iteration 1 is {wrong}, but" in errors


def test_the_newest_generation_must_gain_on_both_splits(tmp_path):
    sample = samples.newest()
    rows_of(sample)[1]["test"] |= {"after": 0.0, "delta": 0.0}
    assert "only a rise on both splits" in messages(check_run(write(tmp_path, sample)), "error")


def test_a_gain_may_be_discarded_by_the_audit(tmp_path):
    sample = put(small_gain(Generation.DOMAIN_NOTES, "discarded"), f"{ROW}/1/basis", "audit_failed")
    assert not messages(check_run(write(tmp_path, sample)), "error")
    findings = check_run(write(tmp_path, without(sample, "basis")))
    assert "discarded with no basis given" in messages(findings, "warning")
    assert not messages(findings, "error")


def test_the_direction_is_read_from_the_words(tmp_path):
    sample = put(
        small_gain(Generation.DOMAIN_NOTES, "kept"), "config.json/goal", "Minimise toxicity"
    )
    assert "when the score falls" in messages(check_run(write(tmp_path, sample)), "error")
    put(sample, "config.json/evaluators", "1 if harmless. Higher is better.")
    assert not messages(check_run(write(tmp_path, sample)), "error")


def moved_baseline(sample):
    config = sample["config.json"]
    baseline = config["iteration_results"].pop(0)
    config["baseline_score"] = baseline["score"]
    config["baseline_distribution"] = baseline["score_distribution"]
    config["noise_calibration"] = config["final_result"]["noise_calibration"]
    config["final_result"] = None
    sample["result.json"] = config["iteration_results"][-1]


def corpus_metric(sample):
    rows_of(sample)[2] |= {"after_score": 0.58, "delta": -0.2533}
    del sample["result.json"]


def stale_files(sample):
    sample["eval_results.jsonl"] = samples.results(0)
    sample["eval_results.iter1.jsonl"] = samples.results(1)
    sample["result.json"] |= {"after_score": 0.5, "delta": -0.3333}


def erased_row(sample):
    rows_of(sample)[2]["iteration"] = 4
    put(sample, f"{FINAL}/iterations_run", 4)


def results_of_the_test(sample):
    sample["eval_results.jsonl"] = [{"id": case, "score": 1} for case in samples.TEST_TICKETS]


def no_split(sample):
    del sample["data.val.jsonl"], sample["data.test.jsonl"]


def no_data(sample):
    no_split(sample)
    del sample["data.jsonl"]


def final_scores_of_the_test(sample):
    sample["config.json"]["final_result"] |= {"baseline_score": 0.5, "best_score": 1.0}


def no_change(sample):
    rows_of(sample).append({"iteration": 3, "decision": "no_change", "score": 0.83})
    put(sample, f"{FINAL}/iterations_run", 3)


@pytest.mark.parametrize(
    ("drift", "said"),
    [
        (moved_baseline, "no final result"),
        (corpus_metric, "not checkable from rows"),
        (stale_files, "result.json gives a score of 0.5"),
        (erased_row, "lacks the row before iteration 4"),
        (results_of_the_test, "holds held-out cases"),
        (no_split, "no held-out split"),
        (no_data, "no data files"),
        (final_scores_of_the_test, "may be from the held-out split"),
        (no_change, "thin evidence: a gain worth about 2 cases of 6"),
        (lambda sample: put(sample, f"{FINAL}/best_sha", "d" * 40), "best_sha is not the commit"),
        (lambda sample: put(sample, f"{ROW}/0/score_distribution/median", 0.5), "nearest rank"),
        (lambda sample: put(sample, f"{ROW}/1/time_end", "soon"), "times that cannot be read"),
    ],
)
def test_drift_is_a_warning_and_no_error(tmp_path, drift, said):
    sample = samples.pr_87()
    drift(sample)
    findings = check_run(write(tmp_path, sample))
    assert said in messages(findings, "warning")
    assert not messages(findings, "error")


def test_a_last_pass_within_the_baselines_noise_is_no_finding(tmp_path):
    assert "Iteration 0" not in messages(check_run(write(tmp_path, samples.pr_87())), "warning")


def test_numbers_rounded_to_two_places_still_agree(tmp_path):
    def rounded(value):
        if isinstance(value, dict):
            return {key: rounded(each) for key, each in value.items()}
        if isinstance(value, list):
            return [rounded(each) for each in value]
        return round(value, 2) if isinstance(value, float) else value

    sample = samples.pr_87()
    sample["config.json"] = rounded(sample["config.json"])
    assert not messages(check_run(write(tmp_path, sample)), "error")


def test_the_census_is_held_against_the_baselines_results(tmp_path):
    sample = samples.pr_87() | {"eval_results.iter0.jsonl": samples.results(0)}
    del sample["eval_results.jsonl"]
    put(sample, "census.json/descriptions/0/score", 0.5)
    errors = messages(check_run(write(tmp_path, sample)), "error")
    assert "give different scores for v-3" in errors


def paths_in(value, path=""):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if "/" not in str(key):
                yield from filter(None, [path and f"{path}{key}"])
                yield from paths_in(value[key], f"{path}{key}/")


ODD_VALUES = [None, True, -1, 0, 2.5, 10**400, 1e300, "", "x", [], [[]], [1, "a"], {}, {"id": {}}]


@given(st.sampled_from(GENERATIONS), st.randoms(use_true_random=False))
def test_values_of_any_type_give_findings_or_a_clear_refusal(tmp_path_factory, generation, random):
    sample = sample_of(generation)
    for _ in range(6):
        put(sample, random.choice(list(paths_in(sample))), random.choice(ODD_VALUES))
        sample = without(sample)  # a copy, so that the odd values stay as they are
    try:
        assert check_run(write(tmp_path_factory.mktemp("odd"), sample))
    except InputError as refusal:
        assert "census.json is no census" in refusal.message
