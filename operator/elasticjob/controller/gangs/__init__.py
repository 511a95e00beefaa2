"""Gets a job's minimum number of pods scheduled all together, by a gang scheduler or else by a timeout."""
