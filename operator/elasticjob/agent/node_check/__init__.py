"""Checks a node's devices before it joins. The operator judges the result, beside those of the node's peers."""
