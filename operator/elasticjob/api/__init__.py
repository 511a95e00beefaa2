"""The ElasticJob resource. The CRD and the API reference are generated from these models."""
