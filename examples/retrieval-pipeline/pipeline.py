"""Answers with the best passage. A real app would hand the passages to a model here."""

from retrieval import search


def answer(question: str) -> dict[str, object]:
    passages = search(question, count=3)
    return {"output": passages[0], "trace": {"retrieved": passages}}
