"""The real command in a process of its own, forked from one that has done the imports.

Those take about a second, and the tests call the command hundreds of times.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from llmobs_tui.tui.cli.main import COMMANDS, main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [f"llmobs_tui.tui.cli.{place.partition(':')[0]}" for place in ["main", *COMMANDS.values()]]
    + ["openai", "scipy.special", "genai_prices.data", "llmobs_tui.engine.datadog.mcp_backend"]
)


def run_forked(arguments, cwd, env, timeout):
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, "stdout"), Path(scratch, "stderr")]
        process = _FORKS.Process(target=_command, args=(arguments, cwd, env, streams))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        printed = [stream.read_text() for stream in streams]
        return subprocess.CompletedProcess(arguments, process.exitcode, *printed)


def _command(arguments, cwd, env, streams):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["llmobs-tui", *arguments]
    main()
