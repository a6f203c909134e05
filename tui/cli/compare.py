"""`llmobs-tui compare`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from llmobs_tui.tui.cli.output import Exit, output_options, print_json, print_text

if TYPE_CHECKING:
    from llmobs_tui.engine.jobs.compare import CommitComparison


@click.command(epilog="Example: llmobs-tui compare origin/main HEAD")
@click.argument("ref_a")
@click.argument("ref_b")
@click.option(
    "--config",
    "config_path",
    default="experiment.toml",
    show_default=True,
    type=click.Path(path_type=Path),
    help="The cases, app and scorer.",
)
@click.option(
    "--runs", default=3, show_default=True, type=click.IntRange(1, 20), help="Passes a commit."
)
@click.option("--val-only", is_flag=True, help="Leave the held-out cases unopened.")
@output_options
def compare(
    ref_a: str,
    ref_b: str,
    config_path: Path,
    runs: int,
    val_only: bool,
    headless: bool,
    as_json: bool,
) -> Exit:
    """Score two commits on the same cases. Exits 1 if REF_B is significantly worse."""
    from llmobs_tui.engine.config.loading import load_experiment
    from llmobs_tui.engine.jobs.compare import compare_commits
    from llmobs_tui.tui.cli.progress import HeadlessProgress

    experiment = load_experiment(config_path)
    with HeadlessProgress() as progress:
        result = compare_commits(
            experiment, (ref_a, ref_b), runs=runs, val_only=val_only, watcher=progress.update
        )
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        print_text(_in_words(result, ref_a, ref_b))
    return Exit.FELL_SHORT if result.regression else Exit.DONE


def _in_words(result: "CommitComparison", ref_a: str, ref_b: str) -> str:
    from llmobs_tui.engine.domain.wording import breach_in_words, cases_in_words, evidence_in_words

    lines = [
        f"{ref_a} ({result.sha_a[:10]}) scores {result.paired.baseline:.3f}, "
        f"and {ref_b} ({result.sha_b[:10]}) scores {result.paired.best:.3f}.",
        f"Difference by case: {evidence_in_words(result.paired)}",
        f"Fixed {cases_in_words(result.fixed)}; broke {cases_in_words(result.broken)}.",
    ]
    if result.newly_unscored:
        lines.append(
            f"New errors on {cases_in_words(result.newly_unscored)}. With each as the worst "
            f"score: {evidence_in_words(result.worst_case)}"
        )
    lines += [f"Warning: {breach_in_words(each)}." for each in result.guardrails if not each.holds]
    lines.append(f"Every output and score: {result.run_dir}")
    lines.append("Significant regression." if result.regression else "No significant regression.")
    return "\n".join(lines)
