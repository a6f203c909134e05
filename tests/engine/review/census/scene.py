"""Ten cases that want `a` or `b` by turns, and a taker for them."""

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import CensusConfig
from llmobs_tui.engine.review.census import CensusTaker

CASES = [Case(f"c{n}", f"question {n}", "ab"[n % 2]) for n in range(10)]


def evaluate(rig, failing, iteration=0, changed=(), **more):
    results = {case.id: (case.expected, 1) for case in CASES}
    results |= {f"c{n}": (f"wrong {n}", 0) for n in failing}
    results |= {f"c{n}": (f"otherwise wrong {n}", 0) for n in changed}
    return rig.evaluate(results, iteration, **more)


def taker_of(rig, max_described=200, seed=0, concurrency=4):
    census = CensusConfig(max_described=max_described)
    return CensusTaker(
        rig.journal, rig.models, rig.meter, census, concurrency=concurrency, seed=seed
    )


def take(rig, failing, iteration=0, changed=(), **settings):
    taker = taker_of(rig, **settings)
    rig.run(taker.take(iteration, evaluate(rig, failing, iteration, changed), 0))
    return taker


def members(rig):
    return {bucket.tag: bucket.members for bucket in rig.journal.view.census().buckets}
