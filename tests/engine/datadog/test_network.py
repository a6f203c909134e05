"""Replies past the limit, and a company's own certificate, on every way to Datadog."""

import gc
import gzip
import json
import shutil
import ssl
import subprocess
import tracemalloc
import zlib
from collections import deque
from functools import cache

import pytest

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog.export.destination import try_destination
from llmobs_tui.engine.datadog.source import load_datadog_cases
from llmobs_tui.engine.export import ExportClient
from tests.engine.datadog.export.rows import span
from tests.engine.datadog.rig import Rig, checked
from tests.fakes.datadog.server import FakeDatadog, Gzipped, Pup
from tests.fakes.intake import HttpResponse, Intake


@cache
def inflating():
    """Half a megabyte that unpacks to 500."""
    packer = zlib.compressobj(wbits=31)
    first, again = (packer.compress(b" " * 10**6) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + again * 499


@pytest.fixture
def peak_mb():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("client", "media_type"),
    [("rest", "application/json"), ("mcp", "application/json"), ("mcp", "text/event-stream")],
)
def test_a_reply_that_inflates_is_refused_at_the_limit(rig, datadog, client, media_type, peak_mb):
    datadog.script(Gzipped(inflating(), media_type), on="spans")
    with pytest.raises(InputError, match="limit of 32 MB"):
        load_datadog_cases(rig.experiment(client))
    assert datadog.count("spans") == 1 and peak_mb() < 150


@pytest.mark.parametrize("pipe", ["stdout", "stderr"])
def test_a_pup_that_prints_without_end_is_stopped_at_the_limit(rig, pipe):
    with pytest.raises(InputError, match="limit of 32 MB"):
        checked(rig.experiment("pup", pup=Pup(floods=pipe)))


def test_an_export_is_sent_although_its_reply_inflates(peak_mb):
    with Intake(HttpResponse(202, inflating(), {"Content-Encoding": "gzip"})) as intake:
        (request,) = ExportClient("desk", agent_url=intake.url).send_spans([span()]).requests
    assert (request.ok, request.attempts, request.reply) == (True, 1, "") and peak_mb() < 150


def test_a_request_is_freed_once_it_is_sent_without_the_garbage_collector(peak_mb):
    with Intake() as intake:
        intake.spans = deque(maxlen=0)
        client, large = ExportClient("desk", agent_url=intake.url), span(output="x" * 3_000_000)
        gc.disable()
        try:
            assert client.send_spans([large] * 40).sent == 40
        finally:
            gc.enable()
    assert peak_mb() < 100


def test_an_intake_may_pack_its_refusal():
    body = gzip.compress(json.dumps({"errors": ["Not this one"]}).encode())
    with Intake(HttpResponse(400, body, {"Content-Encoding": "gzip"})) as intake:
        (request,) = ExportClient("desk", agent_url=intake.url).send_spans([span()]).requests
    assert request.error == "HTTP 400: Not this one"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    folder = tmp_path_factory.mktemp("company")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=desk -addext"
    command = [*make.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "cert", folder / "key"


@pytest.mark.parametrize("client", ["rest", "mcp"])
def test_a_backend_trusts_the_certificate_in_env_file(certificate, tmp_path, monkeypatch, client):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with FakeDatadog(certificate) as datadog:
        rig = Rig(datadog, tmp_path, monkeypatch)
        with pytest.raises(InputError, match=r"company's certificate.*SSL_CERT_FILE"):
            checked(rig.experiment(client))
        (tmp_path / ".env").write_text("SSL_CERT_FILE=absent.pem\n")
        with pytest.raises(InputError, match=r"absent\.pem cannot be read"):
            checked(rig.experiment(client, env_file=".env"))
        (tmp_path / ".env").write_text(f"SSL_CERT_FILE={certificate[0]}\n")
        assert checked(rig.experiment(client, env_file=".env")).backend_used == client


def test_an_export_trusts_only_a_certificate_that_its_environment_names(certificate, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    with Intake(tls=tls) as intake:
        agent = Destination(agent_url=intake.url)
        assert "company's certificate" in try_destination(agent, {})
        assert try_destination(agent, {"SSL_CERT_FILE": str(certificate[0])}) is None
        # The fake refuses the empty batch, as the intake may.
        assert len(intake.arrivals) == 1
        intake.faults.clear()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
        assert ExportClient("desk", agent_url=intake.url).send_spans([span()]).ok
