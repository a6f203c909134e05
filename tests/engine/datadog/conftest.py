import pytest

from llmobs_tui.engine.datadog import calls
from tests.engine.datadog.rig import Rig
from tests.fakes.datadog.server import FakeDatadog


@pytest.fixture
def datadog():
    with FakeDatadog() as fake:
        yield fake


@pytest.fixture
def rig(datadog, tmp_path, monkeypatch, no_backoff):
    return Rig(datadog, tmp_path, monkeypatch)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(calls, "backoff", lambda failures, first_s: 0.0)
