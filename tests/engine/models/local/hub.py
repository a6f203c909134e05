"""The real embedded models, for tests that need them."""

import pytest

from llmobs_tui.engine.models.local.files import EMBEDDER, DownloadFailed, chat_model, fetch

SMALLEST = "SmolLM2-135M-Instruct"


def download(name=None):
    """Skips the test if the hub cannot be reached. Damaged files fail it."""
    try:
        fetch(EMBEDDER)
        fetch(chat_model(name))
    except DownloadFailed as failure:
        if "could not be downloaded" not in failure.message:
            raise
        pytest.skip(failure.message.partition("\n")[0])
