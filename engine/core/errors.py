"""Failures that a person can cause or fix, and the limits past which input is refused."""

MAX_CASES = 1_000_000
MAX_ROW_BYTES = 32_000_000  # one input row, app output or HTTP reply
MAX_JSON_DEPTH = 100
MAX_DOCUMENT_BYTES = 256_000_000  # a census.json or config.json
MAX_SCORE = 1e100  # either way from 0; squares and sums of such scores stay finite
MAX_NOTE_CHARS = 10_000
MAX_INFLATION = 500  # how many times its size an archive may unpack to, once past one row's limit


class ExpectedError(Exception):
    """Never shown as a traceback. A dialog and a terminal show the same title and message."""

    title = "Failed"

    @property
    def message(self) -> str:
        return str(self)


class InputError(ExpectedError):
    """Bad usage or input, found before anything was attempted."""

    title = "Cannot start"


class RunFailed(ExpectedError):
    """The work cannot reach its end as it is set up."""

    title = "Failed"


class RunStopped(ExpectedError):
    """The work stopped short and can be resumed: a budget, a rate limit, a person's request."""

    title = "Stopped"


def most_unpacked(packed_bytes: int) -> int:
    return max(MAX_DOCUMENT_BYTES, MAX_INFLATION * packed_bytes)
