"""Streams large parameters to the new ranks of a prepared round, while the holders keep training.

Each holder has a share (a *stripe*) of those parameters. Before each optimizer step, it sends an *update*: a few more
of the parameters, with their moments, and the reduced gradients of all that it has sent so far. The new rank takes the
same step with its own optimizer. Streaming is best effort. `sync.matching` checks the result, and the hand-over sends
whatever is missing or differs.
"""
