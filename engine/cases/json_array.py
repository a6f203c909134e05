"""Cutting a JSON array into its items as it is read, so that a large one is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from llmobs_tui.engine.json_input import ROW_TOO_LONG, TOO_DEEP
from llmobs_tui.engine.limits import MAX_ROW_BYTES

_BLOCK = 65_536
_LONGEST_TOKEN = 16  # a fault this near the end of a block may be a word that the block cut
_SPACE = re.compile(r"\s*")
_SKIMMER = json.JSONDecoder(strict=False)


class ArrayReader:
    """After a ValueError, `line` is where the fault lies."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    def opens_array(self) -> bool:
        return self._take("[")

    def items(self) -> Iterator[str]:
        """The text of each item. While one is handed out, `line` is where it starts."""
        while not self._take("]"):
            end = self._end_of_item()
            yield self._text[self._position : end]
            self._advance(end)
            if not self._take(",") and self._peek() != "]":
                raise self._fault("Expecting ',' delimiter")
        if self._peek():
            raise self._fault("Extra data")

    def _end_of_item(self) -> int:
        while True:
            try:
                end = _SKIMMER.raw_decode(self._text, self._position)[1]
            except RecursionError:
                raise ValueError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_TOKEN
                if not (near_end or "Unterminated" in error.msg) or not self._read_on():
                    self._advance(error.pos)
                    raise
            else:
                return end

    def _read_on(self) -> bool:
        rest = self._text[self._position :]
        if len(rest) > MAX_ROW_BYTES:
            raise ValueError(ROW_TOO_LONG)
        if block := self._file.read(max(_BLOCK, len(rest))):
            self._text, self._position = rest + block, 0
        return bool(block)

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._advance(space.end())
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def _take(self, sign: str) -> bool:
        found = self._peek() == sign
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _fault(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._text, self._position)
