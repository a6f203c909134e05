"""A fake pup, with the real one's traps. Its first argument, a JSON object, says which release.

It is started for every call, so it imports little and speaks HTTP by hand.
"""

import json
import os
import socket
import sys

SETUP = json.loads(sys.argv[1])
IS_OLD = SETUP["version"] in ("1.7.0", "1.8.0")
EXPERIMENTS = "/api/v2/llm-obs/v1/experiments"
SWITCHES = ("root_spans_only", "include_tree")
SPAN_TOOLS = {
    "search": ("search_llmobs_spans", "query trace_id span_kind root_spans_only limit cursor"),
    "get-trace": ("get_llmobs_trace", "trace_id include_tree"),
    "get-details": ("get_llmobs_span_details", "trace_id span_ids"),
    "get-content": ("get_llmobs_span_content", "trace_id span_id field max_tokens"),
}


def fail(message, code=1):
    print(message, file=sys.stderr)
    sys.exit(code)


def parse(arguments, allowed, required=""):
    options, positional, rest = {}, [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            positional.append(argument)
            continue
        flag, joined, value = argument.partition("=")
        name = flag[2:].replace("-", "_")
        if name not in allowed.split():
            fail(f"error: unexpected argument '{flag}' found", 2)
        options[name] = True if name in SWITCHES else value if joined else next(rest)
        if not joined and str(options[name]).startswith("-"):
            fail(f"error: unexpected argument '{options[name]}' found", 2)
    if missing := set(required.split()) - options.keys():
        fail(f"error: the following required arguments were not provided: {missing}", 2)
    return options, positional


def request(method, path, body=None):
    keys = os.environ.get("DD_API_KEY"), os.environ.get("DD_APP_KEY")
    if SETUP["sign_in"] == "valid":
        credentials = "Authorization: Bearer valid"
    elif all(keys):
        credentials = f"DD-API-KEY: {keys[0]}\r\nDD-APPLICATION-KEY: {keys[1]}"
    else:
        fail("Error: no authentication configured")
    host, port = SETUP["url"].removeprefix("http://").split(":")
    content = "" if body is None else json.dumps(body)
    try:
        link = socket.create_connection((host, int(port)))
    except OSError:
        fail("Error: error sending request\n\nCaused by:\n  Connection refused (os error 111)")
    link.sendall(
        f"{method} {path} HTTP/1.1\r\nHost: {host}\r\n{credentials}\r\nX-Client: pup\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n"
        f"Connection: close\r\n\r\n{content}".encode()
    )
    head, _, reply = link.makefile("rb").read().partition(b"\r\n\r\n")
    if f"content-length: {len(reply)}\r".encode() not in head + b"\r":
        fail("Error: error decoding response body")
    if (status := int(head.split()[1])) >= 400:
        fail(f"Error: {method} {SETUP['url']}{path} failed (HTTP {status}): {reply.decode()}")
    try:
        return json.loads(reply or "null")
    except ValueError:
        fail("Error: expected value at line 1 column 1")


def tool(name, arguments):
    return request("POST", f"/api/unstable/llm-obs-mcp/v1/{name}", arguments)


def from_file(options):
    with open(options["file"]) as file:
        return json.load(file)


def records_all(arguments):
    options, _ = parse(arguments, "dataset_id limit", "dataset_id")
    path = f"/api/unstable/llm-obs/v1/datasets/{options['dataset_id']}/records"
    records, cursor, pages = [], "", 0
    while pages < 200:
        reply = request(
            "GET", f"{path}?page[limit]={options.get('limit', 100)}&page[cursor]={cursor}"
        )
        pages += 1
        records += reply.get("data") or []
        after = reply.get("meta", {}).get("after")
        if not reply.get("data") or after in (None, "", cursor):
            break
        cursor = after
    else:
        print("warning: stopped after 200 pages", file=sys.stderr)
    return {
        "records": records,
        "returned": len(records),
        "truncated": False,
        "pages_fetched": pages,
    }


def spans(subcommand, arguments):
    name, allowed = SPAN_TOOLS[subcommand]
    options, _ = parse(arguments, f"{allowed} from to")
    options.pop("to", None)
    if options.get("from", "").startswith("now-"):
        fail("Error: invalid --from value")
    options["from"] = "now-" + options.get("from", "1h")
    if "span_ids" in options:
        options["span_ids"] = options["span_ids"].split(",")
    return tool(name, options)


def submit(arguments):
    flag = "file" if SETUP["version"] == "1.7.0" else "metrics"
    options, (experiment_id,) = parse(arguments, flag, flag)
    body = from_file(options) if flag == "file" else {"metrics": json.loads(options["metrics"])}
    return tool("submit_llmobs_experiment_events", body | {"experiment_id": experiment_id})


def llm_obs(arguments):
    match arguments:
        case ["datasets", "records-all", *rest] if not IS_OLD:
            return records_all(rest)
        case ["datasets", "records", *rest]:
            options, _ = parse(rest, "project_id dataset_id limit", "dataset_id")
            return tool("get_llmobs_dataset_records", {"dataset_id": options["dataset_id"]})
        case ["spans", subcommand, *rest] if subcommand in SPAN_TOOLS:
            return spans(subcommand, rest)
        case ["experiments", "list", *rest]:
            project_id = parse(rest, "filter_project_id")[0].get("filter_project_id")
            query = f"?filter[project_id]={project_id}" if project_id else ""
            return request("GET", EXPERIMENTS + query)
        case ["experiments", "create", *rest]:
            reply = request("POST", EXPERIMENTS, from_file(parse(rest, "file", "file")[0]))
            return fail("Error: missing field `config`") if IS_OLD else reply
        case ["experiments", "update", *rest]:
            options, (experiment_id,) = parse(rest, "file", "file")
            request("PATCH", f"{EXPERIMENTS}/{experiment_id}", from_file(options))
            updated = {"experiment_id": experiment_id, "status": "updated"}
            return fail("Error: EOF while parsing a value at line 1") if IS_OLD else updated
        case ["experiments", "events", "submit", *rest]:
            return submit(rest)
    return fail(f"error: unrecognized subcommand '{arguments[1]}'", 2)


def main(arguments):
    with open(SETUP["log"], "a") as log:
        log.write(json.dumps(arguments) + "\n")
    while SETUP["floods"]:
        getattr(sys, SETUP["floods"]).write(" " * 1_000_000)
    if "--help" in arguments:  # whatever the subcommand
        return "Usage: pup <COMMAND>"
    if arguments == ["--version"]:
        return f"pup {SETUP['version']}"
    if arguments == ["auth", "status"]:
        sign_in = SETUP["sign_in"]
        return json.dumps({"authenticated": sign_in != "no token", "status": sign_in})
    body = llm_obs(arguments[1:])
    # The variable outranks the config file.
    if (os.environ.get("DD_OUTPUT") or os.environ.get("PUP_OUTPUT") or SETUP["output"]) != "json":
        return "+-------+\n| table |\n+-------+"
    if os.environ.get("PUP_FILTER"):
        return "null"
    if SETUP["wrapped"]:
        inner = body.get("data", body) if isinstance(body, dict) else body
        body = {"status": "success", "data": inner, "metadata": {}}
    return json.dumps(body)


if __name__ == "__main__":
    print(main(sys.argv[2:]))
