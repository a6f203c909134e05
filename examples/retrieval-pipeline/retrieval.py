"""Ranks the handbook's passages by the words that they share with a question."""

from pathlib import Path

PASSAGES = Path(__file__).with_name("handbook.txt").read_text().splitlines()


def words(text: str) -> set[str]:
    return set(text.split())


def search(question: str, count: int) -> list[str]:
    asked = words(question)
    return sorted(PASSAGES, key=lambda passage: -len(asked & words(passage)))[:count]
