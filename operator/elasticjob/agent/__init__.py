"""The Managed launcher's agent: the process in each worker pod that starts, watches and stops the training processes.

The pod's command is wrapped in `bin/launch`, which makes every Python run `boot` as it starts. That makes torchrun
call `launch.launch_agent` in place of its own, so the agent runs inside the torchrun process. Only `install` runs
elsewhere, in the init container. All of it needs only the standard library and torch, on Python 3.10 or later.
"""
