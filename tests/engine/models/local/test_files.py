"""Downloading, against a hub on loopback."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.models.local import files
from tests.support import cli

FETCH = """
from llmobs_tui.engine.models.local.files import *
try:
    print(fetch({model}, lambda *step: print(*step)))
except DownloadFailed as failure:
    print(failure.message)
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(server.status)
            self.send_header("Content-Length", "5")
            self.send_header("ETag", '"abc"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            if "/resolve/" in self.path:
                server.served.append(self.path)
            self.do_HEAD()
            self.wfile.write(b"bytes")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.status, server.served = 200, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield server
        server.shutdown()


def start_fetch(model="EMBEDDER"):
    command = [sys.executable, "-c", FETCH.format(model=model)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_two_processes_download_once_and_print_nothing_of_their_own(hub):
    outputs = [each.communicate() for each in [start_fetch(), start_fetch()]]
    assert len(hub.served) == len(files.EMBEDDER.files)
    assert [errors for _, errors in outputs] == ["", ""]
    assert "onnx/model.onnx 5 5" in outputs[0][0] + outputs[1][0]
    hub.status = 403
    assert (files.fetch(files.EMBEDDER) / "onnx" / "model.onnx").read_bytes() == b"bytes"


def test_a_refused_download_is_a_clear_error_and_leaves_no_model(hub, tmp_path):
    hub.status = 403
    done = cli("demo", cwd=tmp_path, expect=1)
    assert "Download failed: tokenizer.json of Xenova/all-MiniLM-L6-v2" in done.stderr
    assert "403" in done.stderr
    assert not files.EMBEDDER.folder.exists()


def test_damaged_weights_never_become_a_model(hub):
    printed, _ = start_fetch("chat_model()").communicate()
    assert "are damaged" in printed
    assert [path for path in files.chat_model().folder.parent.iterdir() if path.is_dir()] == []


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(InputError, match=r"`local` extra \(ctranslate2 not installed"):
        files.check_installed()
