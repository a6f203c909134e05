"""Bounds on further metrics, and on latency, that a kept change must respect."""

from collections.abc import Sequence
from statistics import fmean

from llmobs_tui.engine.config.experiment import Guardrail
from llmobs_tui.engine.runs.evaluation import Pass
from llmobs_tui.engine.runs.results import GuardrailResult


def measure_guardrails(
    guardrails: Sequence[Guardrail], passes: list[Pass]
) -> list[GuardrailResult]:
    return [_measure(guardrail, passes) for guardrail in guardrails]


def breach_in_words(result: GuardrailResult) -> str:
    if result.value is None:
        return f"the guardrail {result.name} could not be measured"
    too_low = result.min is not None and result.value < result.min
    bound = f"below its min of {result.min:g}" if too_low else f"above its max of {result.max:g}"
    return f"the guardrail {result.name} is {result.value:.4g}, {bound}"


def _measure(guardrail: Guardrail, passes: list[Pass]) -> GuardrailResult:
    values = [
        value
        for each in passes
        for value in (
            each.seconds if guardrail.latency else each.guardrails.get(guardrail.name, ())
        )
    ]
    mean = fmean(values) if values else None
    holds = (
        mean is not None
        and (guardrail.min is None or mean >= guardrail.min)
        and (guardrail.max is None or mean <= guardrail.max)
    )
    return GuardrailResult(
        name=guardrail.name, value=mean, min=guardrail.min, max=guardrail.max, holds=holds
    )
