"""The manual's links lead somewhere, its examples run, and its reference is the code's."""

import json
import re
import runpy
import shlex
import shutil
import tomllib
from importlib.util import find_spec
from itertools import pairwise, zip_longest
from typing import get_args
from urllib.parse import unquote, urlsplit

import pytest
import tomlkit
from markdown_it import MarkdownIt
from pydantic import BaseModel

from llmobs_tui.engine.core.label import Label
from tests.fakes.datadog.server import FakeDatadog
from tests.fakes.intake import Intake
from tests.fakes.model_server import ModelServer
from tests.reader import Reader, blocks_of
from tests.support import REPOSITORY, git, make_repository, write_files
from tests.test_examples import AGENT

EXAMPLES = REPOSITORY / "examples"
PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted((REPOSITORY / "docs").glob("*.md")),
    EXAMPLES / "README.md",
    *sorted(EXAMPLES.glob("*/README.md")),
]


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    return [link for each in inline if (link := each.attrGet("href") or each.attrGet("src"))]


def anchors_of(page):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    tokens, anchors, slugs = tokens_of(page), set(), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slugs.count(slug)}" if slug in slugs else slug)
            slugs.append(slug)
    return anchors


def resolves(page, link):
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = page.parent / unquote(parts.path) if parts.path else page
    if not parts.fragment:
        return target.exists()
    return target.is_file() and unquote(parts.fragment) in anchors_of(target)


def broken_links(page):
    return [link for link in links_of(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = "# A\n\n[1](#a) [2](b.md#the-gate) [3](b.md#code) ![4](c.png) `[5](d.md)` [6](#b)\n"
    write_files(tmp_path, {"a.md": page, "b.md": "## The `[gate]`\n\n```sh\n# code\n```\n"})

    assert broken_links(tmp_path / "a.md") == ["b.md#code", "c.png", "#b"]


def test_every_example_is_listed():
    listed = re.findall(r"^\| \[?`([\w-]+)`", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    folders = [each.name for each in EXAMPLES.iterdir() if each.is_dir()]

    assert sorted(listed) == sorted(name for name in folders if name[0] not in "._")


MANUAL = sorted((REPOSITORY / "docs").glob("*.md"))
# test_tutorial.py follows the first. The commands of the others are CI itself, and the benchmarks.
TRIED_ELSEWHERE = ("start.md", "architecture.md", "figures.md")


def test_the_manual_is_short_and_each_page_opens_with_an_example():
    texts = [page.read_text() for page in MANUAL]
    assert len(texts) <= 15 and len(" ".join(texts).split()) <= 22_000
    assert all("```" in text.partition("\n## ")[0] for text in texts)


def test_the_reference_is_the_codes_and_has_every_key():
    made = runpy.run_path(str(REPOSITORY / "docs/reference.py"))
    assert made["PAGE"].read_text() == made["text"](), "Run python docs/reference.py."
    for table in (table for tables, _ in made["TABLES"].values() for table in tables):
        rest = vars(table)["__annotations__"].keys() - made["documented"](table).keys()
        assert not [name for name in rest if not is_table(table.model_fields[name].annotation)]


def is_table(kind):
    return (isinstance(kind, type) and issubclass(kind, BaseModel)) or any(
        map(is_table, get_args(kind))
    )


def test_the_commands_for_contributors_are_those_of_ci_and_the_benchmarks():
    scripts = (REPOSITORY / ".ci/run").read_text()
    for page in TRIED_ELSEWHERE[1:]:
        for _, _, block in blocks_of(REPOSITORY / "docs" / page):
            assert all(name in scripts for name in re.findall(r"^scripts/\w+", block, re.M))
            assert all(map(find_spec, re.findall(r"python -m ([\w.]+)", block)))


@pytest.mark.parametrize(
    "page", [each for each in MANUAL if each.name not in TRIED_ELSEWHERE], ids=lambda p: p.name
)
def test_each_command_and_config_runs(page, tmp_path):
    """In a clone. A config with no name is laid over the folder's, table by table."""
    shutil.copytree(EXAMPLES, tmp_path / "clone/examples")
    clone = make_repository(tmp_path / "clone", {})
    git(clone, "commit", "--allow-empty", "-m", "Again")
    (tmp_path / "codex").write_text(AGENT)
    (tmp_path / "codex").chmod(0o755)
    answers = {"app": "KD-4821", "judge": {"justification": "So.", "score": 1}}
    edit = {"path": "rubric.md", "content": "Be strict."}
    answers["proposer"] = {"summary": "Stricter.", "edits": [edit]}
    with ModelServer(**answers) as models, Intake() as intake, FakeDatadog() as datadog:
        env = {f"{name}_BASE_URL": models.url for name in ("OPENAI", "ANTHROPIC")}
        env |= {"DD_TRACE_AGENT_URL": intake.url, **datadog.env(tmp_path)}
        env |= {"BASE": "HEAD~1", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
        reader, blocks = Reader(clone, tmp_path, **env), blocks_of(page)
        for (language, name, text), following in zip_longest(blocks, blocks[1:]):
            if language == "toml":
                save_config(reader.folder / (name or "experiment.toml"), text, datadog, bool(name))
                if following is None or following[0] != "sh":
                    reader.types(f"llmobs-tui eval {name}")
            elif name:
                (reader.folder / name).write_text(text)
            elif language == "python":
                reader.types(shlex.join(["python", "-c", text.replace("  # ", " # ")]))
            elif language == "json":
                Label.from_row(json.loads(text))
            else:
                commands = re.findall(r"run: (llmobs-tui .*)", text) or text.splitlines()
                for line in commands:
                    reader.types(line)


def save_config(path, text, datadog, is_whole):
    config = tomllib.loads("" if is_whole else path.read_text()) | tomllib.loads(text)
    if "dataset_id" in config:
        del config["local_dataset_path"]
        config["datadog"] |= datadog.settings()
        datadog.account.datasets[config["dataset_id"]] = [
            {
                "id": f"r{n}",
                "input": {"message": f"Order kd-{n:04}?"},
                "expected_output": f"KD-{n:04}",
            }
            for n in range(config["expected_count"])
        ]
    path.write_text(tomlkit.dumps(config))
