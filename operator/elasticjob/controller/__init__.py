"""The operator: for each job, observe a snapshot, decide on it by pure rules, and act."""
