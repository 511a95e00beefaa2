"""Talks to the API server for the operator: requests, rate limits, leader election and caches."""
