"""The `llmobs-tui` command. A subcommand's module is imported only when it is called."""

import atexit
import gc
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import click

from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.tui.cli.output import Exit, opens_screen, print_json, say

# Each command's module and function, in the order of a user's way from logs to a gate.
COMMANDS = {
    "demo": "start:demo",
    "import": "logs:import_logs",
    "review": "review:review",
    "census": "census:census",
    "judge": "census:judge",
    "init": "start:init",
    "doctor": "run:doctor",
    "eval": "evaluate:evaluate",
    "run": "run:run",
    "resume": "run:resume",
    "note": "note:note",
    "report": "report:report",
    "apply": "run:apply",
    "compare": "evaluate:compare",
    "audit": "report:audit",
    "export": "export:export",
}

# Said at once on a terminal, since these load the whole engine before they have more to say.
_FIRST_WORDS = {
    "run": "Reading the config and the cases…",
    "eval": "Reading the config and the cases…",
    "compare": "Reading the config and the cases…",
    "resume": "Reading the run…",
}


class LazyGroup(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        only_asks = ctx.resilient_parsing or not {"-h", "--help"}.isdisjoint(args)
        if args[0] in _FIRST_WORDS and sys.stderr.isatty() and not only_asks:
            say(_FIRST_WORDS[args[0]])
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, function = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"llmobs_tui.tui.cli.{module}"), function)
        return command


@click.group(
    cls=LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: llmobs-tui demo",
)
@click.version_option(package_name="llmobs-tui")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Find out why an LLM application fails, fix it, and keep it fixed.

    With no command, opens this repository's runs, or the ways to start when there are none.
    """
    if ctx.invoked_subcommand is not None:
        return
    if opens_screen(headless=False, as_json=False):
        from llmobs_tui.tui.screens.app import show_when_loaded

        show_when_loaded(Path.cwd().name, "Looking for runs…", _load_home)
    else:
        from llmobs_tui.tui.cli.start import print_runs

        print_runs()


def _load_home() -> Callable[[], Any]:
    from llmobs_tui.tui.screens.home import HomeScreen

    return partial(HomeScreen, Path.cwd())


def main() -> NoReturn:
    """A command returns its `Exit`, or nothing when it is done."""
    # Imports and loaded cases are all long-lived, and the default would scan them over and over.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # nor is a last scan worth waiting for
    try:
        status = cli.main(prog_name="llmobs-tui", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        _exit_with_error(error.format_message(), Exit.BAD_INPUT)
    except click.Abort:
        _exit_with_error("Interrupted.", Exit.FELL_SHORT)
    except ExpectedError as error:
        say(f"{error.title}: {error.message}")
        bad_input = isinstance(error, InputError)
        _exit_with_error(error.message, Exit.BAD_INPUT if bad_input else Exit.FELL_SHORT)
    except OSError as error:
        say(f"Failed: {error}")
        _exit_with_error(str(error), Exit.FELL_SHORT)
    sys.exit(status or Exit.DONE)


def _exit_with_error(message: str, status: Exit) -> NoReturn:
    if "--json" in sys.argv[1:]:
        print_json({"error": message})
    sys.exit(status)
