"""The operator's rules for rounds, which differ by launcher.

`torchrun` has Torchrun's. The rest are Managed's: `witnesses` and `outcomes` end a round, `quorum` forms the next, and
`orders` tells the agents. `progress` and `notices` only report.
"""
