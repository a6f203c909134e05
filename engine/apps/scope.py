"""Which files a change may touch, and which the worktree leaves out or links.

Paths here are relative to the top of the repository, as git spells them.
"""

import fnmatch
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from llmobs_tui.engine.apps.git import FILE_MODES, Git, tree_of
from llmobs_tui.engine.apps.secrets import is_key_file
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.outputs import LABELS_SUFFIX
from llmobs_tui.engine.store.folder import HOME

CONVERSATIONS = "llmobs-conversations"  # the folder in which a proposer finds them
_NEVER_CHECKED_OUT = [
    f"**/{name}" for name in (HOME, CONVERSATIONS, "__pycache__", f"*{LABELS_SUFFIX}")
]
_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^]/]+\])")
_WILDCARD_MEANINGS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class PathSet:
    """Files, folders and globs. A folder brings everything under it."""

    def __init__(self, paths: Iterable[str] = (), globs: Iterable[str] = ()) -> None:
        globs = list(globs)
        self.files: set[str] = set()  # further ones, which may be too many for a pattern
        # A glob is also tried as a plain name: `app/[id]/page.tsx` is one.
        choices = [".*" if path == "." else re.escape(path) for path in (*paths, *globs)]
        choices += map(_glob_as_regex, globs)
        self._regex = re.compile(rf"(?:{'|'.join(choices) or '(?!)'})(?:/|\Z)", re.DOTALL)

    def __contains__(self, path: str) -> bool:
        return path in self.files or self._regex.match(path) is not None


class Scope:
    def __init__(self, root: Path, experiment: Experiment) -> None:
        self.root = root
        self._folder = experiment.folder
        config = experiment.config
        self.prefix = self._inside("The config's folder", ".")
        self.patterns = {
            written: self._inside("files_to_optimize", written)
            for written in config.files_to_optimize
        }
        self.links = [self._inside("[app] link", written) for written in config.app.link]
        data_files = (config.local_dataset_path, *experiment.data_files)
        data = [path for each in data_files for path in self._with_link_target(each)]
        self.data_globs = [
            path for each in config.data.hide for path in self._with_link_target(each)
        ]
        self.data_paths = data
        self.data_sources = [
            self._folder / each for each in data_files if each
        ]  # wherever they lie
        self.hidden = PathSet(data, [*self.data_globs, *_NEVER_CHECKED_OUT])
        self.linked = PathSet(self.links)
        self.settings = PathSet(
            [
                *self._with_link_target(experiment.path.name),
                *self._with_link_target(config.env_file),
            ]
        )
        self.wanted = PathSet(globs=self.patterns.values())
        scorers = {
            path for metric in config.output_metrics for path in self._module_files(metric.callable)
        }
        self._scorers = scorers - set(self._module_files(config.app.callable))

    def data_in_checkout(self) -> list[str]:
        found = (path for glob in self.data_globs if glob != "." for path in self.root.glob(glob))
        named = (path.relative_to(self.root).as_posix() for path in found)
        return [*self.data_paths, *self.data_globs, *named]

    def covers(self, path: str) -> bool:
        return path in self.wanted and self.why_protected(path) is None

    def withholds(self, path: str) -> bool:
        """Whether it holds cases, settings or keys."""
        return path in self.hidden or path in self.settings or is_key_file(path)

    def why_protected(self, path: str) -> str | None:
        """What keeps a path out of the scope, even when `files_to_optimize` covers it."""
        if path in self.hidden:
            return "it holds cases or run files"
        if path in self.settings:
            return "it holds the experiment's settings"
        if path in self.linked:
            return "it is under [app] link"
        return "it is a scorer" if path in self._scorers else None

    def files(self, modes: Mapping[str, str]) -> list[str]:
        """Those in scope. A symbolic link never is: an edit through it could land anywhere."""
        return sorted(p for p, mode in modes.items() if mode in FILE_MODES and self.covers(p))

    def size_at(self, sha: str) -> int:
        """The bytes of the files in scope at a commit, or without one in the working folder."""
        if not sha:
            found = (path for glob in self.patterns.values() for path in self.root.glob(glob))
            files = {file for path in found for file in (path, *path.rglob("*")) if file.is_file()}
            return sum(
                f.stat().st_size for f in files if self.covers(str(f.relative_to(self.root)))
            )
        tree = tree_of(self.root, sha)
        return sum(tree.sizes[path] for path in self.files(tree.modes))

    def from_config(self, paths: Iterable[str]) -> list[str]:
        """As the user writes them: relative to the config's folder."""
        return [posixpath.relpath(f"/{path}", f"/{self.prefix}") for path in paths]

    def locate(self, written: str) -> str | None:
        """A path of the config, or None when it lies outside the repository."""
        path = Path(os.path.normpath(self._folder / written))
        if not path.is_relative_to(self.root):
            path = path.resolve()
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else None

    def link_into_checkout(self, link: str, text: str) -> str | None:
        """Where in the checkout a symbolic link leads, if it gets there from outside of it."""
        if not posixpath.isabs(text):
            steps = posixpath.normpath(posixpath.join(posixpath.dirname(link), text))
            if steps.split("/")[0] != "..":
                return None
        return self.locate(str((self.root / link).parent / text))

    def _inside(self, setting: str, written: str) -> str:
        if (path := self.locate(written)) is None:
            raise InputError(f"{setting}: {written} lies outside the repository {self.root}.")
        return path

    def _with_link_target(self, written: str | None) -> list[str]:
        """A path, and the file behind it where it is a symbolic link."""
        if written is None:
            return []
        both = (self.locate(written), self.locate(os.path.realpath(self._folder / written)))
        return [path for path in dict.fromkeys(both) if path is not None]

    def _module_files(self, callable_name: str | None) -> list[str]:
        """Every place where the module of `module:function` may lie."""
        if callable_name is None:
            return []
        module = callable_name.rpartition(":")[0]
        if module.endswith(".py"):
            return self._with_link_target(module)
        stem = module.replace(".", "/")
        return [
            path
            for base in (self._folder, self._folder / "src", self.root, self.root / "src")
            for name in (f"{stem}.py", f"{stem}/__init__.py")
            for path in self._with_link_target(str(base / name))
        ]


def is_plain(root: Path, path: str) -> bool:
    """Whether no symbolic link lies on the way to it."""
    return os.path.realpath(root / path) == str(root / path)


def changed_files(git: Git, sha: str, modes: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The commit's files that differ now, and the new files that are not ignored."""

    # Git calls a file modified for good when its committed line ends break .gitattributes.
    def is_as_checked_out(path: str) -> bool:
        file = git.folder / path
        if not (is_plain(git.folder, path) and file.is_file()):
            return False
        mode = FILE_MODES[1] if file.stat().st_mode & stat.S_IXUSR else FILE_MODES[0]
        return modes[path] == mode and file.read_bytes() == git.file_at(sha, path)

    entries = git.records("ls-files", "-z", "-t", "--modified", "--others", "--exclude-standard")
    modified = [entry[2:] for entry in entries if entry[0] != "?"]
    new = [entry[2:] for entry in entries if entry[0] == "?"]
    return [path for path in modified if not is_as_checked_out(path)], new


def _glob_as_regex(glob: str) -> str:
    parts = _WILDCARD.split(glob)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [
        _WILDCARD_MEANINGS.get(wildcard) or fnmatch.translate(wildcard)[: -len(r"\Z")]
        for wildcard in parts[1::2]
    ]
    return "".join(parts)
