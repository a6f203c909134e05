"""One fake Datadog on loopback, reached over REST, over MCP or through a fake pup.

    with FakeDatadog() as datadog:
        datadog.account.datasets["tickets"] = [{"id": "r-1", "input": "...", ...}]
        datadog.script(Status(429), on="score")
        ...  # with datadog.settings() under [datadog], and datadog.env(pup) in the environment

Passing against it shows agreement with what Datadog's source and docs say, not with Datadog.
"""
