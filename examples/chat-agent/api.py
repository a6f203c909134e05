"""The agent behind HTTP: `uvicorn api:app`. With CHAT_LOG set, it logs each message there."""

import json
import os

from agent import respond
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()


class Chat(BaseModel):
    messages: list[dict]
    conversation_id: str = "anonymous"
    channel: str = "web"


@app.post("/chat")
def chat(request: Chat):
    steps = respond(request.messages)
    if path := os.environ.get("CHAT_LOG"):
        about = {"conversation_id": request.conversation_id, "channel": request.channel}
        with open(path, "a") as log:
            log.writelines(json.dumps(about | m) + "\n" for m in [request.messages[-1], *steps])
    return {"output": steps[-1]["content"], "trace": steps[:-1]}
