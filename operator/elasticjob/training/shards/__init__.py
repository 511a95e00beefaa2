"""The state that a script attaches in each round, of which no rank has all. It runs in the worker's process.

Each process keeps *pieces* of the state in host memory (`store`), and serves them to its peers (`peers`). Every few
steps the ranks take new pieces, and each gets a second holder on another machine (`copies`). When a round ends, they
take pieces of its last commit too. The next round looks for the newest version that is whole among all who have any
(`survey`), and each rank reads its new shards from that (`filling`). `keeper` takes a process through all this.
"""
