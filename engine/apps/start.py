"""Checks and starts the app under test in any of its forms."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec

from llmobs_tui.engine.apps.app import App
from llmobs_tui.engine.apps.caller import Caller
from llmobs_tui.engine.apps.http_app import open_http_app, request_headers
from llmobs_tui.engine.apps.observing import Observer
from llmobs_tui.engine.apps.pool import Pool, open_app_pool
from llmobs_tui.engine.apps.process import Site, find_python, launch_of_function, run_setup
from llmobs_tui.engine.apps.prompt_app import Prompt, PromptApp, read_tools
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import tls_context
from llmobs_tui.engine.models.chat import (
    Model,
)
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.folder import home_of


def check_app(experiment: Experiment) -> None:
    """What can be known without running anything."""
    app, folder = experiment.config.app, experiment.folder
    for written in app.link:
        if not (folder / written).exists():
            raise InputError(f"[app] link: {folder / written} does not exist.")
    if app.prompt is not None and not (folder / app.prompt).is_file():
        raise InputError(f"[app] prompt: {folder / app.prompt} is no file.")
    if app.tools is not None:
        read_tools(folder / app.tools)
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
    role, reports = "tools" if app.prompt else "app", app.returns == "record"
    observer = Observer(config.model, meter, role, stated_usd=app.cost_usd, can_report=reports)
    if app.prompt is not None:
        assert model is not None
        await run_setup(app, site)
        prompt, tool_results = Prompt.at(site, app), None
        async with AsyncExitStack() as stack:
            if name := app.tool_results:
                launch = launch_of_function(name, app, site, config.concurrency, is_scorer=False)
                opening = Pool.open(launch, config.concurrency, observer)
                pool = await stack.enter_async_context(opening)
                tool_results = Caller(pool, app.retries, observer)
            yield PromptApp(prompt, model, tool_results)
    elif app.url is not None:
        async with open_http_app(app, site, meter, config.concurrency) as served:
            yield served
    elif config.cluster is not None:
        from llmobs_tui.engine.apps.cluster import Bundle, open_cluster  # needs an extra

        bundle = await asyncio.to_thread(Bundle.pack, app, site, config.concurrency, config.model)
        async with open_cluster(config.cluster.scheduler, bundle) as cluster:
            yield Caller(cluster, app.retries, observer)
    else:
        async with open_app_pool(app, site, config.concurrency, observer) as pool:
            yield Caller(pool, app.retries, observer)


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
