import pytest

from tests.projects import ROUTER, router_project
from tests.support import cli, cli_json, git, write_files


@pytest.fixture
def project(tmp_path):
    router_project(tmp_path)
    write_files(tmp_path, {"rules.txt": "invoice billing\nparcel shipping\n"})
    git(tmp_path, "commit", "-qam", "Route parcels")
    return tmp_path


def test_a_gain_passes_and_a_regression_fails(project):
    better = cli_json("compare", "HEAD~", "HEAD", cwd=project)
    assert (better["regression"], len(better["fixed"]), better["paired"]["n"]) == (False, 20, 100)
    assert better["paired"]["delta"] == pytest.approx(0.2)
    worse = cli("compare", "HEAD", "HEAD~", "--val-only", "--runs", "1", cwd=project, expect=1)
    assert "77 cases" in worse.stdout and worse.stdout.endswith("Significant regression.\n")
    assert git(project, "branch", "--format=%(refname:short)") == "main"


def test_crashing_is_a_regression(project):
    write_files(
        project,
        {
            "router.py": ROUTER
            + "\ndef route(t, old=route):\n    assert 'parcel' not in t\n    return old(t)\n"
        },
    )
    git(project, "commit", "-qam", "Crash on parcels")
    result = cli_json("compare", "HEAD~", "HEAD", "--runs", "1", cwd=project, expect=1)
    assert (result["paired"]["delta"], len(result["newly_unscored"])) == (0, 20)


def test_an_unknown_ref_is_bad_usage(project):
    assert "nowhere is no commit" in cli("compare", "HEAD", "nowhere", cwd=project, expect=2).stderr
