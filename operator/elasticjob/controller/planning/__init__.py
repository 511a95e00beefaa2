"""Defines what every rule works with: the `Snapshot` that it reads, the `Plan` that it amends, and the `Decision`.

Rules are pure. None reads a clock, a cache or the network, so tests run them in virtual time.
"""
