"""The one proposer of every arm of the gain benchmark. Run as a script, it is a proposer command.

It needs the standard library alone, because GEPA's environment imports it too.
"""

import json
import sys
from collections import Counter
from pathlib import Path

PHRASES_A_STEP = 5


def new_lines(phrases: str, failures: list[dict], tried: Counter[str]) -> list[str]:
    """Lines to append to `phrases`: the first of the least tried failures, as examples.

    It neither groups nor ranks them. Where a change aims is up to the optimiser that lists them.
    """
    present = set(phrases.splitlines())
    lines = (f"{each['expected']} | {' '.join(each['input'].split())}" for each in failures)
    absent = [line for line in dict.fromkeys(lines) if line not in present]
    return sorted(absent, key=lambda line: tried[line])[:PHRASES_A_STEP]


def appended(phrases: str, lines: list[str]) -> str:
    return phrases + "".join(f"{line}\n" for line in lines)


def main() -> None:
    briefing, file = json.load(sys.stdin), Path("phrases.txt")
    summaries = (attempt["summary"] for attempt in briefing["attempts"])
    tried = Counter(line for summary in summaries for line in summary.splitlines())
    phrases = file.read_text(encoding="utf-8")
    lines = new_lines(phrases, briefing["failures"], tried)
    file.write_text(appended(phrases, lines), encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
