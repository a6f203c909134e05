"""One invented run, as each generation of the upstream skill would have written it.

Six validation tickets. The baseline gets two or three right, depending on the pass; iteration 1
gets five and is kept; iteration 2 gets four and is discarded. A sample maps file names to content.
"""

import json
from pathlib import Path

SHAS = ["a" * 40, "b" * 40, "c" * 40]
TICKETS = {
    "v-1": ("Where is my parcel?", "shipping"),
    "v-2": ("I cannot log in", "accounts"),
    "v-3": ("Refund my order", "billing"),
    "v-4": ("I want my money back", "billing"),
    "v-5": ("Hola, no funciona el botón", "engineering"),
    "v-6": ("Do you ship to Oslo?", "shipping"),
}
TEST_TICKETS = {"h-1": ("A sealed question", "sales"), "h-2": ("Another sealed one", "billing")}
SCORES = [[1, 1, 0, 0, 0, 1], [1, 1, 1, 1, 0, 1], [1, 0, 1, 1, 0, 1]]


def data(tickets):
    return [
        {"id": c, "input": text, "expected_output": team} for c, (text, team) in tickets.items()
    ]


def results(iteration):
    return [
        {
            "id": case,
            "input": text,
            "output": team if score else "sales",
            "score": float(score),
            "justification": "Matches." if score else "Wrong queue.",
        }
        for (case, (text, team)), score in zip(TICKETS.items(), SCORES[iteration], strict=True)
    ]


def _spread(iteration, q1, median):
    values = [float(score) for score in SCORES[iteration]]
    counts = {"n": 6, "zero": values.count(0), "perfect": values.count(1)}
    return {"values": values, **counts, "min": 0, "q1": q1, "median": median, "q3": 1, "max": 1}


def _rows():
    times = {"time_start": "2026-08-03T09:10:00Z", "time_end": "2026-08-03T09:16:30Z"}
    baseline = {"decision": "baseline", "basis": "baseline", "score": 0.4444}
    kept = {"decision": "kept", "basis": "significant", "is_best": True, "significant": True}
    kept |= {"before_score": 0.4444, "after_score": 0.8333, "delta": 0.3889, "best_score": 0.8333}
    kept |= {"after_stdev": 0.0, "best_stdev": 0.0786, "se_diff": 0.0454, "t_stat": 8.57}
    lost = {"decision": "discarded", "basis": "regression", "is_best": False, "significant": True}
    lost |= {"before_score": 0.8333, "after_score": 0.6667, "delta": -0.1667, "best_score": 0.8333}
    lost |= {"after_stdev": 0.0, "best_stdev": 0.0, "se_diff": 0.0, "t_stat": None}
    spreads = [_spread(0, 0, 0), _spread(1, 1, 1), _spread(2, 0, 1)]
    return [
        {"iteration": n, "sha": SHAS[n], "reasoning": f"Row {n}.", **times, **row}
        | {"score_distribution": spreads[n]}
        for n, row in enumerate([baseline, kept, lost])
    ]


def census():
    texts = {
        "v-3": "Sent a refund to sales.",
        "v-4": "Chose sales.",
        "v-5": "Spanish; chose sales.",
    }
    return {
        "failing_total": 3,
        "described": 3,
        "descriptions": [{"id": c, "score": 0.0, "description": t} for c, t in texts.items()],
        "buckets": [
            {"tag": "refunds", "count": 2, "examples": ["v-3", "v-4"], "definition": "To sales."},
            {"tag": "not_english", "count": 1, "examples": ["v-5"], "definition": "Unread."},
        ],
    }


def pr_87():
    rows = _rows()
    in_result = "before_score after_score after_stdev delta best_stdev se_diff t_stat significant "
    in_result += "reasoning best_score is_best"
    calibration = {"runs_pilot": 3, "runs_final": 3, "baseline_stdev": 0.0786, "min_delta": 0.0393}
    return {
        "config.json": {
            "repo_url": "https://example.com/desk.git",
            "base_branch": "main",
            "files_to_optimize": ["route.py"],
            "goal": "Send more tickets to the right queue",
            "evaluators": "1 if the queue matches, else 0",
            "domain_notes": ["Refunds belong to billing."],
            "datadog_backend": "mcp",
            "max_iterations": 2,
            "max_runs": 3,
            "runs": 3,
            "min_delta": 0.0393,
            "iteration_results": rows,
            "final_result": {
                "baseline_score": 0.4444,
                "best_score": 0.8333,
                "best_iteration": 1,
                "best_sha": SHAS[1],
                "iterations_run": 2,
                "stop_reason": "max_iterations",
                "reasoning": "Refunds now reach billing.",
                "noise_calibration": calibration | {"run_means": [0.5, 0.3333, 0.5]},
            },
        },
        "census.json": census(),
        "result.json": {key: rows[2][key] for key in in_result.split()} | {"runs": 3},
        "eval_results.jsonl": results(2),
        "data.jsonl": data(TICKETS | TEST_TICKETS),
        "data.val.jsonl": data(TICKETS),
        "data.test.jsonl": data(TEST_TICKETS),
    }


def without(value, *keys):
    """The same, with these keys gone at every depth."""
    if isinstance(value, dict):
        return {key: without(each, *keys) for key, each in value.items() if key not in keys}
    return [without(each, *keys) for each in value] if isinstance(value, list) else value


def rows_of(sample):
    return sample["config.json"]["iteration_results"]


def pr_84():
    sample = without(pr_87(), "domain_notes", "datadog_backend", "n", "zero", "perfect")
    rows_of(sample)[0]["score_distribution"]["median"] = 0.5  # interpolated
    sample["census.json"] = {"buckets": without(census()["buckets"], "definition")}
    return sample


def pr_83():
    return without(pr_84(), "score_distribution", "time_start", "time_end")


def pr_78():
    return without(pr_83(), "max_runs", "significant", "basis")


def pr_76():
    sample = without(pr_78(), "runs", "t_stat", "se_diff", "best_stdev", "noise_calibration", "id")
    sample["config.json"] |= {"reps": 3, "min_delta": 0.02}
    rows_of(sample)[1]["noise_band"] = 0.0786
    sample["census.json"] = {
        "wrong_reasoning": {"count": 2, "examples": [2, 3]},
        "format/parse": {"count": 1, "examples": [4]},
    }
    return sample


def first_draft():
    split_and_census = ("data.val.jsonl", "data.test.jsonl", "census.json")
    return without(pr_76(), "reps", "noise_band", "after_stdev", "min_delta", *split_and_census)


def intermediate():
    sample = without(pr_87(), "data.jsonl", "data.val.jsonl", "data.test.jsonl")
    sample["config.json"] |= {"runtime": "node", "harness_path": "eval_harness.mjs"}
    return sample


def _block(before, after, scored):
    moved = {"before": before, "after": after, "delta": round(after - before, 4)}
    return moved | {"stdev": 0.0, "se_diff": 0.0, "t_stat": None, "scored": scored, "errored": 0}


def newest():
    sample = without(pr_87(), "eval_results.jsonl")
    common = {"headline_split": "test", "runs": 3, "min_delta": 0.02, "reasoning": "Why."}
    rows = [
        {"decision": "baseline", "val": {"after": 0.5, "scored": 6}, "test": {"after": 0.0}},
        {"decision": "kept", "basis": "significant", "significant": True, "change": "Add refunds"}
        | {"val": _block(0.5, 0.8333, 6), "test": _block(0.0, 0.5, 2)},
        {"decision": "discarded", "basis": "unreplicated", "significant": True}
        | {"val": _block(0.8333, 0.6667, 6), "test": _block(0.5, 1.0, 2)},
    ]
    rows = [{"iteration": n, "sha": SHAS[n], **common, **row} for n, row in enumerate(rows)]
    bootstrap = {"delta": 0.5, "ci_95": [0.0, 1.0], "p_two_sided": 0.5, "n_paired": 2}
    sample["config.json"] |= {
        "goal": {"text": "Route well", "target": "score", "direction": "higher", "hold": []},
        "split_mode": "val_test",
        "min_delta": 0.02,
        "iteration_results": rows,
        "final_result": {
            "val": {"case_count": 6, "baseline_score": 0.5, "best_score": 0.8333, "delta": 0.3333},
            "test": {
                "baseline_score": 0.0,
                "best_score": 0.5,
                "delta": 0.5,
                "bootstrap": bootstrap,
            },
            "best_iteration": 1,
            "best_sha": SHAS[1],
            "merge_recommendation": "do_not_merge_within_noise",
        },
    }
    sample["result.json"] = without(rows[2], "iteration", "sha")
    sample["eval_results.val.jsonl"] = [
        row | {"split": "val", "rep": rep, "iteration": 2} for rep in range(3) for row in results(2)
    ]
    return sample


def write(parent, sample):
    """As `.auto_experiment` in `parent`."""
    folder = Path(parent, ".auto_experiment")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in sample.items():
        parts = content if name.endswith(".jsonl") else [content]
        lines = (json.dumps(part, ensure_ascii=False) + "\n" for part in parts)
        (folder / name).write_text("".join(lines), encoding="utf-8")
    return folder


def write_census(parent, document):
    path = Path(parent, "census.json")
    path.write_text(json.dumps(document))
    return path


def messages(findings, level):
    return "\n".join(finding.message for finding in findings if finding.level == level)


def put(document, path, value):
    """Sets the value at a path such as `config.json/iteration_results/1/delta`."""
    *steps, last = (int(s) if s.lstrip("-").isdigit() else s for s in path.split("/"))
    inner = document
    for step in steps:
        inner = inner[step]
    inner[last] = value
    return document
