"""`kubectl elasticjob`."""
