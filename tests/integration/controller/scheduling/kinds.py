"""Other systems' kinds of object, with a schema that takes anything."""

from contextlib import contextmanager

from tests.support.waiting import until

_ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/elasticjob"


def install(api, api_version, kind, plural, scope="Namespaced"):
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [served]}
    body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    api.send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body, ignore=409)
    until(lambda: api.get(f"/apis/{api_version}/{plural}"), f"{plural} to be served")


@contextmanager
def forbidden(api, plural, verb):
    """The operator lacks that one right."""
    rules = api.get(_ROLE)["rules"]
    fewer = [r | {"verbs": [v for v in r["verbs"] if v != verb or plural not in r["resources"]]} for r in rules]
    api.patch(_ROLE, {"rules": fewer})
    try:
        yield
    finally:
        api.patch(_ROLE, {"rules": rules})
