"""The process that calls a user's function. It runs in their interpreter, as a top-level package.

So it imports only the standard library, and stays valid for Python 3.9. It reads its settings from
the first line of standard input, says when it is ready, and then speaks as a command app does.
"""
