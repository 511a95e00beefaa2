"""`convert`: other operators' manifests as ElasticJobs."""
