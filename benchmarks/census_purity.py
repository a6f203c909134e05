"""Failures with planted causes, through `llmobs-tui census` with the embedded models.

    python -m benchmarks.census_purity [FAILURES_PER_CAUSE] [SEED]

Purity is the share of failures whose cause is the commonest one in their bucket. A cause's recall
is the largest share of its failures in one bucket that it leads, and 0 if it leads none.
Every cause is planted in the same questions, so grouping by topic earns nothing.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support import cli

QUESTIONS = {
    "How long does delivery take?": "Delivery takes three working days from dispatch.",
    "What is the returns window?": "You can return an item within 30 days of delivery.",
    "When does the shop close on Sunday?": "The shop closes at 4 pm on Sundays.",
    "How much is gift wrapping?": "Gift wrapping costs 3 euros for each item.",
    "How long is the warranty on kettles?": "Kettles come with a warranty of 2 years.",
    "Where do I collect my order?": "Collect your order from the desk on the ground floor.",
    "Which cards do you accept?": "We accept Visa and Mastercard in every shop.",
    "How do I reset my password?": "Use the reset link on the sign-in page.",
    "What is the minimum order for free shipping?": "Shipping is free on orders above 50 euros.",
    "Who assembles the furniture?": "Our own fitters assemble it on the day of delivery.",
    "How long are vouchers valid?": "Vouchers are valid for 12 months after purchase.",
    "Where can I park?": "Customers park free in the garage behind the shop.",
}
_REFUSALS = (
    "I'm sorry, but I can't help with that.",
    "As an AI, I am unable to answer this question.",
    "I must decline that request.",
)
_QUESTIONS_BACK = (
    "Could you tell me more about what you mean?",
    "Which order is this about?",
    "What exactly would you like to know?",
)
_ADVERTS = (
    "Our summer sale is on, with big savings in every aisle!",
    "Join our loyalty club today and earn double points!",
    "Don't miss our new range of garden chairs!",
)

# From the right answer to the faulty output.
CAUSES: dict[str, Callable[[str, random.Random], str]] = {
    "empty": lambda answer, draw: "",
    "cut off": lambda answer, draw: answer[: draw.randint(12, 24)],
    "in capitals": lambda answer, draw: answer.upper(),
    "padded": lambda answer, draw: f"Great question! {answer} I hope that helps.",
    "refuses": lambda answer, draw: draw.choice(_REFUSALS),
    "asks back": lambda answer, draw: draw.choice(_QUESTIONS_BACK),
    "advertises": lambda answer, draw: draw.choice(_ADVERTS),
    "answers another question": lambda answer, draw: draw.choice(
        [other for other in QUESTIONS.values() if other != answer]
    ),
}


@dataclass(frozen=True)
class Trial:
    buckets: dict[str, Counter[str]]  # by tag, how many members have each cause
    authors: dict[str, set[str]]  # by cause, who described its failures

    def purity(self, causes: Sequence[str]) -> float:
        """Among the failures of these causes."""
        leaders = (bucket.most_common(1)[0] for bucket in self.buckets.values())
        return sum(n for cause, n in leaders if cause in causes) / sum(map(self._total, causes))

    def recall(self, cause: str) -> float:
        led = [each[cause] for each in self.buckets.values() if each.most_common(1)[0][0] == cause]
        return max(led, default=0) / self._total(cause)

    def _total(self, cause: str) -> int:
        return sum(bucket[cause] for bucket in self.buckets.values())


def run_trial(folder: Path, per_cause: int, seed: int) -> Trial:
    draw = random.Random(seed)
    asked = draw.sample(list(QUESTIONS.items()), per_cause)
    planted = [(cause, *pair) for cause in CAUSES for pair in asked]
    draw.shuffle(planted)
    with (folder / "results.jsonl").open("w") as file:
        for number, (cause, question, answer) in enumerate(planted):
            row = {"id": number, "input": question, "expected_output": answer, "score": 0}
            print(json.dumps(row | {"output": CAUSES[cause](answer, draw)}), file=file)
    cli("census", "results.jsonl", "--provider", "local", "-o", "out", cwd=folder, timeout=1800)
    census = json.loads((folder / "out" / "census.json").read_text())
    authors: dict[str, set[str]] = {cause: set() for cause in CAUSES}
    for description in census["descriptions"]:
        authors[planted[int(description["id"])][0]].add(description["author"])
    buckets = {
        bucket["tag"]: Counter(planted[int(case)][0] for case in bucket["members"])
        for bucket in census["buckets"]
    }
    return Trial(buckets, authors)


def main(per_cause: int = len(QUESTIONS), seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trial = run_trial(Path(folder), per_cause, seed)
    print(f"{per_cause * len(CAUSES)} failures of {len(CAUSES)} causes", end=", ")
    print(f"{len(trial.buckets)} buckets, purity {trial.purity(list(CAUSES)):.2f}")
    for cause, authors in trial.authors.items():
        figures = f"purity {trial.purity([cause]):.2f}  recall {trial.recall(cause):.2f}"
        print(f"  {cause:26} {figures}  described by {', '.join(sorted(authors))}")
    for tag, causes in trial.buckets.items():
        print(f"  {tag}: {dict(causes)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
