"""`llmobs-tui init`."""

from pathlib import Path

import click

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.config.loading import CONFIG_NAME
from llmobs_tui.engine.config.template import render_config, toml_value
from llmobs_tui.engine.jobs.suggest import likely_data_files, suggest_settings
from llmobs_tui.tui.cli.output import say


@click.command(epilog="Example: llmobs-tui init")
def init() -> None:
    """Write a commented experiment.toml here.

    The data file, its columns, the interpreter, .env and ignored folders are suggested from what
    this folder holds. Required keys are left blank for you. An existing file is never replaced.
    """
    folder = Path.cwd()
    values = suggest_settings(folder)
    try:
        with (folder / CONFIG_NAME).open("x", encoding="utf-8", errors="replace") as file:
            file.write(render_config(values))
    except FileExistsError:
        raise InputError(f"{CONFIG_NAME} already exists. Edit it, or move it away.") from None
    say(f"Wrote {CONFIG_NAME}.")
    for name, value in values.items():
        is_table = isinstance(value, dict)
        for key, each in (value if is_table else {name: value}).items():
            say(f"  Suggested: {f'[{name}] ' if is_table else ''}{key} = {toml_value(each)}")
    blank = "goal, evaluators, files_to_optimize"
    if "local_dataset_path" not in values:
        blank += ", local_dataset_path"
        if files := likely_data_files(folder):
            say(f"  Any of these could hold the cases: {', '.join(files)}")
    say(f"Fill in {blank}, [app] and [model], then run `llmobs-tui doctor`.")
