"""The ElasticJob resource as models, and what can be read from it. The operator and the plugin both import it.

The CRD and the API reference are generated from these models.
"""
