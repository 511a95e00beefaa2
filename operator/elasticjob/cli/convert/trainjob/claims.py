"""Writes out the volume claims that JobSet would have created for a job."""

from elasticjob.api.model import Json
from elasticjob.cli.convert.fields import Fields


def take(job_set: Fields, metadata: Json) -> dict[str, Json]:
    """Returns a PersistentVolumeClaim for each template of `volumeClaimPolicies`, by the name of its volume."""
    claims = {}
    for policy in job_set.sections("volumeClaimPolicies"):
        policy.drop("retentionPolicy", "the claim stays until you delete it")
        for template in policy.sections("templates"):
            old = template.section("metadata")
            volume = old.take("name", str)
            if not volume or "name" not in metadata:
                raise old.error("name", "and the job's metadata.name are both needed to name the claim")
            # JobSet has these two the other way round, and may delete its claim with the old job.
            name = f"{metadata['name']}-{volume}"
            new = {"name": name, "namespace": metadata.get("namespace")}
            new |= {kind: old.take(kind, dict) for kind in ("labels", "annotations")}
            old.values.pop("creationTimestamp", None)
            for unwanted in ("apiVersion", "kind", "status"):
                template.values.pop(unwanted, None)
            claims[volume] = {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {key: value for key, value in new.items() if value},
                "spec": template.take("spec", dict),
            }
            old.warn("name", f"becomes the new claim {name}, which lacks the old job's files and outlasts the job")
    return claims


def mount(claims: dict[str, Json], pod: Fields) -> None:
    """Gives the pod a volume for each claim."""
    volumes = [volume.values for volume in pod.each("volumes")]
    for name, claim in claims.items():
        if any(volume.get("name") == name for volume in volumes):
            raise pod.error("volumes", f"has {name}, which is also the name of a template in volumeClaimPolicies")
        volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}})
        pod.values["volumes"] = volumes
