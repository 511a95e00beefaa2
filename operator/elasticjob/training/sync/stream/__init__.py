"""Brings newcomers' large parameters up to date while the holders train on, ahead of a prepared round.

Each holder has a *stripe* of those parameters. Whenever its optimizer is about to step, it sends an *update*: a few
more of the parameters, with their moments, and the reduced gradients of all that it has sent so far. The newcomer takes
the same step with its own optimizer. A stream is only an attempt. `sync.matching` checks the result, and the hand-over
sends whatever is missing or differs.
"""
