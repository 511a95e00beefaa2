"""The operator's rules for rounds, which differ by launcher.

`torchrun` has Torchrun's. Managed's are in three parts: `outcomes` judges the round that has run, `quorum` forms
the next, and `orders` tells the agents.
"""
