"""A job's NetworkPolicy follows the job and the operator, so that it never shuts out what the job needs."""

from tests.support import operators
from tests.support.api import Job, manifest


def test_a_jobs_policy_follows_the_operator_and_the_template(api, namespace, tmp_path):
    def operator(**settings):
        return operators.running(api.kubeconfig, tmp_path, f"--namespace={namespace}", **settings)

    def until_etcd_admits(callers):
        def found():
            return [policy["spec"]["ingress"][1].get("from") for policy in job.children("networkpolicies").values()]

        job.until(lambda: found() == [callers], f"a policy that admits {callers}")

    first, moved = ({"podSelector": {"matchLabels": {"release": name}}} for name in ("first", "moved"))
    with operator(operatorPeer=first):
        job = Job(api, namespace, manifest())
        job.until_it_has_pods(3)
        until_etcd_admits([first])
    with operator(operatorPeer=moved):
        until_etcd_admits([moved])
        job.edit(suspend=True)
        job.until(lambda: not job.children("pods"), "its pods to go")
        job.edit(template={"spec": {"hostNetwork": True}})
        job.edit(suspend=False)
        until_etcd_admits(None)
