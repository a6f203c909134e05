"""The calls that it takes to run and score one case, going by the cases' own lengths."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from statistics import fmean
from typing import TypeVar

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.conversation import Message, prompt_text
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.models.estimate import USUAL_REPLY_TOKENS, Calls, Rates
from llmobs_tui.engine.store.state import Spend

TASK_TOKENS = 400  # of our own words in a prompt
_LONGEST_TRANSCRIPT_TOKENS = 50_000
_SAMPLE = 500
# For a case with no log: a user's turns, each with one tool call.
_USUAL_TURNS = 5
_USUAL_TURN: list[Message] = [
    {"role": "assistant", "content": "." * 200},
    {"role": "tool", "content": "." * 800},
    {"role": "assistant", "content": "." * 400},
    {"role": "user", "content": "." * 150},
]
# On public logs, about this share of a re-run's tool calls is not in its log.
_INVENTED = 0.5
_Item = TypeVar("_Item")


def tokens_of(*values: Json) -> float:
    return sum(len(prompt_text(value)) for value in values if value) / 4


def spread_over(items: Collection[_Item]) -> list[_Item]:
    """A sample from all parts, since a log's later conversations may be far longer."""
    return list(islice(items, 0, None, 1 + len(items) // _SAMPLE))


def reading(role: str, count: float, transcripts: Iterable[float], *beside: Json) -> Calls:
    """Calls that each read one of these transcripts, given in tokens, and the texts `beside`."""
    sizes = [min(each, _LONGEST_TRANSCRIPT_TOKENS) for each in transcripts]
    return Calls(role, count, TASK_TOKENS + tokens_of(*beside) + fmean(sizes or [0]))


def transcript_tokens(config: Config, case: Case) -> float:
    """Of what a judge or a describer reads."""
    made = _to_come(config, case) or case.expected
    return tokens_of(case.input, case.system, case.tools, case.expected, made)


def rates_of(experiment: Experiment, measured: Mapping[str, Spend] | None = None) -> Rates:
    config = experiment.config
    programs = {"tools" if config.app.prompt else "app": config.app.cost_usd}
    if stated := _scorer_costs(config):
        programs["scorer"] = fmean(stated)
    if config.proposer.command:
        programs["proposer"] = config.proposer.cost_usd
    return Rates(config.model, experiment.env, programs, measured or {})


def _scorer_costs(config: Config) -> list[float]:
    return [each.cost_usd for each in config.output_metrics if each.cost_usd]


def prompt_tokens(experiment: Experiment) -> float:
    """Of the files that a prompt app sends with every call."""
    return file_tokens(experiment, [experiment.config.app.prompt, experiment.config.app.tools])


def file_tokens(experiment: Experiment, names: Iterable[str | None]) -> float:
    paths = (experiment.folder / name for name in names if name)
    return sum(path.stat().st_size for path in paths if path.is_file()) / 4


def calls_per_case(config: Config, cases: Collection[Case], prompt: float = 0) -> list[Calls]:
    """The mean, by role. `prompt` is from `prompt_tokens`."""
    sample = spread_over(cases)
    by_role: dict[str, list[Calls]] = {}
    for case in sample:
        for calls in _running(config, case, prompt):
            by_role.setdefault(calls.role, []).append(calls)
    work = [_merged(each).times(1 / len(sample)) for each in by_role.values()]
    if judges := config.judges_per_case:
        sizes = (transcript_tokens(config, case) for case in sample)
        work.append(reading("judge", judges, sizes, config.evaluators, config.domain_notes))
    if stated := _scorer_costs(config):
        work.append(Calls("scorer", len(stated)))
    return work


def _running(config: Config, case: Case, prompt: float) -> Iterator[Calls]:
    start = tokens_of(case.input)
    sent = prompt + start + tokens_of(None if config.app.tools else case.tools)
    if config.conversation is None:
        yield Calls("app", 1, sent, max(USUAL_REPLY_TOKENS, tokens_of(case.expected)))
        return
    plays_user = config.conversation.replay == "simulated"
    plays_tools = config.app.prompt and not config.app.tool_results
    # The simulator reads the log or the scenario, and the conversation so far.
    told = TASK_TOKENS + tokens_of(case.log, case.scenario) / 2 + start
    so_far = 0.0
    if plays_user and not case.input:
        yield Calls("simulator", 1, told)
    for message in _to_come(config, case):
        is_step = message["role"] == "assistant"
        ends_turn = message["role"] == "user"
        if config.app.prompt and is_step:
            yield Calls("app", 1, sent + so_far)
        elif ends_turn and not config.app.prompt:
            yield Calls("app", 1)
        if ends_turn and plays_user:
            yield Calls("simulator", 1, told + so_far / 2)
        elif message["role"] == "tool" and plays_tools:
            yield Calls("simulator", _INVENTED, told + so_far / 2)
        elif message["role"] == "tool" and config.app.tool_results and config.app.cost_usd:
            yield Calls("tools", 1)
        so_far += tokens_of(message)


def _to_come(config: Config, case: Case) -> list[Message]:
    """What follows the input. A message of the user ends each turn, the last one too."""
    if (conversation := config.conversation) is None:
        return []
    logged = (case.log or [])[len(case.input) :] if isinstance(case.input, list) else []
    if not logged:
        has_tools = config.app.tools or case.tools
        turns = _USUAL_TURNS if conversation.replay == "simulated" else 1
        logged = (_USUAL_TURN if has_tools else _USUAL_TURN[2:]) * turns
    elif logged[-1].get("role") == "user":  # the app answers the goodbye too
        logged = [*logged, *_USUAL_TURN[2:]]
    else:
        logged = [*logged, {"role": "user", "content": ""}]
    ends = [n for n, each in enumerate(logged, 1) if each.get("role") == "user"]
    most = 1 if conversation.replay == "last-turn" else conversation.most_turns(len(ends))
    return logged[: ends[:most][-1]]


def _merged(calls: list[Calls]) -> Calls:
    counts = [each.count for each in calls]
    reads = fmean((each.reads for each in calls), counts)
    return Calls(calls[0].role, sum(counts), reads, fmean((each.writes for each in calls), counts))
