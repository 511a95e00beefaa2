"""The launcher inside a worker pod. It needs only the standard library and torch, on Python 3.10 or later.

The pod's command is wrapped in `bin/launch`, which puts `sitecustomize` on every Python's path. That runs
`startup`, which makes torchrun call `launch.launch_agent` in place of its own.
"""
