"""Finds the state that a script keeps outside its model and its optimizer, where no checkpoint of the framework has it.

`owners` finds the script's objects. `attributes` follows their numbers and containers, which can be handed over, and
`tensors` their tensors, which can't.
"""
