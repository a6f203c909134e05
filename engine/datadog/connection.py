"""Where Datadog is, and the keys that open it."""

import re
from dataclasses import dataclass, field

from llmobs_tui.engine.base.redaction import protect
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.calls import CallFailed
from llmobs_tui.engine.datadog.export.site import resolve_site

_MCP_PATH = "/api/unstable/mcp-server/mcp?toolsets=llmobs"
_KEY_NAMES = ("DD_API_KEY", "DD_APP_KEY")


@dataclass(frozen=True)
class Connection:
    api_url: str
    mcp_url: str
    window: str
    env: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, experiment: Experiment) -> "Connection":
        settings, env = experiment.config.datadog, dict(experiment.env)
        site = resolve_site(settings.site, env)
        if settings.site or env.get("DD_SITE"):
            env["DD_SITE"] = site  # so that pup talks to the same site
        for name in _KEY_NAMES:
            protect(env.get(name, ""))
        return cls(
            api_url=(settings.api_url or f"https://api.{site}").rstrip("/"),
            mcp_url=settings.mcp_url or f"https://mcp.{site}{_MCP_PATH}",
            window=settings.window,
            env=env,
        )

    @property
    def has_keys(self) -> bool:
        return all(self.env.get(name, "").strip() for name in _KEY_NAMES)

    def keys(self) -> tuple[str, str]:
        """The API key and the application key."""
        api_key, app_key = (self.env.get(name, "").strip() for name in _KEY_NAMES)
        if missing := [name for name in _KEY_NAMES if not self.env.get(name, "").strip()]:
            raise CallFailed(f"set {' and '.join(missing)}, in the environment or in env_file")
        if not re.fullmatch(r"[!-~]+", api_key + app_key):
            raise CallFailed("DD_API_KEY or DD_APP_KEY holds a character that no key has")
        return api_key, app_key
