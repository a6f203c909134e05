"""The cases that a repository's searches have shown to proposers, which no test may hold again.

All of a search's validation cases count, since its changes were described and chosen by them.
"""

import json
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.apps.git import Git, GitFailed, Repository
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config, DataConfig
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.data.data_set import load_data_set
from llmobs_tui.engine.data.relatives import Traits, traits_of
from llmobs_tui.engine.data.split import FOUND_GROUP, split_cases
from llmobs_tui.engine.store.folder import ANY_KIND, RunFolder, home_of, list_runs
from llmobs_tui.engine.store.view import RunView


def record_shown(folder: RunFolder) -> None:
    """Call before a proposer is asked. The record outlives the folder."""
    if not (record := _records(folder.path.parents[2]) / f"{folder.path.name}.json").exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        traits = traits_of_stored(folder.read_cases("val").values())
        write_atomically(record, json.dumps(list(traits)))


def shown_cases(start: Path) -> set[Traits]:
    """Also records each search that has no record yet, such as one copied from another clone."""
    records = _records(start)
    for folder in list_runs(start, ANY_KIND):
        if folder.data("test").exists() and not (records / f"{folder.path.name}.json").exists():
            with suppress(FileNotFoundError, InputError):  # its cases are gone, or damaged
                if _asked_a_proposer(folder):
                    record_shown(folder)
    return {each for record in records.glob("*.json") for each in _read(record)}


def shown_before(experiment: Experiment, cases: Sequence[Case]) -> set[Traits]:
    """Also what a search in another clone may have shown, as no record comes along with a clone.

    That is the validation cases of each split that was committed before the app last changed.
    """
    shown, config = shown_cases(experiment.folder), experiment.config
    for (fraction, seed), sha in _earlier_splits(experiment).items():
        if (fraction, seed) != (config.data.test_fraction, config.seed):
            with suppress(InputError):  # no run could start on those
                val, _ = split_cases(_cases_at(sha, experiment) or cases, fraction, seed)
                shown |= traits_of_stored(val)
    return shown


def _earlier_splits(experiment: Experiment) -> dict[tuple[float, int], str]:
    """Each `test_fraction` and `seed`, with the last commit that had them."""
    git, name = Git(experiment.folder), experiment.path.name
    if not (app := [f":(glob){each}" for each in experiment.config.files_to_optimize]):
        return {}
    splits, last = {}, "HEAD"
    for sha in (git.text_or_none("log", "--format=%H", "--", name) or "").split():
        with suppress(GitFailed, ValueError, TypeError, AttributeError):  # it was no config then
            table = tomllib.loads(git.text("show", f"{sha}:./{name}"))
            fraction = table.get("data", {}).get("test_fraction", DataConfig().test_fraction)
            split = float(fraction), int(table.get("seed", Config.model_fields["seed"].default))
            if split not in splits and git.text("diff", "--name-only", sha, "--", *app):
                splits[split] = last
        last = f"{sha}^"
    return splits


def _cases_at(sha: str, experiment: Experiment) -> list[Case]:
    """Empty unless the data is one file that the commit has, and reads as it does today."""
    name = experiment.config.local_dataset_path or ""
    with tempfile.TemporaryDirectory() as scratch, suppress(GitFailed, InputError, OSError):
        file = Path(scratch, Path(name).name)
        file.write_bytes(Git(experiment.folder).file_at(sha, f"./{name}"))
        return load_data_set(file, experiment.config)[0]
    return []


def traits_of_stored(cases: Iterable[Case]) -> set[Traits]:
    """As the data had them, before the split gave them groups."""
    return {
        traits_of(replace(case, group=None) if FOUND_GROUP in (case.group or "") else case)
        for case in cases
    }


def _records(start: Path) -> Path:
    home = home_of(start)
    with suppress(InputError):
        if (home.parent / ".git").exists():
            return Repository.around(home.parent).own_folder / "shown"
    return home / "shown"


def _asked_a_proposer(folder: RunFolder) -> bool:
    try:
        view = RunView.attach(folder)
        while view.state.searches and not view.state.iteration and view.refresh(1000):
            pass
    except InputError:
        return True  # what a damaged run showed is not known
    return view.state.searches and view.state.iteration > 0


def _read(record: Path) -> list[Traits]:
    try:
        rows = json.loads(record.read_bytes())
        return [Traits(group, own, tuple(begun), tuple(parts)) for group, own, begun, parts in rows]
    except (ValueError, TypeError):
        raise InputError(
            f"{record} is damaged, so the cases that its run showed to a proposer are not known. "
            "Delete it: it is written again from that run's folder."
        ) from None
