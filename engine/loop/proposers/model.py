"""The built-in proposer: a model reads the briefing and the files, and answers with edits."""

from pathlib import Path

from llmobs_tui.engine.loop.proposers.briefing_text import briefing_text
from llmobs_tui.engine.loop.proposers.file_edits import EditFailed, apply_file_edits
from llmobs_tui.engine.loop.proposers.proposal import Briefing, Proposal, ProposalFailed
from llmobs_tui.engine.models.chat import ChatRequest, Model
from llmobs_tui.engine.models.reply_text import objects_with, storable
from llmobs_tui.engine.storage import read_text_file
from llmobs_tui.engine.values import as_text

# About 60,000 tokens in all, which leaves room to answer in the context of common hosted models.
_FILE_CHARS = 180_000
_CASE_CHARS = 60_000
_REQUEST = """\
Answer with one JSON object and nothing else:
{"summary": "what you changed and why, in a sentence or two",
 "edits": [{"path": "a file", "old": "text that is in it exactly once", "new": "its replacement"}]}
To write a whole file, use {"path": "a file", "content": "all of its text"} as the edit."""


class ModelProposer:
    def __init__(self, model: Model) -> None:
        self._model = model

    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        contents = _files_that_fit(briefing.files, folder)
        if not contents:
            raise ProposalFailed(
                f"No file in scope is UTF-8 text of at most {_FILE_CHARS:,} characters, which is "
                "what the built-in proposer can edit. Use a proposer command."
            )
        ask = _REQUEST
        if unseen := len(briefing.files) - len(contents):
            ask = f"{unseen} of the files in scope are too long to show, or are not text.\n{ask}"
        request = ChatRequest.of(
            briefing_text(briefing, ask, contents=contents, case_chars=_CASE_CHARS)
        )
        reply = await self._model.ask(request)
        try:
            return self._apply(reply, briefing, folder)
        except EditFailed as failure:
            complaint = f"Nothing was changed: {failure} Send the whole JSON object again."
        try:
            reply = await self._model.ask(request.followed_by(reply, complaint))
            return self._apply(reply, briefing, folder)
        except EditFailed as failure:
            raise ProposalFailed(f"The model's edit failed twice: {failure}") from None

    def _apply(self, reply: str, briefing: Briefing, folder: Path) -> Proposal:
        answers = objects_with("edits", reply)
        if not answers:
            raise EditFailed('The reply holds no whole JSON object with "edits".')
        apply_file_edits(answers[-1]["edits"], folder, briefing.files)
        return Proposal(storable(as_text(answers[-1].get("summary") or "")), self._model.label)


def _files_that_fit(paths: list[str], folder: Path) -> dict[str, str]:
    """Small files go in first, so that one large file cannot crowd the others out."""
    contents, room = {}, _FILE_CHARS
    present = [path for path in paths if (folder / path).is_file()]
    for size, path in sorted(((folder / path).stat().st_size, path) for path in present):
        if size <= room and (text := read_text_file(folder / path)) is not None:
            contents[path] = text.replace("\r\n", "\n")
            room -= size
    return {path: contents[path] for path in paths if path in contents}
