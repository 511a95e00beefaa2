"""Lets a process do the work of several ranks of the full size, exactly as each of them would.

`ranks` gives each virtual rank its RNG states, and `table` keeps those in the job's state. `readers` makes its batches,
`passes` trains on them, `loans` and `lending` even that work out, and `turns` evaluates. `identity` shows the script
which rank is at work.
"""
