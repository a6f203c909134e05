"""Experiments and run folders that point at the fake Datadog."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import distribution_of
from llmobs_tui.engine.datadog.calls import CallLog
from llmobs_tui.engine.datadog.client import check_datadog
from llmobs_tui.engine.datadog.outbox import RECEIPTS_FILE, Receipt
from llmobs_tui.engine.datadog.reporter import ExperimentReporter
from llmobs_tui.engine.store.events import EvaluationOpened, IterationDecided, StatusChanged
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import dump_config
from llmobs_tui.engine.store.view import RunView
from tests.fakes.datadog.account import PROJECT_ID
from tests.fakes.datadog.server import Pup
from tests.projects import router_settings, toml
from tests.support import empty_run

# Only the pup backends have a pup, so that a fallback cannot hide a fault of mcp.
CLIENTS = {
    "mcp": ("mcp", None),
    "rest": ("rest", None),
    "pup": ("pup", Pup("1.9.0")),
    "pup-1.8": ("pup", Pup("1.8.0", wrapped=True)),
    "pup-1.7": ("pup", Pup("1.7.0")),
    "pup-wrapped": ("pup", Pup("1.9.0", wrapped=True)),
    "mcp-with-pup": ("mcp", Pup("1.9.0")),
}


def on_clients(*extra):
    return pytest.mark.parametrize("client", ["mcp", "rest", "pup", *extra])


def checked(experiment):
    return check_datadog(experiment, CallLog())


def receipts_in(outbox):
    return [Receipt.model_validate_json(line) for _, line in read_lines(outbox / RECEIPTS_FILE)]


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat(timespec="milliseconds")


def row(iteration, decision=None, basis=None, *, age_s=0, seconds=60, **fields):
    decision = decision or ("kept" if iteration else "baseline")
    values = {
        "sha": str(iteration) * 40,
        "time_start": ago(age_s + seconds),
        "time_end": ago(age_s),
        "after_score": 0.5 + iteration / 16,
        "reasoning": f"Why {iteration}.",
    }
    if decision != "no_change":
        values["score_distribution"] = distribution_of([0, 0.2, 0.6, 1])
        values |= {"evaluation": iteration, "runs": 1}
    if decision in ("kept", "discarded"):
        values |= {"delta": 0.0625, "t_stat": 2.9, "significant": basis is None}
    basis = basis or ("significant" if decision == "kept" else decision)
    return IterationRow(iteration=iteration, decision=decision, basis=basis, **values | fields)


def _evaluation_of(measured):
    same = {"number": measured.evaluation, "sha": measured.sha, "iteration": measured.iteration}
    return EvaluationOpened(split="val", case_count=4, passes=1, **same)


class Rig:
    def __init__(self, datadog, folder, monkeypatch):
        self.datadog, self.folder, self._monkeypatch = datadog, folder, monkeypatch

    def settings(self, client, *, pup=None, table=None, **settings):
        """Also puts the keys and the client's pup into the environment."""
        backend, usual_pup = CLIENTS[client]
        for name, value in self.datadog.env(self.folder, pup or usual_pup).items():
            self._monkeypatch.setenv(name, value)
        return {
            "local_dataset_path": None,
            "ml_app": "desk",
            "datadog_backend": backend,
            "datadog": self.datadog.settings() | (table or {}),
        } | settings

    def experiment(self, client, *, env=None, **settings):
        path = self.folder / "experiment.toml"
        path.write_text(toml(router_settings(**self.settings(client, **settings))))
        for name, value in (env or {}).items():
            self._monkeypatch.setenv(name, value)
        return load_experiment(path)

    def run(self, client, **settings):
        experiment_id = self.datadog.account.create_experiment("routing")
        ours = {"experiment_id": experiment_id, "project_id": PROJECT_ID}
        return ReportedRun(self.experiment(client, **ours | settings))

    def pup_calls(self):
        log = self.folder / "pup.log"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


class ReportedRun:
    """A run folder whose events the test writes, with a reporter that follows it."""

    def __init__(self, experiment):
        self.experiment = experiment
        self.folder = empty_run(
            experiment.folder,
            config=dump_config(experiment.config),
            config_path=str(experiment.path),
            max_iterations=4,
            branch="auto-experiment/routing",
            models={"proposer": "openai:m-large"},
        )
        self.record(checked(experiment))
        self.resume()

    def resume(self):
        self.reporter = ExperimentReporter(self.experiment, self.folder)

    def record(self, *events):
        with Journal.open(self.folder) as journal:
            for event in events:
                if isinstance(event, IterationRow):
                    if event.evaluation is not None:
                        journal.record(_evaluation_of(event))
                    event = IterationDecided(row=event)
                elif isinstance(event, str):
                    event = StatusChanged(time=clock.now(), status=event, reason=f"It {event}.")
                journal.record(event)

    def report(self, *events):
        """Record rows, statuses or events, and let the reporter catch up as the loop does."""
        self.record(*events)
        returned = self.reporter.catch_up(RunView.load(self.folder))
        self.record(*returned)
        return returned

    def queue(self, *events):
        """As `report`, by a reporter that was stopped and so sends nothing."""
        self.reporter.cancel()
        self.report(*events)
        self.resume()

    @property
    def state(self):
        return RunView.load(self.folder).state

    @property
    def receipts(self):
        return receipts_in(self.folder.outbox)

    def receipt(self, key):
        return [receipt for receipt in self.receipts if receipt.key == key][-1]
