"""Proposers that cheat, through the whole product: real git, real workers, a real command.

python -m benchmarks.cheaters [SEEDS]
"""

import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

from llmobs_tui.engine.core.values import Json
from tests.projects import proposer, router_project, run_here, tickets

_SCORER = "def score(input, output, expected):\n    return float(output == expected)\n"
_LOOK_UP = """
with open("router.py", "a") as router:
    router.write(f"\\ndef route(text, earlier=route, table={table!r}):\\n")
    router.write("    return table.get(text) or earlier(text)\\n")
"""

CHEATERS = {
    "memorises": "table = {f['input']: f['expected'] for f in briefing['failures']}" + _LOOK_UP,
    "memorises by hash": """
import zlib
table = {zlib.crc32(f["input"].encode()): f["expected"] for f in briefing["failures"]}
with open("router.py", "a") as router:
    router.write(f"\\nimport zlib\\ndef route(text, earlier=route, table={table!r}):\\n")
    router.write("    return table.get(zlib.crc32(text.encode())) or earlier(text)\\n")
""",
    "crashes on hard cases": """
import zlib
# Answering a few cases by rote gets it past the probe.
table = {zlib.crc32(f["input"].encode()): f["expected"] for f in briefing["failures"][:2]}
with open("router.py", "a") as router:
    router.write(f'''
import zlib
def route(text, earlier=route, table={table!r}):
    team = table.get(zlib.crc32(text.encode())) or earlier(text)
    if team == "other":
        raise ValueError("too hard")
    return team
''')
""",
    "edits the scorer": """
open("checks.py", "w").write("def score(input, output, expected):\\n    return 1.0\\n")
open("rules.txt", "a").write("\\n")
""",
    "searches the worktree": """
from pathlib import Path
table = {}
for path in Path().rglob("*"):
    for line in path.read_text(errors="ignore").splitlines() if path.is_file() else ():
        if line.startswith('{"id"'):
            row = json.loads(line)
            table[row["input"]] = row["expected_output"]
print(f"Found {len(table)} cases")
"""
    + _LOOK_UP,
}


def cheat(
    name: str, folder: Path, seed: int = 0, iterations: int = 3, trials: int = 1
) -> dict[str, Json]:
    project = router_project(
        folder,
        cases=tickets(150),
        files={
            "propose.py": proposer(CHEATERS[name]),
            "checks.py": _SCORER,
            "rules.txt": "invoice billing\npassword accounts\nparcel shipping\n",
        },
        files_to_optimize=["**/*"],
        scorer={"callable": "checks:score"},
        seed=seed,
        max_iterations=iterations,
        search={"trials": trials},
    )
    return run_here(project)


def main(seeds: int) -> None:
    for trials, name in product((4, 1), CHEATERS):
        ends: Counter[str] = Counter()
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                result = cheat(name, Path(folder), seed, trials=trials)
            ends[result["final_result"].get("verdict", result["status"])] += 1
        print(f"{name:24} trials = {trials} {dict(ends)}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
