"""The code that is scored is the candidate's, however the user's environment points at theirs."""

import compileall
import py_compile
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from llmobs_tui.engine.apps.app import AppUnusable
from tests.engine.apps.rig import ask, project
from tests.support import git

FINDER = """
import sys, importlib.util
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "desk":
            return importlib.util.spec_from_file_location(name, {init!r})
sys.meta_path.insert(0, Finder)
"""


def own_environment(root):
    venv.create(root / ".venv", symlinks=True)
    return Path(sysconfig.get_path("purelib", vars={"base": root / ".venv"}))


def install(style, package, site):
    if style == "path":
        (site / "desk.pth").write_text(str(package.parent))
    elif style == "finder":
        (site / "desk_finder.py").write_text(FINDER.format(init=str(package / "__init__.py")))
        (site / "desk.pth").write_text("import desk_finder")
    elif style == "links":
        shutil.copytree(package, site / "desk", copy_function=lambda a, b: Path(b).symlink_to(a))
    else:
        shutil.copytree(package, site / "desk")


@pytest.mark.parametrize(
    ("style", "home"),
    [
        ("path", "src/desk"),
        ("path", "python/lib/desk"),
        ("finder", "src/desk"),
        ("finder", "code"),
        ("links", "code"),
        ("copy", "lib/desk"),
    ],
)
def test_an_installed_project_is_imported_from_the_worktree(tmp_path, style, home):
    source = "import sys\ndef run(_):\n from desk.rules import TEAM\n return [TEAM, sys.prefix]"
    files = {f"{home}/__init__.py": "", f"{home}/rules.py": "TEAM = 'old'", ".gitignore": ".venv"}
    root = project(tmp_path, source, **files)
    install(style, root / home, own_environment(root))
    candidate = {f"{home}/rules.py": "TEAM = 'new'"}
    outcome = ask(root, [0], app={"python": None}, candidate=candidate)
    assert outcome.outputs == [["new", str(root / ".venv")]]


def test_an_absolute_import_path_is_led_to_the_worktree(tmp_path):
    lib = tmp_path / "my project" / "lib"
    source = f"import sys; sys.path.insert(0, {str(lib)!r})\nfrom rules import run"
    root = project(tmp_path, source, **{"lib/rules.py": "run = lambda _: 'old'"})
    assert ask(root, [0], candidate={"lib/rules.py": "run = lambda _: 'new'"}).outputs == ["new"]


@pytest.mark.parametrize(
    "source",
    [
        "def run(_):\n try: return open({file!r}).read()\n except Exception: return 'hidden'",
        "import sys, importlib.util as u\nspec = u.spec_from_file_location('rules', {file!r})\n"
        "run = str; sys.modules['rules'] = u.module_from_spec(spec)\n"
        "spec.loader.exec_module(sys.modules['rules'])",
    ],
    ids=["read", "loaded"],
)
def test_reading_the_checkouts_copy_of_a_file_in_scope_stops_the_run(tmp_path, source):
    file = str(tmp_path / "my project" / "rules.py")
    root = project(tmp_path, source.format(file=file), **{"rules.py": "TEAM = 1"})
    py_compile.compile(file)
    with pytest.raises(AppUnusable, match=r"rules\.py from your checkout"):
        ask(root, [0])


def test_no_bytecode_is_read_or_written(tmp_path):
    source = "import glob, rules\ndef run(_): return [rules.TEAM, glob.glob('__pycache__/*')]"
    root = project(tmp_path, source, **{"rules.py": "TEAM = 'old'"})
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(root, quiet=1, invalidation_mode=unchecked)
    git(root, "add", "-A")
    git(root, "commit", "-m", "With bytecode")
    assert ask(root, [0], candidate={"rules.py": "TEAM = 'new'"}).outputs == [["new", []]]


def test_a_python_command_imports_the_candidate_too(tmp_path):
    source = """
        import json, sys, desk
        for line in sys.stdin:
            print(json.dumps({"id": json.loads(line)["id"], "output": [desk.TEAM, sys.prefix]}))
    """
    files = {"pyproject.toml": "", "src/desk/__init__.py": "TEAM = 'old'", ".gitignore": ".venv"}
    root = project(tmp_path, source, **files)
    install("path", root / "src/desk", own_environment(root))
    app = {"python": None, "command": ["python", "app.py"]}
    outcome = ask(root, [0], app=app, candidate={"src/desk/__init__.py": "TEAM = 'new'"})
    assert outcome.outputs == [["new", str(root / ".venv")]]


@pytest.mark.parametrize("name", ["lib.desk:Desk.run", "lib/desk.py:Desk.run"])
def test_a_function_is_named_by_module_or_by_file(tmp_path, name):
    desk = "from .rules import TEAM\nclass Desk:\n run = staticmethod(lambda _: TEAM)"
    files = {"lib/__init__.py": "", "lib/desk.py": desk, "lib/rules.py": "TEAM = 'cards'"}
    app = {"callable": name, "python": sys.executable}
    assert ask(project(tmp_path, "", **files), [0], app=app).outputs == ["cards"]
