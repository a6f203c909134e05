"""Finds files of the worktree that quote test cases, such as a second copy of the data."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from llmobs_tui.engine.base.values import Json, listed
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.repo.git import GitFailed
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.repo.scope import Scope
from llmobs_tui.engine.store.events import Noticed

_MOST_SOUGHT = 40  # git's search slows with each text, and a copy of the data shows in any sample
_SHORTEST_QUOTE = 12  # shorter texts turn up by chance
_LONGEST_QUOTE = 200
# Between these characters, CSV and JSON both spell a text as it is.
_ESCAPED = re.compile(r'["\\\x00-\x1f]')


def find_leaks(
    repo: Repository, experiment: Experiment, sha: str, test_cases: Sequence[Case]
) -> list[Noticed]:
    """The notice names files and counts, and no case."""
    sample = test_cases[:: -(-len(test_cases) // _MOST_SOUGHT) or 1]
    quotes = _quotes(sample)
    scope = Scope(repo.root, experiment)
    found: dict[str, set[str]] = defaultdict(set)
    for path, quote in _search(repo, sha, quotes, skipped=scope.data_paths):
        if path not in scope.hidden:
            found[path].add(quote)
    if not found:
        return []
    paths = sorted(found, key=lambda path: -len(found[path]))
    counts = [
        f"{shown} ({len(found[path])} of {len(sample)} looked for)"
        for path, shown in zip(paths, scope.from_config(paths), strict=True)
    ]
    message = (
        f"Test cases are quoted in files that a proposer can read: {listed(counts)}. "
        "Add such a file to [data] hide, or take the cases out of it."
    )
    return [Noticed(key="leak", message=message)]


def _quotes(cases: Sequence[Case]) -> set[str]:
    """For each case, the longest stretch of its input that no other sampled case shares."""
    stretches = [set(_stretches(case.input)) for case in cases]
    quotes = set()
    for own in stretches:
        others = [each for each in stretches if each != own]
        if distinct := own.difference(*others):
            quotes.add(max(sorted(distinct), key=len))
    return quotes


def _stretches(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        for part in map(str.strip, _ESCAPED.split(value[:10_000])):
            if len(part) >= _SHORTEST_QUOTE:
                yield part[-_LONGEST_QUOTE:]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _stretches(item)


def _search(
    repo: Repository, sha: str, quotes: set[str], skipped: list[str]
) -> Iterator[tuple[str, str]]:
    if not quotes:
        return
    options = ("-I", "-F", "-o", "-z", "--no-color", "--no-line-number", "--no-column", "-f", "-")
    excluded = [f":(exclude,literal){path}" for path in skipped]
    sought = "\n".join(quotes).encode(errors="replace")
    try:
        output = repo.git.run("grep", *options, sha, "--", *excluded, stdin=sought)
    except GitFailed:
        return  # how `git grep` says that it found nothing
    for line in output.decode(errors="replace").split("\n")[:-1]:
        path, _, quote = line.removeprefix(f"{sha}:").partition("\0")
        yield path, quote
