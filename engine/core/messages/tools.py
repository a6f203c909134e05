"""The definitions of tools, from any provider's or framework's shape to OpenAI's."""

from collections.abc import Iterator

from llmobs_tui.engine.core.messages.fields import at, first_of, items_of, mapping, payload
from llmobs_tui.engine.core.values import Fields, Json

_LISTS = ("tools", "functions", "functionDeclarations", "function_declarations", "function_tools")
_HOLDERS = ("toolConfig", "config", "kwargs", "invocation_params", "model_parameters")
_SCHEMAS = (
    *("parameters", "input_schema", "inputSchema", "parameters_json_schema"),
    *("parametersJsonSchema", "params_json_schema", "args_schema"),
)


def tool_definitions(value: Json) -> list[Fields]:
    """From a list of definitions, or a request that has one. Of two with one name, the first."""
    found: dict[str, Fields] = {}
    for function in _in_list(value) if isinstance(value := payload(value), list) else _in(value):
        found.setdefault(function["name"], {"type": "function", "function": function})
    return list(found.values())


def _in(request: Json) -> Iterator[Fields]:
    fields = mapping(request)
    for name in _LISTS:
        listed = payload(fields.get(name))
        if isinstance(listed, dict):  # the AI SDK keeps them by name
            listed = [
                {"name": key} | each for key, each in listed.items() if isinstance(each, dict)
            ]
        yield from _in_list(items_of(listed))
    for name in _HOLDERS:
        if isinstance(fields.get(name), dict):
            yield from _in(fields[name])
    for name in ("messages", "input", "output"):
        if isinstance(fields.get(name), list):
            yield from _in_list([each for each in fields[name] if _offers(each)])


def _offers(item: Json) -> bool:
    """Some logs list what is on offer among the messages."""
    is_listed = at(item, "role") == "tool" and isinstance(item.get("content"), dict)
    return is_listed or isinstance(at(item, "tools"), list)


def _in_list(items: list[Json]) -> Iterator[Fields]:
    for item in map(payload, items):
        if not isinstance(item, dict):
            continue
        if any(isinstance(item.get(name), list) for name in _LISTS):
            yield from _in(item)
        elif "role" in item:
            content = mapping(item.get("content"))
            if at(content, "function", "parameters") or at(content, "input_schema"):
                yield from _function(content)
        else:
            yield from _function(item)


def _function(tool: Fields) -> Iterator[Fields]:
    """A provider's own tools, such as its web search, have no definition to keep."""
    fields = mapping(first_of(tool, "function", "toolSpec", "custom")) or tool
    schema = payload(first_of(fields, *_SCHEMAS))
    schema = payload(first_of(schema, "json", "jsonSchema")) or schema
    is_call = "arguments" in fields or "args" in fields
    is_defined = schema is not None or "description" in fields or tool.get("type") == "function"
    if isinstance(fields.get("name"), str) and is_defined and not is_call:
        function = {
            "name": fields["name"],
            "description": fields.get("description"),
            "parameters": _in_lower_case(schema) if isinstance(schema, dict) else None,
            "strict": fields.get("strict"),
        }
        yield {key: value for key, value in function.items() if value is not None}


def _in_lower_case(schema: Json) -> Json:
    """Gemini spells a type "OBJECT", which JSON Schema does not allow."""
    kind = at(schema, "type")
    if not (isinstance(kind, str) and kind.isupper()):
        return schema
    plain = {key: _in_lower_case(value) for key, value in schema.items() if value is not None}
    if isinstance(fields := plain.get("properties"), dict):
        plain["properties"] = {key: _in_lower_case(value) for key, value in fields.items()}
    return plain | {"type": kind.lower()}
