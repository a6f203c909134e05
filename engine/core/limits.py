"""Input past one of these limits is refused at once, and the limit is named."""

MAX_CASES = 1_000_000
MAX_ROW_BYTES = 32_000_000  # one input row, app output or HTTP reply
MAX_JSON_DEPTH = 100
MAX_DOCUMENT_BYTES = 256_000_000  # a census.json or config.json
MAX_SCORE = 1e100  # either way from 0; squares and sums of such scores stay finite
MAX_NOTE_CHARS = 10_000
MAX_INFLATION = 500  # how many times its size an archive may unpack to, once past one row's limit


def most_unpacked(packed_bytes: int) -> int:
    return max(MAX_DOCUMENT_BYTES, MAX_INFLATION * packed_bytes)
