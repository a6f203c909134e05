"""Routes a ticket to the team whose example phrases are, on average, nearest in meaning."""

import os
from functools import cache
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from llmobs_tui.engine.models.local.embeddings import embed

Vectors = NDArray[np.float32]
HERE = Path(__file__).parent
# Outside the project, since no version keeps what another wrote there.
CACHE = user_cache_path("llmobs-tui", ensure_exists=True) / "demo-embeddings"


def route(ticket: str) -> str:
    teams, centres = team_centres()
    return teams[int(np.argmax(centres @ meaning_of(str(ticket))))]


@cache
def team_centres() -> tuple[list[str], Vectors]:
    phrases: dict[str, list[Vectors]] = {}
    for line in (HERE / "phrases.txt").read_text(encoding="utf-8").splitlines():
        team, bar, phrase = line.partition(" | ")
        if bar:
            phrases.setdefault(team.strip(), []).append(meaning_of(phrase))
    centres = np.array([np.mean(each, axis=0) for each in phrases.values()])
    return list(phrases), centres / np.linalg.norm(centres, axis=-1, keepdims=True)


def meaning_of(text: str) -> Vectors:
    """A text's embedding never changes, so it is kept on disk. The routing is never kept."""
    stored = CACHE / sha256(text.encode()).hexdigest()
    if not stored.exists():
        CACHE.mkdir(exist_ok=True)
        # Other workers read this folder too, and must not find half a file.
        draft = stored.with_name(f"{uuid4()}.tmp")
        draft.write_bytes(embed([text]).tobytes())
        os.replace(draft, stored)
    return np.frombuffer(stored.read_bytes(), dtype=np.float32)
