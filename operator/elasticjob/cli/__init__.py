"""`kubectl elasticjob`, the plugin. It runs on the user's computer, and reaches the cluster only through kubectl."""
