"""One way to open a run, whoever wrote it. It writes nothing and needs no model or git."""

from pathlib import Path

from llmobs_tui.engine.reports.upstream.documents import locate
from llmobs_tui.engine.reports.upstream.run import StatedRun, read_stated_run
from llmobs_tui.engine.reports.upstream.translation import Translation
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import EventList, RunView


def open_run(path: Path) -> RunView:
    """A run folder, a run id, a repository with a run, or a lone census.json.

    A run of ours is attached and still to be refreshed, so that a screen can load it in slices.
    """
    found = locate(path)
    if RunFolder(found).events.is_file():
        return RunView.attach(RunFolder(found))
    return view_of(read_stated_run(found))


def view_of(run: StatedRun) -> RunView:
    told = Translation(run)
    view = RunView(
        run.path,
        EventList(told.events),
        Inbox(_review_file(run)),
        cases={"val": told.val, "test": told.test},
    )
    view.refresh()
    if run.census is not None:
        # No event can say these: a census of ours derives them from its list of failing cases.
        *earlier, latest = view.state.censuses
        latest.failing_total = run.census.failing_total
        latest.stated_described = run.census.described
        for census, entry in zip(earlier, run.census.history, strict=False):
            census.failing_total = entry.whole("failing_total")
            census.stated_described = entry.whole("described")
    return view


def _review_file(run: StatedRun) -> Path:
    """Beside the census or the folder, never inside what is under review."""
    stem = run.path.stem if run.is_lone else run.path.name.lstrip(".")
    return run.path.with_name(f"{stem}.review.json")
