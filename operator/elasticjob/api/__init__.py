"""Defines the ElasticJob resource as pydantic models, with helpers that read it.

The operator and the kubectl plugin both import it. The CRD and the API reference are generated from these models.
"""
