from tests.engine.evaluation.talks import evaluated, logs

REPORTS_SOME = """
def run(messages):
    is_known = "customer 0" in messages[1]["content"]
    return {"output": "Hi"} | ({"cost_usd": 0.25, "input_tokens": 9} if is_known else {})
"""


def test_a_total_that_lacks_some_calls_is_not_given_as_the_total(tmp_path):
    done = evaluated(tmp_path, rows=logs(2), source=REPORTS_SOME, app={"returns": "record"})
    [variant] = done.result["variants"]
    assert (variant["cost_usd"], variant["tokens"]) == (None, None)
    assert (variant["priced_usd"], variant["calls_priced"], variant["calls"]) == (0.75, 1, 2)
