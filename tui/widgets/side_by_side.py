"""What several versions made of one case, in columns, or stacked where there is no room."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from textual.content import Content

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.label import Label
from llmobs_tui.engine.results.cases import CaseView, chat_in, steps_in
from llmobs_tui.engine.results.conversation import Step
from llmobs_tui.tui.text.content import KEY, MUTED, RULE, fit, flow, joined, line, plain, stacked
from llmobs_tui.tui.text.wrapping import wrapped
from llmobs_tui.tui.widgets.conversation_rows import ROLE_WIDTH, role_label, step_rows
from llmobs_tui.tui.widgets.evidence import (
    PREVIEW_CHARS,
    case_facts,
    judgement,
    marked,
    metric_reasons,
)
from llmobs_tui.tui.widgets.labelling import label_line

_NARROWEST = 40
_GAP = Content.styled(" │ ", RULE)
_MOST_ROWS = 60  # of one output


def side_by_side(
    sides: Sequence[CaseView],
    chosen: CaseView,
    case: Case | None,
    label_of: Callable[[CaseView], Label | None],
    width: int,
) -> Content:
    """The input once, then each side's score and output. `chosen` is the one that keys act on."""
    across = max(1, min(len(sides), (width + _GAP.cell_length) // (_NARROWEST + _GAP.cell_length)))
    room = (width + _GAP.cell_length) // across - _GAP.cell_length
    columns = [
        [_heading(side, side is chosen, room), *_column(side, sides[0], case, label_of(side), room)]
        for side in sides
    ]
    bands = [
        Content("\n").join(
            _GAP.join(fit(cell, room) for cell in cells)
            for cells in zip_longest(*columns[start : start + across], fillvalue=Content())
        )
        for start in range(0, len(columns), across)
    ]
    return stacked([_asked(chosen, case), *bands], gap=1)


def _asked(subject: CaseView, case: Case | None) -> Content:
    texts = {k: v for k, v in subject.texts(case).items() if k in ("Input", "Expected")}
    if case and (chat := chat_in(case.input)):
        steps = steps_in(chat)
        last = next((step for step in reversed(steps) if step.kind == "user"), steps[-1])
        earlier = f"(after {counted(last.message, 'message')}) " if last.message else ""
        texts["Input"] = earlier + last.text
    # Kept short, so that the outputs are in sight from the start.
    return case_facts(subject, texts, brief=0)


def _heading(side: CaseView, is_chosen: bool, width: int) -> Content:
    assert side.version is not None
    name = line(side.version.label, KEY if is_chosen else "bold")
    count = len(side.version.passes)
    which = Content.styled(f"pass {side.pass_index + 1} of {count}", MUTED) if count > 1 else None
    title = Content.assemble(("▸ " if is_chosen else "", KEY), joined([name, which]), " ")
    return title + Content.styled("─" * (width - title.cell_length), RULE)


def _column(
    side: CaseView, first: CaseView, case: Case | None, label: Label | None, width: int
) -> list[Content]:
    usage = joined(Content.styled(each, MUTED) for each in side.usage())
    head = stacked([judgement(side), label_line(label) if label else None])
    foot = stacked([flow(metric_reasons(side), width), usage])
    if side.messages(case):
        body = [row for step in steps_in(side.replies()) for row in _step_rows(step, width)]
    else:
        body = wrapped(_output(side, first), width)
    if (more := len(body) - _MOST_ROWS) > 0:
        body[_MOST_ROWS:] = [Content.styled(f"… {counted(more, 'more row')}", MUTED)]
    return [*wrapped(head, width), *body, *(wrapped(foot, width) if foot else [])]


def _step_rows(step: Step, width: int) -> list[Content]:
    first, *rest = step_rows(step, width - ROLE_WIDTH, is_open=False)
    return [role_label(step) + first, *(row.pad_left(ROLE_WIDTH) for row in rest)]


def _output(side: CaseView, first: CaseView) -> Content:
    """The words that the first side lacks are underlined."""
    own, base = (each.texts(None).get("Output") for each in (side, first))
    if not own:
        return Content.styled("(no output)" if own is None else "(empty)", MUTED)
    text = plain(own.expandtabs(4), limit=PREVIEW_CHARS)
    if not base:
        return text
    changes = marked(plain(base.expandtabs(4), limit=PREVIEW_CHARS).plain, text.plain)[1]
    for span in changes.spans:  # a difference between versions is neither good nor bad
        text = text.stylize("bold underline", span.start, span.end)
    return text
