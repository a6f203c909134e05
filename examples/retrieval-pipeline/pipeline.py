"""Hands the best passages to a model. It knows nothing of being evaluated."""

from openai import OpenAI
from retrieval import search

client = OpenAI(base_url="http://127.0.0.1:8080/v1", api_key="unused")


def answer(question: str) -> str:
    passages = "\n".join(search(question, count=2))
    reply = client.chat.completions.create(
        model="default",
        messages=[
            {"role": "system", "content": f"Answer briefly, from these passages:\n{passages}"},
            {"role": "user", "content": question},
        ],
    )
    return reply.choices[0].message.content or ""
