"""`llmobs-tui doctor`."""

from pathlib import Path

import click

from llmobs_tui.engine.core.config.loading import Experiment, load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.doctor import diagnose
from llmobs_tui.tui.cli.download import fetch_embedded_models
from llmobs_tui.tui.cli.output import Exit, output_options, print_json, print_text


@click.command(epilog="Example: llmobs-tui doctor")
@click.argument(
    "config_path", metavar="[CONFIG]", default="experiment.toml", type=click.Path(path_type=Path)
)
@output_options
def doctor(config_path: Path, headless: bool, as_json: bool) -> Exit:
    """Check config, data, app, model and Datadog access, and say what a run will cost in calls.

    It runs one case end to end, and makes one small call to each service.
    """
    experiment = _load(config_path)
    fetch_embedded_models(experiment.config)
    found = diagnose(experiment)
    estimate = found.estimate
    if as_json:
        print_json(
            {
                "ok": found.ok,
                "checks": [check.model_dump() for check in found.checks],
                "estimate": estimate and {"calls": estimate.total, "by_role": estimate.by_role},
                "calls_made": found.calls_made,
            }
        )
    else:
        for check in found.checks:
            message = check.message.replace("\n", "\n" + " " * 18)
            print_text(f"{check.level:8}{check.name:10}{message}")
        if estimate:
            print_text(
                f"\nA run of every iteration will make {estimate}. Retries and noisy scores add "
                f"to that. This check made {counted(found.calls_made, 'call')}."
            )
    return Exit.DONE if found.ok else Exit.FELL_SHORT


def _load(path: Path) -> Experiment:
    try:
        return load_experiment(path)
    except InputError as for_a_run:
        try:
            load_experiment(path, searches=False)
        except InputError:
            raise for_a_run from None
        raise InputError(
            f"{for_a_run.message} `doctor` checks a run. For `llmobs-tui eval` this config is "
            "enough, and that checks it before it spends."
        ) from None
