"""The [app] table: how the app under test is started and called."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from llmobs_tui.engine.config.section import KeyProblem, Section


def _callable_name(text: str) -> str:
    module, _, function = text.strip().rpartition(":")
    if not module or not all(part.isidentifier() for part in function.split(".")):
        raise ValueError('must name a module and a function in it, such as "router:route"')
    return text.strip()


def _arguments(command: list[str]) -> list[str]:
    if not command or not command[0].strip():
        raise ValueError("must start with the program to run")
    return command


CallableName: TypeAlias = Annotated[str, AfterValidator(_callable_name)]
Command: TypeAlias = Annotated[list[str], AfterValidator(_arguments)]


class AppConfig(Section):
    callable: CallableName | None = None
    command: Command | None = None
    prompt: str | None = None
    timeout_s: float = Field(default=120, gt=0)
    retries: int = Field(default=1, ge=0)
    returns: Literal["output", "record"] = "output"
    python: str | None = None
    setup: Command | None = None
    setup_timeout_s: float = Field(default=1800, gt=0)
    link: list[str] = []
    thread_safe: bool = True

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [form for form in ("callable", "command", "prompt") if getattr(self, form)]
        if not forms:
            raise KeyProblem("[app] needs one of `callable`, `command` and `prompt`.")
        if len(forms) > 1:
            raise KeyProblem(f"[app] has both `{forms[0]}` and `{forms[1]}`. Keep one.", forms[1])
        return self
