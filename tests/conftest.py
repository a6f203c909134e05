import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from llmobs_tui.engine.core import redaction

gc.set_threshold(100_000)  # as the command sets it
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, every child would ignore it too
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

OF_SERVICES = (
    "DD_",
    "PUP_",
    "AUTO_EXP_",
    "OPENAI_",
    "ANTHROPIC_",
    "AZURE_",
    "AWS_",
    "GOOGLE_",
    "CLOUD_ML_",
)


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    return tmp_path_factory.mktemp("users")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, homes):
    """No test sees the developer's keys, Datadog site, git settings or preferences."""
    for name in list(os.environ):
        if name.startswith(OF_SERVICES):
            monkeypatch.delenv(name)
    # Or the clouds' libraries would ask a metadata server for credentials.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.delenv("NO_COLOR", raising=False)
    home = Path(tempfile.mkdtemp(dir=homes))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setattr(redaction, "_spellings", ())
    monkeypatch.setattr(redaction, "_weak_passwords", frozenset())
