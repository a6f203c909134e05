"""A decision against its scores, by the keep rule of the generation that made it."""

from collections.abc import Iterator
from dataclasses import dataclass

from llmobs_tui.engine.audit.check_arithmetic import delta_of, exceeds, is_significant
from llmobs_tui.engine.audit.findings import Finding, error, warning
from llmobs_tui.engine.audit.generations import Generation
from llmobs_tui.engine.audit.rounding import Rounding
from llmobs_tui.engine.audit.stated_rows import StatedRow
from llmobs_tui.engine.runs.results import IterationRow
from llmobs_tui.engine.stats.objective import Objective
from llmobs_tui.engine.values import counted

# Each of these rules a change out, whatever its score.
_VETOES = {"audit_failed", "overfit", "unreplicated", "guardrail_regression", "memorized"}
_FEW_CASES = 30
_FEW_MOVED = 2


@dataclass(frozen=True)
class KeepRule:
    generation: Generation
    objective: Objective
    rounding: Rounding

    def check(self, name: str, stated: StatedRow, row: IterationRow) -> Iterator[Finding]:
        """`row` is the stated one, with its gaps filled from the rest of the run."""
        if row.decision in ("baseline", "no_change"):
            return
        if row.decision not in ("kept", "discarded"):
            yield warning(f"{name} has no decision that can be checked ({row.decision}).")
            return
        kept = row.decision == "kept"
        if row.is_best is not None and row.is_best != kept:
            yield error(f"{name} is {row.decision}, but is_best is {str(row.is_best).lower()}.")
        if kept and row.basis in {*_VETOES, "regression", "no_change"}:
            yield error(f"{name} is kept, but its basis is {row.basis}.")
        yield from self._check_keep(name, stated, row)
        # Ours labels by validation; the newest upstream, by the split that it leads with.
        headline = stated.on_split(stated.fields.text("headline_split") or "val")
        filled = {"runs": row.runs, "min_delta": row.min_delta}
        yield from self._check_label(name, headline.model_copy(update=filled) if headline else row)

    def _check_keep(self, name: str, stated: StatedRow, row: IterationRow) -> Iterator[Finding]:
        delta = row.paired.delta if row.paired else delta_of(row)
        if delta is None:
            if row.basis not in _VETOES:
                yield warning(f"{name} lacks the scores to check its decision against.")
            return
        earns, rule = self._earns_keep(stated, row, delta)
        facts = f"its score moved by {delta:+.4g}, and {self.generation.label} keeps {rule}"
        if earns is None:
            yield warning(f"{name} is {row.decision}, which its numbers cannot settle: {facts}.")
        elif row.decision == "kept" and not earns:
            yield error(f"{name} is kept, but {facts}.")
        elif row.decision == "discarded" and earns and not _is_vetoed(stated):
            if self._may_have_failed_audit(row):
                yield warning(f"{name} is discarded with no basis given, though {facts}.")
            else:
                yield error(f"{name} is discarded, but {facts}.")

    def _earns_keep(
        self, stated: StatedRow, row: IterationRow, delta: float
    ) -> tuple[bool | None, str]:
        improves, way = (
            self.objective.improves(delta),
            "rise" if self.objective.maximize else "fall",
        )
        if self.generation is Generation.PR_76:
            spreads = (row.after_stdev, row.best_stdev, row.min_delta)
            band = stated.fields.number("noise_band") or max(each or 0.0 for each in spreads)
            above = exceeds(self.objective.gain(delta), band, self.rounding)
            return improves and above, f"only a {way} beyond the noise band of {band:g}"
        if self.generation is Generation.PR_78:
            rule = f"only a {way} of at least min_delta with t of 2 or more"
            return improves and is_significant(row, self.rounding), rule
        others = [each for split in ("test", "select") if (each := stated.on_split(split))]
        if others and (other := delta_of(others[-1])) is not None:
            rule = f"only a {way} on both splits (the other moved by {other:+.4g})"
            return improves and self.objective.improves(other), rule
        return improves, f"a change when the score {way}s, and only then"

    def _may_have_failed_audit(self, row: IterationRow) -> bool:
        """Upstream need not write the basis down."""
        if self.generation >= Generation.PR_83:
            return row.basis is None
        return "audit" in row.reasoning.lower()

    def _check_label(self, name: str, row: IterationRow) -> Iterator[Finding]:
        if row.basis == "promoted":
            return
        derived = is_significant(row, self.rounding)
        if row.significant is not None and derived is not None and row.significant != derived:
            yield error(
                f"{name} is labelled {'' if row.significant else 'not '}significant, but its "
                "delta, min_delta and t_stat say otherwise."
            )
        significant = derived if row.significant is None else row.significant
        claims = {"significant": True, "regression": True, "within_noise": False}
        # Our basis also weighs the comparison by case, and is checked against the event log.
        if self.generation is Generation.OURS or significant is None:
            return
        if self.generation >= Generation.PR_83 and claims.get(row.basis or "") is (not significant):
            yield error(
                f"{name} has the basis {row.basis}, but is {'' if significant else 'not '}"
                "significant."
            )
        if row.decision == "kept" and significant:
            yield from _check_thin_evidence(name, row)


def _is_vetoed(stated: StatedRow) -> bool:
    passed = stated.fields.child("mechanism_audit").flag("passed")
    return stated.row.basis in _VETOES or passed is False


def _check_thin_evidence(name: str, row: IterationRow) -> Iterator[Finding]:
    moved = len(row.fixed) + len(row.broken) or round(abs(delta_of(row) or 0) * row.scored)
    if row.scored and (row.scored < _FEW_CASES or moved <= _FEW_MOVED):
        yield warning(
            f"{name} is labelled significant on thin evidence: a gain worth about "
            f"{counted(moved, 'case')} of {row.scored}."
        )
