"""A model that plays one recorded trial of each task, as both the agent and the customer.

The logs are other trials of the same tasks, so its calls miss the log as a real re-run's do.
Logs are told apart by a mark on their first turn, since several begin with the same words.
"""

import json
import re

from tests.fakes.model_server import Reply

INVENTED = "Made up by the simulator."


def marked(messages, task):
    system, first, *rest = messages
    return [system, first | {"content": f"{first['content']} (task {task})"}, *rest]


class TrialPlayer:
    def __init__(self, trials):
        """`trials` holds the messages to play, by task. Each ends when its agent falls silent."""
        self.trials = trials

    def steps(self, task):
        """The agent's messages, with a last answer where the trial was ended on a tool's result."""
        own = [each for each in self.trials[task] if each["role"] == "assistant"]
        return [*own, {"role": "assistant", "content": "Goodbye."}]

    def agent(self, asked):
        done = sum(turn["role"] == "assistant" for turn in asked.turns)
        step = self.steps(_task_of(asked))[done]
        if not step.get("tool_calls"):
            return step["content"]
        (call,) = step["tool_calls"]
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        return Reply(step["content"], tool_call=(name, arguments))

    def simulator(self, asked):
        if asked.block("new_call") is not None:
            return INVENTED
        trial = self.trials[_task_of(asked)]
        assert trial[0]["content"][:60] not in asked.text, "It was shown the agent's policy."
        said = asked.block("current_conversation").count("<user>")
        turns = [each["content"] for each in trial if each["role"] == "user"][said:]
        return {"message": turns[0] if turns else "", "done": len(turns) <= 1}


def _task_of(asked):
    return int(re.search(r"\(task (\d+)\)", asked.text)[1])
