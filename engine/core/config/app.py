"""The [app] table: how the app under test is started and called."""

import json
import re
from typing import Annotated, Literal, Self, TypeAlias
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from llmobs_tui.engine.core.config.section import KeyProblem, Section, json_text
from llmobs_tui.engine.core.http import http_parts, is_loopback, is_valid_header
from llmobs_tui.engine.core.redaction import looks_secret
from llmobs_tui.engine.core.values import Json, as_text

_FORMS = ("callable", "command", "prompt", "url")
_OF_HTTP = ("serve", "body", "answer", "api_key_env", "headers", "headers_env")
_PORT = re.compile(r"\$PORT\b|\$\{PORT\}")
_STEP = re.compile(r"\[(-?\d+)\]|([^.\[\]]+)")
_PATH = re.compile(r"\.|(?:\.?[^.\[\]$]+|\[-?\d+\])(?:\.[^.\[\]]+|\[-?\d+\])*")
_SESSION = re.compile(r"\$session\b|\$\{session\}")
_PLACEHOLDER = re.compile(
    r"\$\$(?=(?:input|session)\b)|\$input\b(?P<path>(?:\.\w+|\[-?\d+\])*)"
    f"|(?P<session>{_SESSION.pattern})"
)


def _callable_name(text: str) -> str:
    module, _, function = text.strip().rpartition(":")
    if not module or not all(part.isidentifier() for part in function.split(".")):
        raise ValueError('must name a module and a function in it, such as "router:route"')
    return text.strip()


def _arguments(command: list[str]) -> list[str]:
    if not command or not command[0].strip():
        raise ValueError("must start with the program to run")
    return command


def _path(text: str) -> str:
    if not _PATH.fullmatch(path := text.strip().removeprefix("$")):
        raise ValueError('must be a path into the reply, such as "choices[0].message.content"')
    return path


JsonPath: TypeAlias = Annotated[str, AfterValidator(_path)]
CallableName: TypeAlias = Annotated[str, AfterValidator(_callable_name)]
Command: TypeAlias = Annotated[list[str], AfterValidator(_arguments)]


def _is_unset(value: Json) -> bool:
    """Such a key is left out of dumps, so that the fingerprints of earlier runs still match."""
    return value is None


class AppConfig(Section):
    callable: CallableName | None = None
    """A function, as `module:function` or `path/file.py:function`."""
    command: Command | None = None
    """Or a program."""
    prompt: str | None = None
    """Or a system prompt for `[model]`."""
    timeout_s: float = Field(default=120, gt=0)
    """Seconds for one call."""
    retries: int = Field(default=1, ge=0)
    """Further tries after an error."""
    returns: Literal["output", "record"] = "output"
    """With `record`, the function returns an object with its `output`."""
    python: str | None = None
    """Default: the project's .venv, then the active one, then the tool's own."""
    setup: Command | None = None
    """A command that runs once for each version, such as a build."""
    setup_timeout_s: float = Field(default=1800, gt=0)
    """Seconds for that."""
    link: list[str] = []
    """Ignored files and folders that each version gets a copy of."""
    thread_safe: bool = True
    """Without it, each worker takes one call at a time."""
    cost_usd: float | None = Field(default=None, ge=0, exclude_if=_is_unset)
    """What one call costs, where that is neither seen nor reported."""

    tools: str | None = Field(default=None, exclude_if=_is_unset)
    """With `prompt`: a JSON file of definitions, in place of the logged ones."""
    tool_results: CallableName | None = Field(default=None, exclude_if=_is_unset)
    """With `prompt`: a function that answers tool calls."""

    url: str | None = None
    """Or a server."""
    serve: Command | None = None
    """With `url`: the command that starts a version on `$PORT`."""
    body: Json = {"input": "$input"}
    """The JSON to post."""
    answer: JsonPath | None = None
    """The path to the output in the reply. Default: `output`, or by the reply's shape."""
    api_key_env: str | None = None
    """The variable with the server's bearer token."""
    headers: dict[str, str] = {}
    """Further headers."""
    headers_env: dict[str, str] = {}
    """Further headers, each with the variable that holds its value."""

    @field_validator("url")
    @classmethod
    def _is_usable_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        url = url.strip()
        # Only an address that can hold no key is quoted.
        shown = "" if re.search(r"[@?]", url) else f", not {json.dumps(url[:200])}"
        parts = http_parts(with_port(url, 1))
        if parts is None or " " in url or not url.isprintable():
            example = '"http://127.0.0.1:$PORT/chat"'
            raise ValueError(f"must be an http or https address, such as {example}{shown}")
        given = (name for name, value in parse_qsl(parts.query) if not _SESSION.fullmatch(value))
        if "@" in parts.netloc or any(map(looks_secret, given)):
            raise ValueError("must hold no password or key. Use `api_key_env` or `headers_env`")
        if "$" in parts.netloc + with_session(parts.path, ""):
            raise ValueError(f"can hold no variable but $PORT, and $session after the host{shown}")
        return url

    @field_validator("body")
    @classmethod
    def _carries_the_input(cls, body: Json) -> Json:
        text = json_text(body)
        if isinstance(body, str) and body.lstrip().startswith("{"):
            raise ValueError('must be a table, as in { question = "$input" }, not JSON in quotes')
        if not any(found["path"] is not None for found in _PLACEHOLDER.finditer(text)):
            raise ValueError('must say where the input goes, as in { question = "$input" }')
        return body

    @field_validator("headers", "headers_env")
    @classmethod
    def _fit_http(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if not is_valid_header(name, value):
                raise ValueError(f"has a character in {name[:60]!r} that HTTP cannot carry")
        return headers

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [form for form in _FORMS if getattr(self, form)]
        if not forms and self.serve:
            raise KeyProblem('`serve` needs a `url`, as in "http://127.0.0.1:$PORT/chat".', "serve")
        if not forms:
            raise KeyProblem(
                "[app] needs one of `callable`, `command` and `prompt`, or the `url` of a server."
            )
        if len(forms) > 1:
            raise KeyProblem(f"[app] has both `{forms[0]}` and `{forms[1]}`. Keep one.", forms[1])
        for key in ("tools", "tool_results"):
            if getattr(self, key) and not self.prompt:
                raise KeyProblem(f"`{key}` under [app] has no effect without a `prompt`.", key)
        if self.prompt and self.cost_usd is not None and not self.tool_results:
            raise KeyProblem(
                "`cost_usd` under [app] has no effect with a `prompt`, whose calls are priced by "
                "their tokens. Set `price` under [model].",
                "cost_usd",
            )
        if self.url is not None:
            self._check_http(self.url)
            return self
        for key in _OF_HTTP:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise KeyProblem(f"`{key}` under [app] has no effect without a `url`.", key)
        return self

    @property
    def sends_session(self) -> bool:
        in_body = any(found["session"] for found in _PLACEHOLDER.finditer(json_text(self.body)))
        return in_body or any(map(_SESSION.search, [self.url or "", *self.headers.values()]))

    @property
    def keeps_history(self) -> bool:
        """The server is sent a session, and only a part of the messages."""
        paths = (found["path"] for found in _PLACEHOLDER.finditer(json_text(self.body)))
        return self.sends_session and "" not in paths

    def _check_http(self, url: str) -> None:
        parts = urlsplit(with_port(url, 1))
        has_free_port = parts.port == 1 and _PORT.search(url) is not None
        if self.serve is None and _PORT.search(url):
            raise KeyProblem("`url` has $PORT, but no `serve` starts a server on one.", "url")
        if self.serve and not (has_free_port and is_loopback(parts.hostname or "")):
            raise KeyProblem(
                f"with `serve`, `url` must begin with {parts.scheme}://127.0.0.1:$PORT. Any other "
                "address could be a server that no edit reaches.",
                "url",
            )
        for key in ("url", "body", "headers"):
            if misspelt := re.search(r"(?<!\$)\$session_?id\b", as_text(getattr(self, key)), re.I):
                raise KeyProblem(f"`{key}` has {misspelt[0]}. Write $session.", key)
        fixed = (name for name, value in self.headers.items() if not _SESSION.search(value))
        if name := next(filter(looks_secret, fixed), None):
            raise KeyProblem(
                f"keys are never written in this file. Move the header {name} to `headers_env`, "
                "with the name of a variable as its value.",
                "headers",
            )


def with_port(text: str, port: int) -> str:
    return _PORT.sub(str(port), text)


def with_session(text: str, session: str) -> str:
    return _SESSION.sub(session, text)


def follow(value: Json, path: str) -> Json:
    """The part that a path such as `choices[0].text` leads to. Raises `LookupError`."""
    for index, key in _STEP.findall(path):
        if isinstance(value, list) and (index or key.isdecimal()):
            value = value[int(index or key)]
        elif isinstance(value, dict) and key:
            value = value[key]
        else:
            raise LookupError(path)
    return value


def request_body(template: Json, case_input: Json, session: str = "") -> Json:
    """A lone `$input` keeps its type, and one inside a text is written out there.

    What is put in is never searched again. Raises `LookupError` with a placeholder that is lacking.
    """

    def value_of(placeholder: re.Match[str]) -> Json:
        if placeholder["path"] is None:
            return session if placeholder["session"] else "$"
        try:
            return follow(case_input, placeholder["path"])
        except LookupError:
            raise LookupError(placeholder[0]) from None

    if isinstance(template, dict):
        return {key: request_body(each, case_input, session) for key, each in template.items()}
    if isinstance(template, list):
        return [request_body(each, case_input, session) for each in template]
    if not isinstance(template, str):
        return template
    if whole := _PLACEHOLDER.fullmatch(template):
        return value_of(whole)
    return _PLACEHOLDER.sub(lambda found: as_text(value_of(found)), template)
