"""Has a job's minimum placed all together, by a gang scheduler or else by a timeout."""
