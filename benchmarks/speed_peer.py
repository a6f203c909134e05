"""Runs in the peers' environment: `speed_peer.py TOOL APP CALLS`, in a scratch folder.

Each tool scores by exact match, 64 calls at a time, with its progress display off.
"""

import sys

import speed_app

CONCURRENCY = 64


def pydantic_evals(app, inputs):
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import EqualsExpected

    cases = [Case(inputs=text, expected_output="ok") for text in inputs]
    dataset = Dataset(name="speed", cases=cases, evaluators=[EqualsExpected()])
    report = dataset.evaluate_sync(app, max_concurrency=CONCURRENCY, progress=False)
    assert len(report.cases) == len(inputs)


def inspect_ai(app, inputs):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput
    from inspect_ai.scorer import exact
    from inspect_ai.solver import solver

    @solver
    def call_app():
        async def solve(state, generate):
            state.output = ModelOutput.from_content("app", await app(state.input_text))
            return state

        return solve

    samples = [Sample(input=text, target="ok") for text in inputs]
    task = Task(dataset=samples, solver=call_app(), scorer=exact())
    (log,) = eval(task, model="mockllm/model", max_samples=CONCURRENCY, display="none")
    assert log.status == "success"


def gepa(app, inputs):
    """Scores only its starting candidate, and so never calls its proposer."""
    from gepa.optimize_anything import EngineConfig, GEPAConfig, ReflectionConfig, optimize_anything

    def evaluate(candidate, example):
        return float(without_a_loop(app, example) == "ok")

    def never(prompt):
        raise AssertionError("The budget leaves no room for a proposal.")

    engine = EngineConfig(max_metric_calls=len(inputs), parallel=True, max_workers=CONCURRENCY)
    config = GEPAConfig(engine=engine, reflection=ReflectionConfig(reflection_lm=never))
    optimize_anything({"text": "x"}, evaluator=evaluate, dataset=inputs, config=config)


def without_a_loop(app, text):
    """GEPA calls plain functions on threads, and should not be charged for an event loop."""
    return speed_app.slow_on_a_thread(text) if app is speed_app.slow else "ok"


if __name__ == "__main__":
    tool, app, calls = sys.argv[1:]
    run = {"pydantic-evals": pydantic_evals, "inspect-ai": inspect_ai, "gepa": gepa}[tool]
    run(getattr(speed_app, app), [f"case {number}" for number in range(int(calls))])
