import asyncio
import gzip
import time
import tracemalloc
import zlib

import httpx
import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import (
    ReplyTooLarge,
    UnreadableReply,
    aread_body,
    backoff,
    read_body,
    requested_wait,
    tls_context,
)

either_reader = pytest.mark.parametrize(
    "read", [read_body, lambda response: asyncio.run(aread_body(response))], ids=["sync", "async"]
)


def streamed(body, encoding):
    return httpx.Response(
        200, headers={"content-encoding": encoding}, stream=httpx.ByteStream(body)
    )


@pytest.fixture(scope="module")
def bomb():
    packer = zlib.compressobj(1, wbits=31)
    return b"".join(packer.compress(bytes(1_000_000)) for _ in range(150)) + packer.flush()


@either_reader
def test_a_body_is_unpacked(read):
    assert read(streamed(gzip.compress(b"hello"), "gzip")) == b"hello"
    assert read(streamed(zlib.compress(b"hello"), "deflate")) == b"hello"
    assert read(streamed(b"hello", "identity")) == b"hello"
    for encoding in ("gzip", "gzip, gzip", "br"):
        with pytest.raises(UnreadableReply):
            read(streamed(b"hello", encoding))


@either_reader
def test_a_gzip_bomb_is_refused_before_it_is_inflated(read, bomb):
    tracemalloc.start()
    try:
        with pytest.raises(ReplyTooLarge, match="32 MB"):
            read(streamed(bomb, "gzip"))
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()


def test_a_certificate_file_that_is_unusable_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(InputError, match=r"REQUESTS_CA_BUNDLE: .*no certificate"):
        tls_context({"REQUESTS_CA_BUNDLE": str(tmp_path / "notes.txt")})
    with pytest.raises(InputError, match=r"SSL_CERT_FILE: .*cannot be read"):
        tls_context({"SSL_CERT_FILE": str(tmp_path / "absent.pem")})


def test_milliseconds_come_before_seconds():
    assert requested_wait({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert requested_wait({"retry-after-ms": "soon", "retry-after": "1"}) == 1


@pytest.mark.parametrize("per_second", [1, 1000])
@pytest.mark.parametrize(("from_now", "wait"), [(-2, 0), (60, 60)])
def test_a_reset_time_is_a_moment_even_when_just_past(from_now, wait, per_second):
    headers = {"x-ratelimit-reset": str((time.time() + from_now) * per_second)}
    assert requested_wait(headers) == pytest.approx(wait, abs=5)


def test_the_backoff_doubles_up_to_its_limit():
    for failures, most in [(1, 0.5), (2, 1), (4, 4), (5000, 30)]:
        assert 0.75 * most <= backoff(failures) <= most
