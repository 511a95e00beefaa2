"""The rules, one subject to a module. Each reads and amends a `Plan`; `decide` gives their order.

The roster, `status.workers`, is the hinge. Rules only add names to it and drop names from it. Pods and
rendezvous members are then brought into line with it, so a count and its cause are one atomic write, and
an operator that dies at any point finishes the work when it returns.
"""
