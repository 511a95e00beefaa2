"""Finds the state that a script keeps outside its model and its optimizer, which the framework does not save.

`owners` finds the script's objects. `attributes` tracks their numbers and containers, which can be sent to a new rank,
and `tensors` tracks their tensors, which can't.
"""
