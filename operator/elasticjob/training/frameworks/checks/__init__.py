"""Checks, while a script trains, that its run does not depend on the number of nodes.

`world` notices when the script asks about other ranks, and `probe` finds out whether its loss depends on the answer.
`probing` decides when to find out, partly by `graphs`. `decisions` finds what a script's rates go by, and
`gradients` watches what each pass does. `checks` calls them at the right points of a step.
"""
