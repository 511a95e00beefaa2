"""Checks, while a script trains, that its run does not depend on the number of nodes.

`world` notices when the script asks about other ranks, and `probe` tests whether its loss depends on the answer.
`probing` decides when to test, partly by `graphs`. `decisions` finds what a script's learning rates depend on, and
`gradients` watches what each pass does. `checks` calls them at the right points of a step.
"""
