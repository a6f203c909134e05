import pytest

from llmobs_tui.engine.export import ExportClient
from tests.fakes.intake import Intake


@pytest.fixture
def intake():
    with Intake() as fake:
        yield fake


@pytest.fixture
def client(intake):
    return ExportClient("desk", agent_url=intake.url)
