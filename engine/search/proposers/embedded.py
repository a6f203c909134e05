"""A proposer that needs no key.

The small model cannot rewrite a file without losing text, so it writes one line, and code puts
that into a file.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.errors import MAX_ROW_BYTES
from llmobs_tui.engine.core.files import read_text_file
from llmobs_tui.engine.core.values import on_one_line
from llmobs_tui.engine.models.local.files import chat_model
from llmobs_tui.engine.models.local.generation import LineTask, LineWriter, embed_through, excerpt
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.search.proposers.proposal import Briefing, Proposal, ProposalFailed

_PROSE_SUFFIXES = ("", ".txt", ".md", ".prompt", ".rst", ".j2", ".jinja", ".jinja2")
_LONGEST_PATTERN = 1000
_OPENING = r"""[\s\-*"'(\[{]*"""
_SEPARATOR = r"""["']?\s*(?:->|=>|→|[:=,;|\t])\s*["']?"""
_CLOSING = r"""["'][)\]}]?,?\s*|\s*"""
# With these gone, a phrase cannot break out of a string, a CSV cell or a format field.
_UNSAFE_IN_PHRASE = re.compile(r"[^\w\s'’$€£%&/.?!-]")


@dataclass(frozen=True)
class TextFile:
    name: str
    path: Path
    lines: list[str]  # with their endings

    @property
    def is_prose(self) -> bool:
        return self.path.suffix.lower() in _PROSE_SUFFIXES

    def insert(self, after: int, line: str) -> None:
        """Put a line after the first `after` ones, keeping every other byte of the file."""
        ending = "\r\n" if self.lines and self.lines[0].endswith("\r\n") else "\n"
        head, tail = "".join(self.lines[:after]), "".join(self.lines[after:])
        if head and not head.endswith("\n"):
            head += ending
        self.path.write_bytes((head + line + ending + tail).encode())


@dataclass(frozen=True)
class Slot:
    """A place for a line that holds one phrase."""

    file: TextFile
    after: int
    before_phrase: str
    after_phrase: str

    def line(self, phrase: str) -> str:
        words = on_one_line(_UNSAFE_IN_PHRASE.sub(" ", phrase))
        if self.before_phrase.endswith("'"):
            words = words.replace("'", "’")
        return self.before_phrase + words + self.after_phrase if words else ""


def read_text_files(folder: Path, names: Sequence[str]) -> list[TextFile]:
    files = []
    for name in names:
        path = folder / name
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_ROW_BYTES:
            continue
        if (text := read_text_file(path)) is not None:
            files.append(TextFile(name, path, re.findall(r"[^\n]*\n|[^\n]+", text)))
    return files


def slot_for_examples(files: Sequence[TextFile], label: str) -> Slot | None:
    return _beside_examples(files, label) or _in_prompt(files, label)


def _beside_examples(files: Sequence[TextFile], label: str) -> Slot | None:
    """After the last line that pairs this label with a phrase, and in the shape of that line."""
    by_file = [list(_paired_lines(file, label)) for file in files]
    slots = max(by_file, key=len, default=[])
    return slots[-1] if slots else None


def _in_prompt(files: Sequence[TextFile], label: str) -> Slot | None:
    """The end of a prompt that names this label among its choices."""
    named = re.compile(rf"(?<!\w){re.escape(label)}(?!\w)")
    for file in files:
        if file.is_prose and any(map(named.search, file.lines)):
            return Slot(file, len(file.lines), 'For an input like "', f'", answer {label}.')
    return None


def _paired_lines(file: TextFile, label: str) -> Iterator[Slot]:
    name = re.escape(label)
    phrase = r"""[^\s"'\[{(](?:[^"]*[^\s"'])?""" if file.is_prose else r"""\w[^"(){}\[\]]*?"""
    shapes = (
        re.compile(f"({_OPENING}{name}{_SEPARATOR}){phrase}({_CLOSING})"),
        re.compile(f"({_OPENING}){phrase}({_SEPARATOR}{name}(?:{_CLOSING}))"),
    )
    for number, line in enumerate(file.lines, 1):
        if label not in line or len(line) > _LONGEST_PATTERN:
            continue
        text = line.rstrip("\r\n").removeprefix("\ufeff")
        if pair := shapes[0].fullmatch(text) or shapes[1].fullmatch(text):
            before, after = pair.groups()
            is_table = file.path.suffix.lower() in (".csv", ".tsv")
            # In code, only a quoted phrase is text, and only an item with a comma can be followed.
            is_item = before.endswith(('"', "'")) and after.rstrip().endswith(",")
            if file.is_prose or is_table or is_item:
                yield Slot(file, number, before, after)


_DRAFTS = 3
_MOST_CASES_ASKED_ABOUT = 6
_PART_CHARS = 400

_SHORTEN = LineTask(
    "Rewrite the message as one short phrase with the same meaning. Do not answer it.",
    [
        (
            "Message: Hi there, I borrowed a novel last month and I can't find it anywhere at "
            "home, what do I owe you?\nShort phrase:",
            "I can't find a book I borrowed",
        ),
        (
            "Message: Would it be at all possible to bring my dog along on the ferry on Sunday? "
            "Thanks!\nShort phrase:",
            "Can I bring my dog on the ferry?",
        ),
    ],
    max_tokens=28,
)
_WRITE_RULE = LineTask(
    "Write one instruction that would make an assistant avoid this fault.",
    [
        (
            "Wanted: The pool opens at 7 am.\n"
            "Fault: The output praises swimming and gives no time.\nInstruction:",
            "When asked for a time, state the time and nothing else.",
        ),
        (
            "Wanted: Emma was written by Jane Austen.\n"
            "Fault: The output sends the user elsewhere and gives no name.\nInstruction:",
            "Answer the question yourself, and never send the user elsewhere.",
        ),
    ],
    max_tokens=40,
)


class EmbeddedProposer:
    """Adds an example of a label that the app misses, or else one instruction."""

    def __init__(self, meter: Meter, *, name: str | None = None) -> None:
        self._meter = meter
        self._writer = LineWriter(chat_model(name), meter, "proposer")

    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        files = read_text_files(folder, briefing.files)
        failures = _untried_failures(briefing)
        for label, _ in Counter(map(_label_of, failures)).most_common():
            if label and (slot := slot_for_examples(files, label)):
                missed = [each for each in failures if _label_of(each) == label]
                return await self._add_example(slot, label, missed, briefing.domain_notes)
        if prose := [file for file in files if file.is_prose]:
            longest = max(prose, key=lambda file: len(file.lines))
            return await self._add_instruction(longest, failures, briefing)
        raise ProposalFailed(
            "The embedded model can only add a line to a prompt or other plain text, or beside "
            "lines that pair a label with a phrase, and no file in scope is either. "
            "Set [model.proposer] to a larger model, or give [proposer] a command."
        )

    async def _add_example(
        self, slot: Slot, label: str, failures: Sequence[Failure], notes: Sequence[str]
    ) -> Proposal:
        """One only: several at once make a label attract its neighbours' cases.

        An example near the middle of the failures is the likeliest to fix the others.
        """
        inputs = [excerpt(failure.input, _PART_CHARS) for failure in failures]
        vectors = await embed_through(self._meter, "proposer", inputs)
        middle = vectors.mean(axis=0)
        present = {line.strip().casefold() for line in slot.file.lines}
        drafts: list[tuple[str, str]] = []
        for index in (-vectors @ middle).argsort(kind="stable")[:_MOST_CASES_ASKED_ABOUT]:
            question = f"Message: {inputs[index]}\nShort phrase:"
            phrase = await self._writer.write(_SHORTEN, question, notes)
            if (line := slot.line(phrase)) and line.strip().casefold() not in present:
                drafts.append((failures[index].id, phrase))
            if len(drafts) == _DRAFTS:
                break
        if not drafts:
            raise ProposalFailed(f'The embedded model wrote no new example for "{label}".')
        # The model sometimes answers a message, or drops its point. Such a draft lies further out.
        written = await embed_through(self._meter, "proposer", [phrase for _, phrase in drafts])
        case, phrase = drafts[(written @ middle).argmax()]
        slot.file.insert(slot.after, slot.line(phrase))
        summary = f'Add an example of "{label}" to {slot.file.name}, from {_cite(case)}: {phrase}'
        return Proposal(summary, self._writer.label)

    async def _add_instruction(
        self, file: TextFile, failures: Sequence[Failure], briefing: Briefing
    ) -> Proposal:
        for failure in failures[:_MOST_CASES_ASKED_ABOUT]:
            wanted = briefing.evaluators if failure.expected is None else failure.expected
            fault = briefing.descriptions.get(failure.id) or (
                f'The output is "{excerpt(failure.output, _PART_CHARS)}". {failure.justification}'
            )
            question = (
                f"Wanted: {excerpt(wanted, _PART_CHARS)}\n"
                f"Fault: {excerpt(fault, 2 * _PART_CHARS)}\nInstruction:"
            )
            rule = await self._writer.write(_WRITE_RULE, question, briefing.domain_notes)
            is_known = any(rule in line for line in file.lines) or any(
                rule in attempt.summary for attempt in briefing.attempts
            )
            if not is_known and not rule.endswith("…"):
                file.insert(len(file.lines), rule)
                summary = f"Add an instruction to {file.name}, from {_cite(failure.id)}: {rule}"
                return Proposal(summary, self._writer.label)
        raise ProposalFailed("The embedded model wrote no instruction that has not been tried.")


def _untried_failures(briefing: Briefing) -> list[Failure]:
    """The target's, or else any. The model is greedy: a case would give the same line again."""
    cited = "\n".join(attempt.summary for attempt in briefing.attempts)
    untried = [
        failure
        for failure in briefing.failures
        if failure.score is not None and _cite(failure.id) not in cited
    ]
    if not untried:
        raise ProposalFailed(
            "The embedded model has no failure left to write a line from: it cannot fix a "
            "crash, and earlier changes have used the others."
        )
    target = next((each.members for each in briefing.buckets if each.tag == briefing.target), [])
    return [failure for failure in untried if failure.id in target] or untried


def _label_of(failure: Failure) -> str:
    is_plain = isinstance(failure.expected, str | int)
    return excerpt(failure.expected, _PART_CHARS) if is_plain else ""


def _cite(case: str) -> str:
    return f"case [{case}]"
