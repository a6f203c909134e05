import pytest

from tests.engine.datadog.rig import Rig
from tests.fakes.datadog.server import FakeDatadog


@pytest.fixture
def datadog():
    with FakeDatadog() as fake:
        yield fake


@pytest.fixture
def rig(datadog, tmp_path, monkeypatch):
    return Rig(datadog, tmp_path, monkeypatch)
