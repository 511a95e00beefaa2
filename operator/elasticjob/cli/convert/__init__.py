"""The plugin's `convert` command, which turns other operators' manifests into ElasticJobs."""
