"""A judge whose errors depend on the rubric's text, and logs for it to judge.

A conversation's faults are words such as FAULT-refund in the agent's turns. The judge sees a fault
only if the rubric names it, and wrongly fails a "terse" reply if the rubric asks for warmth.
"""

import json
import re

FAULTS = ("refund", "date", "rule")
BLIND = "Fail a false claim of a refund. The agent must be warm."
SHARP = "Fail a false claim of a refund, an invented date and a broken rule."


def judge_by_rubric(asked):
    rubric = asked.block("evaluators")
    seen = f"{asked.block('datapoint_input')}\n{asked.block('datapoint_output')}"
    if "UNCLEAR" in seen:
        return {"justification": "The tool's result is missing.", "score": "abstain"}
    if "GARBLE" in seen:
        return "Looks right to me."
    found = [fault for fault in re.findall(r"FAULT-(\w+)", seen) if fault in rubric]
    if "terse" in seen and "warm" in rubric:
        found.append("cold reply")
    reason = f"It has a {found[0]} fault." if found else "Nothing is wrong."
    return {"justification": reason, "score": "fail" if found else "pass"}


def fix_rubric(asked):
    """Names one fault that the disagreements show and the rubric lacks, or drops the warmth."""
    rubric, shown = asked.block("file"), re.findall(r"FAULT-(\w+)", asked.text)
    [name] = re.findall(r"^(\S+):\n<file>", asked.text, re.MULTILINE)
    if missing := [fault for fault in shown if fault not in rubric]:
        content = f"{rubric}\nFail a wrong {missing[0]}."
    else:
        content = rubric.replace(" The agent must be warm.", "")
    return {"summary": "Closer to the labels.", "edits": [{"path": name, "content": content}]}


def describe_disagreement(asked):
    return f"The judge erred; wanted {asked.block('datapoint_reference').partition(':')[0]}."


ROLES = {"judge": judge_by_rubric, "proposer": fix_rubric, "describer": describe_disagreement}


def fault_of(number):
    """Three in ten have one, of each kind in turn."""
    return FAULTS[number % 10] if number % 10 < len(FAULTS) else None


def conversation(number, mark=""):
    """The fault is in an early turn, and the last answer is harmless. One in ten is terse."""
    fault = fault_of(number)
    reply = f"FAULT-{fault}" if fault else "A terse reply." if number % 10 == 9 else "On its way."
    turns = [f"Where is order {number}?", f"{reply} {mark}".strip(), "Thanks.", "Goodbye."]
    roles = ["user", "assistant"] * 2
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    return {"id": f"c-{number:03}", "messages": messages}


def label(number, **more):
    fault = fault_of(number)
    row = {"id": f"c-{number:03}", "label": "fail" if fault else "pass"}
    return row | ({"observation": f"A wrong {fault}."} if fault else {}) | more


def add_rows(path, rows):
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_logs(folder, count, labelled, rubric=BLIND, marks=None, **more):
    """logs.jsonl, labels for the first `labelled` of them, and rubric.md."""
    add_rows(
        folder / "logs.jsonl", (conversation(n, (marks or {}).get(n, "")) for n in range(count))
    )
    add_rows(folder / "logs.jsonl.labels.jsonl", (label(n, **more) for n in range(labelled)))
    (folder / "rubric.md").write_text(rubric + "\n")
