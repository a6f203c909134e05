"""Checks and starts the app under test in any of its forms, the simplest being a prompt file."""

import asyncio
import os
import re
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from llmobs_tui.engine.apps.app import App, AppResult, AppUnusable
from llmobs_tui.engine.apps.http_app import open_http_app, request_headers
from llmobs_tui.engine.apps.pool import Caller, open_app_pool
from llmobs_tui.engine.apps.process import Site, find_python, run_setup
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import tls_context
from llmobs_tui.engine.core.json_input import read_text
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.models.chat import (
    CallTally,
    ChatReply,
    ChatRequest,
    Model,
    ModelError,
    Usage,
)
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.folder import home_of

_PLACEHOLDER = re.compile(r"\{\{ *+(\w[\w .-]{0,200})\}\}")


def check_app(experiment: Experiment) -> None:
    """What can be known without running anything."""
    app, folder = experiment.config.app, experiment.folder
    for written in app.link:
        if not (folder / written).exists():
            raise InputError(f"[app] link: {folder / written} does not exist.")
    if app.prompt is not None and not (folder / app.prompt).is_file():
        raise InputError(f"[app] prompt: {folder / app.prompt} is no file.")
    if experiment.config.cluster is not None:
        _check_cluster(app)
        return  # the programs are the cluster's
    if app.url is not None:
        request_headers(app, experiment.env)
        if app.url.lower().startswith("https"):
            tls_context(experiment.env)
    if shutil.which(python := _python_of(experiment)) is None:
        raise InputError(f"[app] python: there is no interpreter at {python}.")
    if app.setup:
        check_program(experiment, "[app] setup", app.setup)
    for key, command in (("command", app.command), ("serve", app.serve)):
        # A program named by its path may be one that the setup builds.
        if command and not (app.setup and "/" in command[0]):
            check_program(experiment, f"[app] {key}", command)


def check_edits_reach_app(experiment: Experiment) -> None:
    """For work that sets versions against each other."""
    app = experiment.config.app
    if app.url is not None and app.serve is None:
        raise InputError(
            f"[app] has the url {app.url.partition('?')[0]} and no `serve`, so every version would "
            "be answered by the same server. Add the command that starts it, as in "
            'serve = ["uvicorn", "api:app", "--port", "$PORT"], with 127.0.0.1:$PORT in the url. '
            "`llmobs-tui eval` scores a running server as it is."
        )


def check_program(experiment: Experiment, setting: str, command: Sequence[str]) -> None:
    """For any command that is to run in the worktree."""
    name = command[0]
    folders = [experiment.env.get("PATH", os.defpath), os.path.dirname(_python_of(experiment))]
    program = str(experiment.folder / name) if "/" in name else name
    if shutil.which(program, path=os.pathsep.join(folders)) is None:
        apart = " Give each argument as an item of its own." if " " in name else ""
        raise InputError(f"{setting}: {name} is no program that can be run.{apart}")


@asynccontextmanager
async def start_app(
    experiment: Experiment, site: Site, meter: Meter, model: Model | None
) -> AsyncIterator[App]:
    """The version that lies at `site`, after its setup. Raises `AppUnusable`."""
    config = experiment.config
    app = _effective_config(config)
    if app.prompt is not None:
        assert model is not None
        await run_setup(app, site)
        yield PromptApp(site.file(app.prompt), model)
    elif app.url is not None:
        async with open_http_app(app, site, meter, config.concurrency) as served:
            yield served
    elif config.cluster is not None:
        from llmobs_tui.engine.apps.cluster import Bundle, open_cluster  # needs an extra

        bundle = await asyncio.to_thread(Bundle.pack, app, site, config.concurrency)
        async with open_cluster(config.cluster.scheduler, bundle) as cluster:
            yield Caller(cluster, app.retries, meter)
    else:
        async with open_app_pool(app, site, config.concurrency) as pool:
            yield Caller(pool, app.retries, meter)


def _python_of(experiment: Experiment) -> str:
    folder, checkout = experiment.folder, home_of(experiment.folder).parent
    return find_python(experiment.config.app, folder, checkout, experiment.env)


def _effective_config(config: Config) -> AppConfig:
    """A command's own time is known for sure only while it has one call at a time."""
    if config.app.command and any(each.latency for each in (config.scorer, *config.metrics)):
        return config.app.model_copy(update={"thread_safe": False})
    return config.app


def _check_cluster(app: AppConfig) -> None:
    if app.prompt is not None:
        raise InputError("[cluster] runs callable and command apps. A prompt app needs none.")
    if app.url is not None:
        raise InputError("[cluster] runs callable and command apps, not one behind a `url`.")
    if find_spec("distributed") is None:
        raise InputError(
            "[cluster] needs an extra. In a clone of llmobs-tui, run: pip install '.[cluster]'"
        )


class PromptApp:
    """The model meters, times out and retries each call."""

    def __init__(self, file: Path, model: Model) -> None:
        try:
            self._template = read_text(file)
        except InputError as error:
            raise AppUnusable(error.message) from None
        self._file_name = file.name
        self._model = model
        model.expect_new_cost()

    async def answer(self, case_input: Json) -> AppResult:
        system = _PLACEHOLDER.sub(lambda found: self._filled(found, case_input), self._template)
        if is_chat(case_input):
            request = ChatRequest(system, case_input)
        else:
            request = ChatRequest.of(as_text(case_input), system)
        tally = CallTally()
        try:
            result = _result_of(await self._model.complete(request, tally))
        except ModelError as error:
            result = AppResult(error=error.message)
        result.seconds = tally.seconds
        _add_spending(result, tally.usages)
        return result

    def _filled(self, placeholder: re.Match[str], case_input: Json) -> str:
        name = placeholder[1].rstrip()
        try:
            value = _field(case_input, name)
        except (LookupError, TypeError):
            self._model.warn(
                f"placeholder:{name}",
                f"{self._file_name} holds {placeholder[0]}, but a case's input has no field of "
                "that name, so it is sent as it stands. To give an input fields, list its columns "
                "as `input = [...]` under [data].",
            )
            return placeholder[0]
        return "" if value is None else as_text(value)


def _field(value: Json, name: str) -> Json:
    """A dot goes into a nested object, unless a field has the whole name."""
    if isinstance(value, dict) and name in value:
        return value[name]
    outer, _, inner = name.partition(".")
    return _field(value[outer], inner)


def _result_of(reply: ChatReply) -> AppResult:
    output: Json = reply.text
    if reply.tool_calls:
        calls = list(reply.tool_calls)
        output = {"role": "assistant", "content": reply.text or None, "tool_calls": calls}
    if not reply.thoughts:
        return AppResult(output)
    return AppResult(output, [{"role": "assistant", "content": "", "reasoning": reply.thoughts}])


def _add_spending(result: AppResult, usages: Sequence[Usage]) -> None:
    """A case's figures can be scored, so they are measured in full or else unknown."""
    if not usages or any(each.is_estimate or each == Usage() for each in usages):
        return
    result.input_tokens = sum(each.input_tokens for each in usages)
    result.output_tokens = sum(each.output_tokens for each in usages)
    costs = [each.usd for each in usages if each.usd is not None]
    if len(costs) == len(usages):
        result.cost_usd = sum(costs)
