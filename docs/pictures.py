"""Regenerates docs/screenshot.png from a real run of the demo.

    python docs/screenshot.py [DEMO_DIR]

Without DEMO_DIR it runs the demo first. It needs the `dev` extra and the font DejaVu Sans Mono.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import resvg_py

from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.run import RunScreen


async def picture_of(demo: Path) -> str:
    view = RunView.load(find_run(None, demo))
    app = LlmobsApp(lambda: RunScreen(RunSession(view)))
    app.theme = "dark"
    async with app.run_test(size=(150, 44)) as pilot:
        while not app.screen.query("BucketList"):
            await pilot.pause(0.1)
        await pilot.pause(2)
        return app.export_screenshot()


def main() -> None:
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as scratch:
        demo = Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "llmobs-demo")
        if not sys.argv[1:]:
            command = [sys.executable, "-m", "llmobs_tui.tui.cli", "demo", demo, "--headless"]
            subprocess.run(command, check=True)
        svg = asyncio.run(picture_of(demo)).replace("Fira Code", "DejaVu Sans Mono")
    Path(__file__).with_suffix(".png").write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg)))


if __name__ == "__main__":
    main()
