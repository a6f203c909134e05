"""A reader of the manual, who types each page's commands and saves its files."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

from tests.forked import run_forked

AUTHOR = {"NAME": "Test", "EMAIL": "test@example.com"}


def blocks_of(page):
    """Each one's language, the name of the file that it is if any, and its text."""
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.S | re.M)


class Reader:
    def __init__(self, folder, home, **env):
        self.folder, self.printed = folder, {}
        path = os.pathsep.join([str(home), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = os.environ | {"HOME": str(home), "PATH": path} | env
        for role in ("AUTHOR", "COMMITTER"):
            self.env |= {f"GIT_{role}_{key}": value for key, value in AUTHOR.items()}

    def types(self, line, folder=None, **env):
        command, _, remark = line.partition("  # ")
        folder, env, is_move = folder or self.folder, self.env | env, command.startswith("cd ")
        if command.startswith("llmobs-tui "):
            words = [Template(word).safe_substitute(env) for word in shlex.split(command)]
            done = run_forked(words[1:], str(folder), env, timeout=300)
        else:
            done = subprocess.run(
                f"{command} && pwd" if is_move else command,
                shell=True,
                cwd=folder,
                env=env,
                capture_output=True,
                text=True,
            )
        said = self.printed[command] = done.stdout + done.stderr
        assert done.returncode == (remark == "exits with 1") and "Traceback" not in said, said
        self.folder = Path(done.stdout.strip()) if is_move else self.folder

    def saw(self, start):
        return next(said for command, said in self.printed.items() if command.startswith(start))
