"""A job under a PodDisruptionBudget has a scale, and its `replicas` still follow `maxNodes`."""

from tests.support.api import Job, manifest


def test_replicas_are_set_for_a_budget_and_follow_max_nodes_until_the_job_is_scaled(api, namespace):
    job, other = Job(api, namespace, manifest()), Job(api, namespace, manifest("other"))
    job.until_it_has_pods(3)
    words = ["create", "pdb", "one", "--max-unavailable=1", "--selector=elasticjob.dev/job-name=job"]
    api.kubectl(*words, "-n", namespace)

    def until_scale(count):
        job.until(
            lambda: job.status.get("defaultReplicas") == api.get(job.path)["spec"].get("replicas") == count, count
        )
        assert api.get(f"{job.path}/scale")["spec"] == {"replicas": count}
        job.until(lambda: job.status["replicas"] == count, f"{count} pods")

    until_scale(3)
    for count in (2, 5):
        job.edit(maxNodes=count)
        until_scale(count)

    api.kubectl("scale", "-n", namespace, "ej/job", "--replicas=4")
    job.until(lambda: "defaultReplicas" not in job.status, "the user's own value to count")
    job.edit(maxNodes=6)
    job.until(lambda: job.status["observedGeneration"] == api.get(job.path)["metadata"]["generation"], "the edit")
    assert (job.status["replicas"], api.get(other.path)["spec"].get("replicas")) == (4, None)
