from datetime import UTC

from hypothesis import given
from hypothesis import strategies as st

from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import distribution_of
from llmobs_tui.engine.datadog.reporter import tags_of
from tests.engine.datadog.rig import row
from tests.fakes.datadog.account import normalised

numbers = st.floats(allow_nan=False, allow_infinity=False)
times = st.datetimes(timezones=st.just(UTC)).map(lambda moment: moment.isoformat())
rows = st.builds(
    IterationRow,
    iteration=st.integers(0, 50),
    decision=st.sampled_from(["baseline", "kept", "discarded", "no_change"]),
    basis=st.sampled_from(
        ["baseline", "significant", "within_noise", "regression", "audit_failed"]
    ),
    sha=st.text("0123456789abcdef", min_size=40, max_size=40),
    time_start=times,
    time_end=times,
    delta=numbers,
    t_stat=st.none() | numbers,
    significant=st.booleans(),
    score_distribution=st.lists(numbers, max_size=6).map(distribution_of),
)
TIMES = {"time_start": "2026-09-21T14:15:00.000Z", "time_end": "2026-09-21T14:20:55.250Z"}


@given(rows)
def test_normalisation_changes_no_tag(any_row):
    tags = tags_of(any_row, any_row.sha)
    assert [normalised(tag) for tag in tags] == tags


def test_normalisation_would_change_the_obvious_spellings():
    assert normalised("delta:+0.0625") == "delta:_0.0625"
    assert normalised("time:2026-09-21T14:15:00Z") == "time:2026-09-21t14:15:00z"


def test_a_discarded_iteration_has_every_tag():
    worse = row(2, "discarded", "regression", delta=-0.125, t_stat=None, significant=True, **TIMES)
    assert tags_of(worse, worse.sha) == [
        "iteration:2",
        f"git.commit.sha:{'2' * 40}",
        "decision:discarded",
        "basis:regression",
        "split:val",
        "delta_vs_best:0.1250",
        "delta_sign:neg",
        "t_stat:null",
        "significant:true",
        "time_start_ms:1790000100000",
        "time_end_ms:1790000455250",
        "dist_n:4",
        "dist_zero:1",
        "dist_perfect:1",
        "dist_min:0.0000",
        "dist_q1:0.0000",
        "dist_median:0.2000",
        "dist_q3:0.6000",
        "dist_max:1.0000",
    ]


def test_an_equal_score_has_the_sign_zero():
    assert "delta_sign:zero" in tags_of(row(1, "discarded", "within_noise", delta=0.0), None)


def test_a_huge_score_still_fits_a_tag():
    tags = tags_of(row(0, score_distribution=distribution_of([-1e300])), None)
    assert "dist_min:-1.0000e300" in tags
