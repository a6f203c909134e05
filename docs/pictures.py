"""Makes the README's pictures again: a review of the example logs, and a real run of the demo.

    python docs/pictures.py [DEMO_DIR]

Without DEMO_DIR it runs the demo first. It needs the `dev` extra and the font DejaVu Sans Mono.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import resvg_py

from llmobs_tui.engine.jobs.grouping import Grouping
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.review import ReviewScreen
from llmobs_tui.tui.screens.run import RunScreen

DOCS = Path(__file__).parent


async def save(name: str, app: LlmobsApp, rows: int, *keys: str) -> None:
    app.theme = "dark"
    async with app.run_test(size=(150, rows)) as pilot:
        await pilot.pause(3)
        await pilot.press(*keys)
        await pilot.pause(2)
        svg = app.export_screenshot().replace("Fira Code", "DejaVu Sans Mono")
    (DOCS / name).write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg)))


def review_picture(folder: Path) -> None:
    shutil.copytree(DOCS.parent / "examples" / "support-logs", folder)
    review = Review([folder / "logs.jsonl"], author="you")
    review.read()
    grouping = Grouping(review, folder, model_flags={"provider": "local"})
    grouping.group()
    app = LlmobsApp(lambda: ReviewScreen(review, grouping))
    asyncio.run(save("review.png", app, 32, "ctrl+f", *"card_expired", "enter", "e"))


def run_picture(demo: Path) -> None:
    if not demo.exists():
        command = [sys.executable, "-m", "llmobs_tui.tui.cli", "demo", demo, "--headless"]
        subprocess.run(command, check=True)
    view = RunView.load(find_run(None, demo))
    asyncio.run(save("run.png", LlmobsApp(lambda: RunScreen(RunSession(view))), 44))


if __name__ == "__main__":
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as scratch:
        review_picture(Path(scratch, "support-logs"))
        run_picture(Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "llmobs-demo"))
