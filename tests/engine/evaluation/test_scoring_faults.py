"""Small projects in the shapes of public bug reports, against the scores that they should get."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import REPOSITORY
from tests.tui.cli.test_eval import scored

DATA = REPOSITORY.parent / "shared" / "data" / "scoring-faults"
CONFIGS = sorted(DATA.glob("*/*.toml"))

pytestmark = pytest.mark.skipif(not CONFIGS, reason="the projects are not beside this checkout")


@contextmanager
def serving(streams):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(json.loads(streams.read_text())[asked["input"]].encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("source", CONFIGS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_each_case_gets_an_acceptable_score(tmp_path, source):
    config = shutil.copytree(source.parent, tmp_path / "project") / source.name
    with serving(source.parent / "streams.json") as address:
        config.write_text(source.read_text().replace("LOOPBACK", address))
        view = scored(config).view
    scores = view.state.evaluations[0].passes[0].scores()
    wanted = json.loads((source.parent / "expected.json").read_text())[source.name]
    wrong = {
        case: scores.get(case)
        for case in view.cases()
        if scores.get(case) not in wanted.get(case, wanted.get("*"))
    }
    assert wrong == {}
