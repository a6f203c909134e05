"""The fake's REST routes and its MCP server, which is a real one built with the SDK."""

import inspect
import json

from mcp import types
from mcp.server.lowlevel import Server
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.fakes.datadog.account import PROJECT_ID, Refused, require
from tests.fakes.datadog.tools import Tools

MCP_PATH = "/v1/mcp"
MCP_VERSION = "0.9.1"
_UNSTABLE, _V2 = "/api/unstable/llm-obs/v1", "/api/v2/llm-obs/v1"


def build_app(account):
    tools = Tools(account)
    app = _mcp_server(tools).streamable_http_app(streamable_http_path=MCP_PATH, json_response=True)
    api = _Api(account, tools)
    for method, path, handler in [
        ("GET", _V2 + "/projects", api.projects),
        ("GET", _UNSTABLE + "/datasets/{id}/records", api.records),
        ("GET", _V2 + "/spans/events", api.spans),
        ("GET", _V2 + "/experiments", api.experiments),
        ("POST", _V2 + "/experiments", api.create),
        ("PATCH", _V2 + "/experiments/{id}", api.update),
        ("POST", _UNSTABLE + "/experiments/{id}/events", api.events),
        ("POST", "/api/unstable/llm-obs-mcp/v1/{tool}", api.tool),
    ]:
        app.router.routes.append(Route(path, _endpoint(handler), methods=[method]))
    return app


def _endpoint(handler):
    async def endpoint(request):
        try:
            return await handler(request)
        except Refused as refusal:
            errors = [{"title": "Refused", "detail": refusal.detail}]
            return JSONResponse({"errors": errors}, refusal.status)

    return endpoint


def _use(tools, name, arguments):
    named = {"since" if key == "from" else key: value for key, value in arguments.items()}
    return getattr(tools, name)(**named)


def _mcp_server(tools):
    def parameters(name):
        names = inspect.signature(getattr(tools, name)).parameters
        return {"from" if each == "since" else each: {} for each in names} | {"telemetry": {}}

    async def list_tools(context, params):
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=name, input_schema={"type": "object", "properties": parameters(name)}
                )
                for name in vars(Tools)
                if not name.startswith("_")
            ]
        )

    async def call_tool(context, params):
        arguments = dict(params.arguments)
        try:
            require(arguments.keys() <= parameters(params.name).keys(), "unknown argument")
            require(arguments.pop("telemetry", {}).get("intent"), "telemetry.intent is required")
            text, failed = json.dumps(_use(tools, params.name, arguments)), False
        except Refused as refusal:
            text, failed = f"HTTP {refusal.status}: {refusal.detail}", True
        content = [types.TextContent(type="text", text=text)]
        return types.CallToolResult(content=content, is_error=failed)

    return Server("datadog", version=MCP_VERSION, on_list_tools=list_tools, on_call_tool=call_tool)


def _resource(kind, resource_id, fields):
    attributes = {name: value for name, value in fields.items() if name != "id"}
    return {"id": resource_id, "type": kind, "attributes": attributes}


async def _attributes(request):
    require(request.headers.get("content-type") == "application/json", "not JSON", 415)
    data = (await request.json())["data"]
    require(data["type"] == "experiments", "wrong type")
    return data["attributes"]


class _Api:
    def __init__(self, account, tools):
        self._account, self._tools = account, tools

    def _page(self, items, request):
        query = request.query_params
        return self._account.page(items, query.get("page[limit]", 10), query.get("page[cursor]"))

    async def projects(self, request):
        return JSONResponse({"data": [_resource("projects", PROJECT_ID, {"name": "desk"})]})

    async def records(self, request):
        page, after = self._page(self._account.records(request.path_params["id"]), request)
        data = [_resource("datasets", record["id"], record) for record in page]
        return JSONResponse({"data": data, "meta": {"after": after}})

    async def spans(self, request):
        query = request.query_params
        filters = {name: query.get(f"filter[{name}]") for name in ("ml_app", "trace_id")}
        found = self._account.spans_since(query.get("filter[from]", "now-15m"), **filters)
        page, after = self._page(found, request)
        meta = {"status": "done", "page": {"after": after} if after else None}
        return JSONResponse(
            {"data": [_resource("span", s["span_id"], s) for s in page], "meta": meta}
        )

    async def experiments(self, request):
        query = request.query_params
        data = [
            _resource("experiments", each, fields)
            for each, fields in reversed(self._account.experiments.items())
            if query.get("filter[id]", each) == each
            and query.get("filter[project_id]", PROJECT_ID) == fields["project_id"]
        ]
        return JSONResponse({"data": data, "meta": {"after": ""}})

    async def create(self, request):
        fields = await _attributes(request)
        created = self._account.create_experiment(fields["name"], fields["project_id"])
        stored = self._account.experiments[created]  # which has no "config"
        return JSONResponse({"data": _resource("experiments", created, stored)})

    async def update(self, request):
        self._account.update_experiment(request.path_params["id"], await _attributes(request))
        return Response(status_code=200)

    async def events(self, request):
        fields, experiment_id = await _attributes(request), request.path_params["id"]
        require(fields["scope"] == "experiments", "wrong scope")
        no_span = {"metric_source": "summary", "span_id": "", "trace_id": ""}
        for metric in fields["metrics"]:
            for name, value in (no_span | {"experiment_id": experiment_id}).items():
                require(metric.pop(name, None) == value, f"wrong {name}")
        self._account.submit(experiment_id, fields["metrics"])
        return Response(status_code=202)

    async def tool(self, request):
        return JSONResponse(_use(self._tools, request.path_params["tool"], await request.json()))
