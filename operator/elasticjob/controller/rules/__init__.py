"""The rules by which the operator's process decides. Each reads and amends a `Plan`; `decide` gives their order.

They are pure: none reads a clock, a cache or the network, so tests run them in virtual time.

Rules never create or delete a worker pod directly. They add names to the roster, `status.workers`, and drop names
from it. Pods and rendezvous members are then brought into line with it. So a count and its cause are one atomic
write, and an operator that dies at any point finishes the work when it returns.
"""
