"""The embedded models, which need no key: a small chat model and a sentence embedder."""
