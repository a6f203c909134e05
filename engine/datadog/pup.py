"""The `pup` backend: running Datadog's command-line tool, and reading what it prints."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import NamedTemporaryFile
from typing import IO, TypeVar

from llmobs_tui.engine.core.errors import MAX_ROW_BYTES
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Fields, Json, on_one_line
from llmobs_tui.engine.datadog.backend import (
    CONTENT,
    DETAILS,
    SEARCH,
    Backend,
    check_ingested,
    experiment_body,
    flattened,
    latest_traces_by_tools,
    objects_in,
    shows_update,
    text_in,
    trace_by_tools,
    unexpected,
    with_id,
)
from llmobs_tui.engine.datadog.calls import (
    READ_TIMEOUT_S,
    WRITE_TIMEOUT_S,
    BadData,
    Call,
    CallFailed,
    Success,
    status_named_in,
)

Value = TypeVar("Value")

_SUBCOMMANDS = {SEARCH: "search", DETAILS: "get-details", CONTENT: "get-content"}
_RECORDS_ALL = ["llm-obs", "datasets", "records-all"]
_EXPERIMENTS = ["llm-obs", "experiments"]
# `records-all` quits here, and still says that nothing was truncated.
_MAX_PAGES = 200
# What 1.7 and 1.8.0 say when they fail on the empty answer to an update that has landed.
_EMPTY_ANSWER = "EOF while parsing"
_USAGE_ERROR = 2
_UNREACHED = re.compile(r"connection refused|dns error|connect error|error trying to connect", re.I)
_SIGNED_OUT = re.compile(r"no authentication|authentication required|not authenticated", re.I)


@dataclass(frozen=True)
class PupOutput:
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
        said = on_one_line(redact(self.stderr or self.stdout))
        message = f"pup exited with {self.code}: {said[:4000]}"
        if status := status_named_in(said):
            return CallFailed.for_status(status, message)
        if _UNREACHED.search(said):
            return CallFailed(message, transient=True)
        did_nothing = self.is_usage_error or _SIGNED_OUT.search(said)
        return CallFailed(message, may_have_landed=not did_nothing)


class PupBackend(Backend):
    name = "pup"

    def check(self, *, for_dataset: bool) -> None:
        self.version = self._ask_pup(Call("check", "pup --version"), ["--version"], _version)
        self._ask_pup(Call("check", "pup auth status"), ["auth", "status"], self._check_sign_in)
        if for_dataset:
            # With no data set named it reads nothing. `--help` succeeds for any subcommand.
            self._ask_pup(Call("check", "look for records-all"), _RECORDS_ALL, _check_it_exists)

    def records(self, dataset_id: str) -> list[Fields]:
        def attempt() -> Success[list[Fields]]:
            printed = self._run([*_RECORDS_ALL, "--dataset-id", dataset_id], 20 * READ_TIMEOUT_S)
            records = _whole_dataset(printed.reply())
            return Success(records, rows=len(records))

        return self._log.make(self.name, Call("dataset", f"data set {dataset_id}"), attempt)

    def latest_traces(self, ml_app: str, count: int) -> list[str]:
        return latest_traces_by_tools(self._ask_tool, ml_app, count)

    def trace(self, trace_id: str) -> list[Fields]:
        return trace_by_tools(self._ask_tool, trace_id, self._connection.window)

    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        return with_id(self._experiments(project_id), experiment_id)

    def create_experiment(self, name: str, project_id: str) -> Success[str]:
        earlier = {each.get("id") for each in self._experiments(project_id)}
        fields = {"name": name, "project_id": project_id}
        printed, listed = self._write(["create"], fields, project_id)
        for each in map(flattened, listed):
            # Datadog may add a suffix to the name, to keep it unique.
            if each.get("id") not in earlier and str(each.get("name")).startswith(name):
                return Success(text_in(each, "id"), reply=_confirmed(printed))
        reply = printed.reply()
        created = reply.get("data", reply) if isinstance(reply, dict) else reply
        return Success(text_in(created, "id"), reply=printed.stdout)

    def update_experiment(
        self, experiment_id: str, project_id: str | None, fields: Fields
    ) -> Success[None]:
        printed, listed = self._write(["update", experiment_id], fields, project_id)
        stored = with_id(listed, experiment_id)
        if shows_update(stored, fields):
            return Success(None, reply=_confirmed(printed))
        if printed.code and _EMPTY_ANSWER not in printed.stderr:
            raise printed.failure()
        if stored is not None:
            message = "the experiment does not show the update when it is read back"
            raise CallFailed(message, may_have_landed=True)
        hint = "" if project_id else "; set project_id"
        return Success(None, reply=f"Datadog answered, but pup could not read it back{hint}.")

    def submit_score(self, experiment_id: str, metric: Fields) -> Success[None]:
        submit = [*_EXPERIMENTS, "events", "submit"]
        printed = self._run([*submit, "--metrics", json.dumps([metric]), experiment_id])
        if printed.is_usage_error:  # before pup 1.8, the metrics come in a file
            with _json_file({"metrics": [metric]}) as file:
                printed = self._run([*submit, "--file", file, experiment_id])
        check_ingested(printed.reply())
        return Success(None, reply=printed.stdout)

    def _write(
        self, command: list[str], fields: Fields, project_id: str | None
    ) -> tuple[PupOutput, list[Fields]]:
        """What pup printed, and the experiments afterwards, since its exit code proves nothing."""
        with _json_file(experiment_body(fields)) as file:
            printed = self._run([*_EXPERIMENTS, command[0], "--file", file, *command[1:]])
        if printed.code and not printed.failure().may_have_landed:
            raise printed.failure()
        try:
            return printed, self._experiments(project_id)
        except CallFailed:  # if this were raised, the write would be made again
            return printed, []

    def _check_sign_in(self, printed: PupOutput) -> None:
        """pup exits 0 when signed out, and calls an expired token authenticated."""
        said = printed.reply() if printed.code == 0 else {}
        if not isinstance(said, dict):
            raise unexpected("the state of pup's sign-in", said)
        if said.get("authenticated") is True and said.get("status") not in ("expired", "no token"):
            return
        reason = said.get("status") or printed.stderr.strip() or "no token"
        if self._connection.has_keys:
            # Some builds call a setup with keys alone unauthenticated. Only a real call tells.
            try:
                self._experiments(None)
            except CallFailed as failure:
                reason = f"{reason}; with the keys, {failure.message}"
            else:
                return
        raise CallFailed(
            f"pup is not signed in ({reason}). Run `pup auth login`, or set a working DD_API_KEY "
            "and DD_APP_KEY"
        )

    def _experiments(self, project_id: str | None) -> list[Fields]:
        def listed(printed: PupOutput) -> list[Fields]:
            reply = printed.reply()
            # The wrapper takes the place of a reply's own "data" key.
            return objects_in({"data": reply} if isinstance(reply, list) else reply, "data")

        only = ["--filter-project-id", project_id] if project_id else []
        call = Call("experiment", "list experiments")
        return self._ask_pup(call, [*_EXPERIMENTS, "list", *only], listed)

    def _ask_tool(self, call: Call, tool: str, arguments: Fields) -> Json:
        flags = _flags(arguments | {"from": self._connection.window, "to": "now"})
        return self._ask_pup(
            call, ["llm-obs", "spans", _SUBCOMMANDS[tool], *flags], PupOutput.reply
        )

    def _ask_pup(
        self, call: Call, arguments: list[str], read: Callable[[PupOutput], Value]
    ) -> Value:
        return self._log.make(
            self.name, call, lambda: Success(read(self._run(arguments, call.timeout_s)))
        )

    def _run(self, arguments: list[str], timeout_s: float = WRITE_TIMEOUT_S) -> PupOutput:
        """Keys travel in the environment, never in the arguments."""
        env = self._connection.env
        try:
            process = subprocess.Popen(
                [_executable(env), *arguments],
                # DD_OUTPUT outranks pup's config file. PUP_FILTER would rewrite what it prints.
                env=env | {"DD_OUTPUT": "json", "PUP_FILTER": ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Ctrl-C stops the run. A write that is killed may or may not have landed.
                start_new_session=True,
            )
        except OSError as error:
            raise CallFailed(f"pup cannot be started: {error.strerror}") from None
        with process, ThreadPoolExecutor(2) as readers:
            reads = [readers.submit(_read_pipe, pipe) for pipe in (process.stdout, process.stderr)]
            try:
                for read in as_completed(reads, timeout_s):
                    read.result()
                return PupOutput(process.wait(timeout_s), *(read.result() for read in reads))
            except (TimeoutError, subprocess.TimeoutExpired):
                message = f"pup gave no answer in {timeout_s:g} s"
                raise CallFailed(message, may_have_landed=True) from None
            finally:
                if process.returncode is None:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)


def _version(printed: PupOutput) -> str | None:
    if printed.code:
        raise printed.failure()
    number = re.search(r"\d+\.\d+[\w.+-]*", printed.stdout)
    return number[0] if number else None


def _check_it_exists(printed: PupOutput) -> None:
    if "unrecognized subcommand" in printed.stderr:
        raise CallFailed(
            "this pup has no `llm-obs datasets records-all`, and its other commands stop near 19 "
            "records. Upgrade pup to a release after 1.8.0"
        )


def _whole_dataset(reply: Json) -> list[Fields]:
    records, pages = objects_in(reply, "records"), reply.get("pages_fetched")
    if not isinstance(pages, int):
        raise unexpected('a count under "pages_fetched"', dict.fromkeys(reply, "…"))
    if pages >= _MAX_PAGES or reply.get("truncated") or reply.get("returned") != len(records):
        raise BadData(
            f"pup read {len(records):,} records in {pages} pages and may have left more "
            f'(it quits at {_MAX_PAGES} pages). Set datadog_backend = "rest", which reads them all'
        )
    return records


def _confirmed(printed: PupOutput) -> str:
    despite = f", although pup exited with {printed.code}" if printed.code else ""
    return f"Confirmed by reading the experiment back{despite}."


def _flags(arguments: Fields) -> Iterator[str]:
    for name, value in arguments.items():
        flag = "--" + name.replace("_", "-")
        text = ",".join(value) if isinstance(value, list) else str(value)
        if value is True:
            yield flag
        elif text.startswith("-"):  # or it would be read as a flag
            yield f"{flag}={text}"
        else:
            yield from (flag, text)


@contextmanager
def _json_file(body: Json) -> Iterator[str]:
    with NamedTemporaryFile("w", prefix="llmobs-tui-", suffix=".json") as file:
        json.dump(body, file)
        file.flush()
        yield file.name


def _read_pipe(pipe: IO[bytes] | None) -> str:
    assert pipe is not None
    printed = pipe.read(MAX_ROW_BYTES + 1)
    if len(printed) > MAX_ROW_BYTES:
        raise CallFailed(
            f"pup printed more than the limit of {MAX_ROW_BYTES // 1_000_000} MB. For a large "
            'data set, set datadog_backend = "rest", which reads it page by page',
            may_have_landed=True,
        )
    return printed.decode(errors="replace")


def _executable(env: dict[str, str]) -> str:
    named = env.get("PUP_BIN")
    if found := shutil.which(named or "pup", path=env.get("PATH")):
        return found
    if named:
        raise CallFailed(f"PUP_BIN is {named}, which is no program. Correct or unset it")
    raise CallFailed(
        "pup is not on PATH. Install it from github.com/DataDog/pup, or set PUP_BIN to its path"
    )
