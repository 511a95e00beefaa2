"""How the operator's process talks to the API server: requests, their rate, the election of a leader, and caches."""
