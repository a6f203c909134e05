"""How each step of a conversation is drawn, and its outcome."""

from textual.content import Content

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.steps import Step, in_brief, laid_out
from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.content import BAD, MUTED, fit, joined, line, printable, wrapped
from llmobs_tui.tui.text.markdown import highlighted, markdown_rows

ROLE_WIDTH = 7
_MOST_DRAWN = 20_000  # characters of one text; the pager has the rest
_TOOL = "$secondary"
_ROLES = {
    "system": ("system", MUTED),
    "user": ("user", "bold $primary"),
    "assistant": ("agent", "bold $accent"),
    "reasoning": ("thinks", MUTED),
    "tool": ("tool", _TOOL),
}


def folds(step: Step) -> bool:
    return step.kind in ("system", "reasoning", "tool")


def role_label(step: Step) -> Content:
    name, style = _ROLES[step.kind]
    if step.is_error:
        name, style = "error", f"bold {BAD}"
    elif step.kind == "assistant" and step.role != "assistant":
        name = step.role
    return fit(line(name, style), ROLE_WIDTH - 1) + " "


def step_rows(step: Step, width: int, *, is_open: bool, words: str = "") -> list[Content]:
    """Wherever `words` stand, they are highlighted."""
    if folds(step) and not is_open:
        return [highlighted(_call_line(step, width), words)]
    if step.kind != "tool":
        if not step.text.strip():
            return [Content.styled("(empty)", MUTED)]
        rows = _text_rows(step.text, width, words, is_markdown=step.kind != "user")
        style = "$primary" if step.kind == "user" else MUTED if folds(step) else ""
        return [row.stylize_before(style) for row in rows] if style else rows
    style = BAD if step.is_error else _TOOL
    name = highlighted(line(f"▾ {step.tool}", f"bold {style}"), words)
    given = _text_rows(laid_out(step.arguments), width - 2, words) if step.arguments else []
    arguments = [row.pad_left(2) for row in given]
    first, *rest = (
        row.stylize_before(BAD if step.is_error else MUTED)
        for row in _text_rows(laid_out(_result(step)), width - 2, words)
    )
    result = [Content.styled("→ ", style) + first, *(row.pad_left(2) for row in rest)]
    # Long arguments would push an error out of sight.
    return [name, *result, *arguments] if step.is_error else [name, *arguments, *result]


def outcome_lines(conversation: Conversation) -> list[Content]:
    """What the source says of it."""
    score = conversation.score
    judged = joined(
        [
            None if score is None else Content.assemble(("score ", MUTED), (f"{score:g}", "bold")),
            line(conversation.reason),
        ]
    )
    lines = [judged]
    if conversation.error is not None:
        lines.insert(0, line(f"✗ Ended in an error: {conversation.error}", f"bold {BAD}"))
    if conversation.expected is not None:
        lines.append(Content.styled("expected ", MUTED) + line(conversation.expected))
    return [each for each in lines if each]


def _call_line(step: Step, width: int) -> Content:
    if step.kind != "tool":
        size = Content.styled(f" {counted(len(step.text), 'character')}", MUTED)
        return fit(line(f"▸ {step.text[:1000]}", MUTED), width - size.cell_length) + size
    name = line(f"▸ {step.tool}", f"bold {BAD}" if step.is_error else _TOOL)
    arguments = line(in_brief(step.arguments))
    result = line(in_brief(_result(step), step.arguments) or "{}", BAD if step.is_error else MUTED)
    # Each gets what the other leaves. Of a failed call, the error matters most.
    room = width - name.cell_length - 5
    share = max(room // 5 if step.is_error else room * 3 // 5, room - result.cell_length, 1)
    arguments = arguments.truncate(share, ellipsis=True)
    return fit(Content.assemble(name, ("(", MUTED), arguments, (") → ", MUTED), result), width)


def _result(step: Step) -> str:
    return "(no result in the log)" if step.result_message is None else step.text or "(empty)"


def _text_rows(text: str, width: int, words: str, *, is_markdown: bool = False) -> list[Content]:
    """Of a huge text, the start, or else the part around the words that were looked for."""
    text, start = redact(text), 0
    if words and (place := text.lower().find(words.lower())) + len(words) > _MOST_DRAWN:
        start = max(place - 500, 0)
    part = printable(text[start : start + _MOST_DRAWN]).expandtabs(4).strip("\n")
    if is_markdown:
        rows = markdown_rows(part, width, words)
    else:
        rows = wrapped(highlighted(Content(part), words), width)
    after = len(text) - start - _MOST_DRAWN
    return [*_left_out(start, width), *rows, *_left_out(after, width)]


def _left_out(count: int, width: int) -> list[Content]:
    if count <= 0:
        return []
    words = f"… {counted(count, 'more character')}. o opens the whole text."
    return wrapped(Content.styled(words, "italic $warning"), width)
