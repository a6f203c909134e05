"""Failures that a person can cause or fix. None of them is shown as a traceback."""


class ExpectedError(Exception):
    """Carries a title and a message, so a dialog and a terminal show the same thing."""

    title = "Failed"

    @property
    def message(self) -> str:
        return str(self)


class InputError(ExpectedError):
    """Bad usage or input, found before anything was attempted."""

    title = "Cannot start"


class RunFailed(ExpectedError):
    """The work cannot reach its end as it is set up."""

    title = "Failed"


class RunStopped(ExpectedError):
    """The work stopped short and can be resumed: a budget, a rate limit, a person's request."""

    title = "Stopped"
