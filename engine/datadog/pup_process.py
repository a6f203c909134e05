"""Running pup, Datadog's command-line tool, and reading what it prints."""

import re
import shutil
import subprocess
from dataclasses import dataclass

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.calls import CallFailed, status_named_in, unexpected

_USAGE_ERROR = 2
_UNREACHED = re.compile(r"connection refused|dns error|connect error|error trying to connect", re.I)
_SIGNED_OUT = re.compile(r"no authentication|authentication required|not authenticated", re.I)


@dataclass(frozen=True)
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def is_usage_error(self) -> bool:
        """pup refused its arguments, and so did nothing."""
        return self.code == _USAGE_ERROR

    def reply(self) -> Json:
        """What Datadog said, without the wrapper that pup adds when it thinks an agent runs it."""
        if self.code:
            raise self.failure()
        try:
            body = parse_json(self.stdout)
        except ValueError:
            raise unexpected("JSON from pup", self.stdout) from None
        wrapped = isinstance(body, dict) and {"status", "data", "metadata"} <= body.keys()
        return body["data"] if wrapped else body

    def failure(self) -> CallFailed:
        said = " ".join(redact(self.stderr or self.stdout).split())
        message = f"pup exited with {self.code}: {said[:4000]}"
        if status := status_named_in(said):
            return CallFailed.for_status(status, message)
        if _UNREACHED.search(said):
            return CallFailed(message, passing=True)
        did_nothing = self.is_usage_error or _SIGNED_OUT.search(said)
        return CallFailed(message, may_have_landed=not did_nothing)


def run_pup(arguments: list[str], env: dict[str, str], timeout_s: float) -> Outcome:
    """Keys travel in the environment, never in the arguments."""
    try:
        done = subprocess.run(
            [_executable(env), *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
            # Ctrl-C stops the run. Killing a write half-way would leave its fate unknown.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        message = f"pup gave no answer in {timeout_s:g} s"
        raise CallFailed(message, may_have_landed=True) from None
    except OSError as error:
        raise CallFailed(f"pup cannot be started: {error.strerror}") from None
    return Outcome(done.returncode, done.stdout, done.stderr)


def _executable(env: dict[str, str]) -> str:
    named = env.get("PUP_BIN")
    if found := shutil.which(named or "pup", path=env.get("PATH")):
        return found
    if named:
        raise CallFailed(f"PUP_BIN is {named}, which is no program. Correct or unset it")
    raise CallFailed(
        "pup is not on PATH. Install it from github.com/DataDog/pup, or set PUP_BIN to its path"
    )
