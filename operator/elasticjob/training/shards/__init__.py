"""Keeps sharded state, which a script attaches in each round, across rounds. It runs in the worker's process.

Each process keeps *pieces* of the state in host memory (`store`), and serves them to its peers (`peers`). Every few
steps the ranks capture new pieces, and each is copied to another machine (`copies`). When a round ends, they also
capture its last commit. The next round finds the newest version of which every piece survives (`survey`), and each rank
reads its new shards from that (`filling`). `manager` coordinates all this.
"""
