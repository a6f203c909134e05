import asyncio
import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config, DataConfig, Metric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.load import load_cases
from llmobs_tui.engine.evaluation.scorers.assertions import with_rubrics_counted
from llmobs_tui.engine.evaluation.scorers.build import (
    build_scorer,
    check_references,
)
from tests.engine.models.rig import staged
from tests.support import write_files

CONFIG = """\
prompts: ['Answer in {{language}}: {{ question }}']
providers: [echo]
assertionTemplates:
  polite: {type: not-icontains, value: stupid}
defaultTest:
  vars: {language: English}
  assert:
    - $ref: '#/assertionTemplates/polite'
tests:
  - description: Capitals
    vars: {question: file://question.txt, language: [French, German], city: Lisbon}
    metadata: {channel: web}
    assert:
      - {type: contains, value: '{{city}}', metric: facts}
  - file://more/*.csv
"""
TABLE = (
    "question,__expected1,__expected2,__description,__metadata:channel,__threshold\n"
    "Is it?,no,,Short,app,\n"
    "Why?,icontains: because,grade: Gives a reason,,,0.5\n"
)
POLITE = {"type": "not-icontains", "value": "stupid"}


def load(folder, files, carry=(), **data):
    write_files(folder, files)
    path = folder / next(iter(files))
    return load_cases(path, DataConfig(**data), needs_reference=True, carry=carry)


def value(output, expected):
    scorer = build_scorer(Metric(kind="assertions"), "", None)
    result = asyncio.run(scorer.score(Case("1", "in", expected), output, None, []))
    return getattr(result, "value", None)


def test_a_config_gives_its_tests_as_cases(tmp_path):
    files = {"promptfooconfig.yaml": CONFIG, "question.txt": "Capital?\n", "more/a.csv": TABLE}
    cases = load(tmp_path, files, carry=["channel"])
    assert [case.input for case in cases] == [
        {"language": "French", "question": "Capital?"},
        {"language": "German", "question": "Capital?"},
        {"language": "English", "question": "Is it?"},
        {"language": "English", "question": "Why?"},
    ]
    assert cases[0].expected == [POLITE, {"type": "contains", "value": "Lisbon"}]
    assert cases[2].expected == [POLITE, {"type": "equals", "value": "no"}]
    assert cases[3].expected["threshold"] == 0.5
    assert cases[3].expected["assert"][2] == {"type": "llm-rubric", "value": "Gives a reason"}
    assert [case.metadata for case in cases[1:]] == [{"channel": "web"}, {"channel": "app"}, None]
    assert load(tmp_path, files, input="question")[0].input == "Capital?"
    with pytest.raises(InputError, match='need `kind = "assertions"`'):
        check_references(Metric(), cases)


TEST = {"vars": {"input": "Hi"}, "assert": [{"type": "equals", "value": "no"}]}


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "input,__expected\nHi,equals: no\n"},
        {"a.csv": "input;__EXPECTED1\r\nHi;no\r\n"},
        {"a.yaml": "- vars: {input: Hi}\n  assert:\n    - {type: equals, value: no}\n"},
        {"a.jsonl": json.dumps(TEST)},
        {"a.json": json.dumps([TEST])},
        {"a.json": json.dumps({"tests": [TEST]})},
        {"a.yml": "tests: file://b.json", "b.json": json.dumps([TEST])},
    ],
)
def test_each_form_of_a_test_is_one_case(tmp_path, files):
    assert [(c.input, c.expected) for c in load(tmp_path, files)] == [("Hi", TEST["assert"])]


def test_a_file_with_references_of_its_own_is_read_as_plain_records(tmp_path):
    plain = {"input": "Hi", "expected_output": "no"}
    assert load(tmp_path, {"a.json": json.dumps({"tests": [plain]})})[0].expected == "no"
    assert load(tmp_path, {"a.jsonl": json.dumps(TEST | plain)})[0].expected == "no"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "q,__expected\na,b\nc,similar(0.8):d\n", 'line 3: the assertion "similar" is'),
        ("a.csv", "q,__expected\na,not-contains-any:d\n", '"not-contains-any" is not'),
        ("a.csv", "q,__expected\na,file://check.py\n", '"python" is not'),
        ("a.csv", "q,__expected,__prefix\na,b,c\n", '"__prefix" is not'),
        ("a.csv", "q,__expected\na,\n", "no assertion"),
        ("a.yaml", "tests: [{assert: [{type: javascript, value: x}]}]", 'test 1: .*"javascript"'),
        ("a.yaml", "tests: [{assert: [{type: assert-set}]}]", '"assert-set"'),
        ("a.yaml", "tests: [{assert: [{type: is-json, transform: x}]}]", "`transform`"),
        ("a.yaml", "defaultTest: {options: {transform: x}}\ntests: [{vars: {}}]", "`transform`"),
        ("a.yaml", "tests: [{assert: [{type: equals, value: '{{a | trim}}'}]}]", "template"),
        ("a.yaml", "tests: [{assert: [{type: equals, value: '{{a}}'}]}]", "no variable"),
        ("a.yaml", "tests: file://make.py:tests", "make.py"),
        ("a.yaml", "tests: file://gone.csv", 'no file "gone.csv"'),
        ("a.yaml", "scenarios: [{}]", "`scenarios`"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, {name: content})


SCHEMA = {"type": "is-json", "value": {"type": "object", "required": ["a"]}}
HEAVY = [{"type": "contains", "value": "a", "weight": 3}, {"type": "contains", "value": "b"}]


@pytest.mark.parametrize(
    ("expected", "passing", "failing"),
    [
        ("icontains:lisbon", "Lisbon", "Rome"),
        ("contains:lisbon", "in lisbon", "Lisbon"),
        ("Note: Lisbon", "Note: Lisbon\n", "Lisbon"),
        ("not-regex:\\d", "none", "1"),
        ([{"type": "equals", "value": 4}], "4", "14"),
        ([{"type": "equals", "value": {"a": 1}}], '{"a":1}', "{}"),
        ("is-json", "[1]", "```json\n[1]\n```"),
        ("is-json:required: [a]", '{"a": 1}', "{}"),
        ([SCHEMA], {"a": 1}, "{}"),
        ([SCHEMA | {"type": "not-is-json"}], "{}", '{"a": 1}'),
        (HEAVY, "ab", "a"),
        ({"assert": HEAVY, "threshold": 0.75}, "a", "b"),
        ([HEAVY[0], HEAVY[1] | {"weight": 0}], "a", "b"),
    ],
)
def test_assertions(expected, passing, failing):
    assert (value(passing, expected), value(failing, expected)) == (1, 0)


@pytest.mark.parametrize(
    ("expected", "cause"),
    [("latency:5", '"latency"'), ("regex:(", "no regular"), ("is-json:type: 5", "no JSON Schema")],
)
def test_a_cell_that_cannot_be_checked_is_refused(expected, cause):
    with pytest.raises(InputError, match=cause):
        check_references(Metric(kind="assertions"), [Case("1", "in", expected)])


def test_a_rubric_goes_to_the_judge_and_is_counted(tmp_path):
    case = Case("1", "Why?", ["llm-rubric:Is kind", "contains:so", "not-llm-rubric:Is long"])
    settings = {"goal": "g", "evaluators": "e", "files_to_optimize": ["a"], "app": {"prompt": "a"}}
    config = Config.model_validate(settings | {"scorer": {"kind": "assertions"}})
    assert "judge" not in with_rubrics_counted(config, [Case("2", "", "is-json")]).model_roles
    config = with_rubrics_counted(config, [case])
    assert (config.judges_per_case, "judge" in config.model_roles) == (2, True)

    def judge(asked):
        return {"score": int("kind" in asked.block("evaluators"))}

    with staged(tmp_path, judge=judge) as (server, rig):
        scorer = build_scorer(config.scorer, "", rig.models.for_role("judge"))
        scores = [rig.run(scorer.score(case, each, None, [])).value for each in ("so", "no")]
    assert (scores, len(server.requests)) == ([1, 0], 2)
