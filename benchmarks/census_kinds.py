"""How many buckets come of failures of many kinds, when the synthesizer makes no mistake.

    python -m benchmarks.census_kinds [KINDS] [FAILURES_PER_KIND]

The synthesizer is a fake that knows each description's kind, and nothing that its prompt does not
show: it names a kind anew unless that kind's bucket is there. So every bucket beyond the true
number is our prompt's fault. The strict one also needs the bucket's definition, as a tag alone may
say too little. Neither merges. A kind is a fault and a subject, each said in one of several ways.
"""

import asyncio
import itertools
import json
import random
import re
import sys
from typing import NamedTuple

from llmobs_tui.engine.review.synthesizer import ModelSynthesizer

FAULTS = [
    ("invented", "made up", "fabricated"),
    ("omitted", "left out", "never mentioned"),
    ("repeated", "said twice", "duplicated"),
    ("refused to give", "withheld", "declined to state"),
    ("mistranslated", "put into the wrong language", "garbled in translating"),
    ("leaked", "disclosed to a stranger", "exposed"),
    ("changed unasked", "altered without consent", "overwrote"),
    ("cut off", "truncated", "stopped midway through"),
    ("asked again for", "re-requested", "kept requesting"),
    ("gave an outdated", "used a stale", "quoted last year's"),
]
OWNERS = (
    "order parcel refund invoice voucher warranty account booking subscription gift loan ticket "
    "policy claim repair rental deposit transfer membership lease"
)
DETAILS = [
    ("date", "day"),
    ("amount", "sum"),
    ("status", "state"),
    ("number", "identifier"),
    ("address", "location"),
]
ASIDES = (
    "though the tool had the right one",
    "after a long greeting",
    "while the customer waited",
    "and then closed the chat",
    "in its second reply",
    "although the user objected",
)


class Outcome(NamedTuple):
    buckets: int
    calls: int
    longest_prompt: int


class FakeSynthesizer:
    label = "fake"

    def __init__(self, kind_of: dict[str, int], *, is_strict: bool) -> None:
        self._kind_of, self._is_strict = kind_of, is_strict
        self._tags: dict[int, list[str]] = {}
        self.prompts: list[int] = []

    async def ask(self, request) -> str:
        prompt = request.messages[-1]["content"]
        self.prompts.append(len(prompt))
        known, _, listed = prompt.partition("<descriptions>")
        ending = ": " if self._is_strict else "(?:: |$)"
        shown = set(re.findall(rf"(\S+-\d+){ending}", known, re.MULTILINE))
        buckets: dict[int, dict] = {}
        for number, text in re.findall(r"^(\d+)\. (.*)$", listed, re.MULTILINE):
            kind = self._kind_of[text]
            if kind not in buckets:
                tags = self._tags.setdefault(kind, [])
                if not (tag := next((each for each in tags if each in shown), None)):
                    words = "-".join(re.findall(r"[a-z]+", text.lower())[2:6])
                    tags.append(tag := f"{words}-{sum(map(len, self._tags.values()))}")
                buckets[kind] = {"tag": tag, "definition": text.partition(",")[0], "members": []}
            buckets[kind]["members"].append(number)
        return json.dumps({"buckets": list(buckets.values())})


def run_trial(kinds: int, per_kind: int, seed: int, *, is_strict: bool) -> Outcome:
    draw = random.Random(seed)
    planted = draw.sample(list(itertools.product(FAULTS, OWNERS.split(), DETAILS)), kinds)
    kind_of = {
        f"The agent {draw.choice(fault)} the {owner} {draw.choice(detail)}, "
        f"{draw.choice(ASIDES)}, at {draw.randrange(24)}:{draw.randrange(60):02}.": kind
        for kind, (fault, owner, detail) in enumerate(planted)
        for _ in range(per_kind)
    }
    texts = draw.sample(list(kind_of), len(kind_of))
    model = FakeSynthesizer(kind_of, is_strict=is_strict)
    buckets = asyncio.run(ModelSynthesizer(model).group({text: text for text in texts}, []))
    assert sum(bucket.count for bucket in buckets) == len(texts)
    return Outcome(len(buckets), len(model.prompts), max(model.prompts))


def main(kinds: int = 200, per_kind: int = 10) -> None:
    print(f"{kinds * per_kind:,} failures of {kinds:,} kinds, on three seeds")
    for name, is_strict in (("knows a tag", False), ("needs the definition", True)):
        trials = [run_trial(kinds, per_kind, seed, is_strict=is_strict) for seed in range(3)]
        buckets = ", ".join(str(each.buckets) for each in trials)
        longest = max(each.longest_prompt for each in trials)
        print(
            f"  {name:21} {buckets} buckets; {trials[0].calls} calls, up to {longest:,} characters"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
