import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs.additions import Addition
from tests.projects import router_project, tickets

HEAD = '# Mine.\nlocal_dataset_path = "cases.jsonl"  # from March\n'
APP = '\n[app]  # the router\ncallable = "router:route"\n'
FORMS = {
    "none yet": HEAD + APP,
    "tables": HEAD
    + APP
    + '\n[[metrics]]  # first\nname = "a"\nlatency = true\n\n[gate]\nmin_score = 0.1  # low\n'
    + '\n[variants.old]\nenv = { A = "1" }  # once\n',
    "inline": HEAD
    + 'metrics = [\n  { name = "a", latency = true },  # first\n]\ngate = { min_score = 0.1 }\n'
    + 'variants = { old = { env = { A = "1" } } }\n'
    + APP,
    "dotted": HEAD + 'gate.min_score = 0.1  # low\nvariants.old.env.A = "1"\n' + APP,
    "dotted, above": 'variants.old.env.A = "1"\n' + HEAD + APP,
    "windows": (HEAD + APP).replace("\n", "\r\n").rstrip(),
}


def config_with(folder, text):
    path = router_project(folder, cases=tickets(10)) / "experiment.toml"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_each_is_added_and_every_comment_stays(tmp_path, text):
    path = config_with(tmp_path, text)
    before = load_experiment(path, searches=False).config
    Addition.metric(path, "regex").save({"name": "short", "pattern": '^\\w+"?$', "min": "0.5"})
    Addition.gate(path).save({"min_score": "0.9", "max_broken": "2"})
    Addition.variant(path).save({"name": "top 5", "env": "TOP_K=5 TONE='very dry'"})
    config = load_experiment(path, searches=False).config
    assert config.metrics[:-1] == before.metrics and config.app == before.app
    assert (config.metrics[-1].pattern, config.metrics[-1].min) == ('^\\w+"?$', 0.5)
    assert (config.gate.min_score, config.gate.max_broken) == (0.9, 2)
    assert [*config.variants] == [*before.variants, "top 5"]
    assert config.variants["top 5"].env == {"TOP_K": "5", "TONE": "very dry"}
    comments = [line[line.index("#") :] for line in text.splitlines() if "#" in line]
    assert all(each in path.read_text() for each in comments)


@pytest.mark.parametrize(
    ("addition", "answers", "why"),
    [
        (Addition.gate, {"min_score": "0,9"}, "with no comma"),
        (Addition.gate, {"must_pass": "absent"}, "absent"),
        (Addition.variant, {"name": "old", "env": "A=2"}, "already"),
        (Addition.variant, {"name": "b", "env": "OPENAI_API_KEY=abc"}, "never written"),
        (Addition.variant, {"name": "", "env": "A=2"}, "Fill in Name"),
        (lambda path: Addition.metric(path, "judge"), {"name": "b", "evaluators": "x"}, "model"),
    ],
)
def test_what_could_not_be_evaluated_is_not_saved(tmp_path, addition, answers, why):
    path = config_with(tmp_path, FORMS["tables"])
    with pytest.raises(InputError, match=why):
        addition(path).save(answers)
    assert path.read_text() == FORMS["tables"]
