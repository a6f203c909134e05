"""One real run, made once and copied for each test. Its cases and notes are full of markup."""

import json
import shutil
from functools import cache
from pathlib import Path

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from tests.engine.reports.audit.samples import put
from tests.fakes.model_server import ModelServer
from tests.projects import ADD_A_RULE, ROUTER, proposer, router_project, tickets

MARKUP = (
    "</dd></details><script>alert(1)</script> <img src=x> ![i](https://example.com/i.png) "
    "@octocat #12 **bold** | ``` `\x1b[31m`` \\| \n# Heading\n=1+1;=2"
)
CRASHING_ROUTER = ROUTER.replace(
    "    return next", '    if "R00007X" in text:\n        raise KeyError(text)\n    return next'
)
# The second change passes its probes and then breaks down, and so is discarded.
WEARS_OUT = """
steady = route


def route(text):
    with open("CALLS", "a") as calls:
        calls.write("x")
        return steady(text) if calls.tell() <= 44 else "other"
"""
PROPOSER = f"""
if briefing["iteration"] == 2:
    open("router.py", "a").write({WEARS_OUT!r})
briefing["failures"].sort(key=lambda failure: failure["id"] == "t-7")
{ADD_A_RULE}
open("router.py", "a").write('''
NOTE = \"\"\"
```
<b>out</b> @octocat
\"\"\"
''')
print({MARKUP!r})
"""


@cache
def _make(base):
    """The run's folder, and copies of it from each time that its files had changed."""
    root = base / "real-run"
    moments, seen = [], set()

    def take_a_copy(view):
        published = tuple(each.read_bytes() for each in sorted(view.path.glob("[cr]*.json")))
        if published not in seen and view.state.final is None:
            seen.add(published)
            moments.append(shutil.copytree(view.path, root / f"moment-{len(moments)}"))

    with ModelServer(describer=_describe) as server:
        project = router_project(
            root / "desk",
            cases=[case | {"input": f"{case['input']} {MARKUP}"} for case in tickets(100)],
            files={
                "router.py": CRASHING_ROUTER,
                "propose.py": proposer(PROPOSER.replace("CALLS", str(root / "calls"))),
            },
            goal=f"Route tickets. {MARKUP}",
            domain_notes=[MARKUP],
            model=server.settings(),
            census={"max_described": 40},
            max_iterations=3,
        )
        folder = create_run(plan_run(load_experiment(project / "experiment.toml")))
        drive(folder, watcher=take_a_copy)
    return folder.path, moments


def _describe(asked):
    return f"{MARKUP}; wanted {asked.block('datapoint_reference')}."


def finished_run(tmp_path_factory):
    return shutil.copytree(
        _make(tmp_path_factory.getbasetemp())[0], tmp_path_factory.mktemp("copy") / "run"
    )


def moments_of_the_run(tmp_path_factory):
    """Not copied again: read only."""
    return _make(tmp_path_factory.getbasetemp())[1]


def tamper(folder, path, value):
    """`path` is as for `put`, and begins with a file's name."""
    name = path.split("/")[0]
    file = Path(folder, name)
    is_lines = name.endswith(".jsonl")
    texts = file.read_text().split("\n")[:-1] if is_lines else [file.read_text()]
    parts = [json.loads(text) for text in texts]
    put({name: parts if is_lines else parts[0]}, path, value)
    file.write_text("".join(json.dumps(part) + "\n" for part in parts))
