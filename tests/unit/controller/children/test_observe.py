import pytest

from elasticjob.controller.children.observe import PodObserver, read_pod, trim_pod
from elasticjob.controller.kube.cache import Cache
from elasticjob.controller.launchers.etcd_link import by_address
from elasticjob.controller.planning.snapshot import Exit, Phase, Pod, Problem
from tests.support.scene import START


def body(status=None, node="n", **metadata):
    spec = {"containers": [{"name": "trainer"}, {"name": "a-sidecar"}], "nodeName": node}
    return {"metadata": {"name": "p", "uid": "u"} | metadata, "spec": spec, "status": status or {}}


def trainer(phase="Running", **state):
    sidecar = {"name": "a-sidecar", "state": {"running": {}}}
    return {"phase": phase, "startTime": "t", "containerStatuses": [sidecar, {"name": "trainer", "state": state}]}


def disrupted(reason):
    return trainer(running={}) | {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]}


UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "m"}]}
AS_ROOT = "container has runAsNonRoot and image will run as root"
REFUSED_ETCD = {"containerStatuses": [{"name": "etcd", "state": {"waiting": {"reason": "Config", "message": AS_ROOT}}}]}
INIT_FAILED = {"phase": "Failed", "initContainerStatuses": [{"name": "get", "state": {"terminated": {"exitCode": 2}}}]}


@pytest.mark.parametrize(
    ("pod", "facts"),
    [
        (body(UNSCHEDULABLE, None), {"phase": Phase.UNSCHEDULED, "problem": Problem("Unschedulable", "m", False)}),
        (body(), {"phase": Phase.BOUND}),
        (body(trainer(waiting={"reason": "ContainerCreating"})), {"phase": Phase.CREATING, "problem": None}),
        (
            body(trainer(waiting={"reason": "ErrImagePull", "message": "m"})),
            {"problem": Problem("ImagePullFailed", "m")},
        ),
        (body(trainer(terminated={"exitCode": 0})), {"phase": Phase.ENDED, "exit": Exit(0), "active": True}),
        (
            body(trainer("Failed", terminated={"exitCode": 137, "reason": "OOMKilled"})),
            {"exit": Exit(137, "OOMKilled"), "disruption": None, "active": False},
        ),
        (
            body(trainer("Failed", terminated={"exitCode": 137}) | {"reason": "Evicted", "message": "over its limit"}),
            {"exit": Exit(137, "Evicted", "over its limit"), "disruption": None},
        ),
        (
            body(REFUSED_ETCD, labels={"elasticjob.dev/role": "rendezvous"}),
            {"problem": Problem("RunsAsRoot", AS_ROOT, False)},
        ),
        (body(trainer(waiting={"reason": "Config", "message": AS_ROOT})), {"problem": Problem("Config", AS_ROOT)}),
        (body(INIT_FAILED), {"exit": Exit(2, "init container get"), "disruption": None}),
        (body(deletionTimestamp="2030-01-01T00:00:30Z"), {"deleting": True, "overdue_in": 35}),
        (body(deletionTimestamp="2029-12-31T23:59:00Z"), {"deleting": True, "overdue_in": -55}),
    ],
)
def test_a_pods_facts(pod, facts):
    read = read_pod(trim_pod(pod), START)
    assert {name: getattr(read, name) for name in facts} == facts


@pytest.mark.parametrize(
    ("status", "why"),
    [
        (disrupted("EvictionByEvictionAPI"), "EvictionByEvictionAPI"),
        (disrupted("PreemptionByScheduler"), "PreemptionByScheduler"),
        (disrupted("TerminationByKubelet"), "TerminationByKubelet"),
        (trainer("Failed", terminated={"exitCode": 255, "reason": "Unknown"}), "lost track"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "UnexpectedAdmissionError"),
    ],
)
def test_drain_preemption_shutdown_and_reboot_are_disruptions(status, why):
    assert why in read_pod(body(status), START).disruption


def test_ages_count_from_when_a_pod_and_its_phase_were_first_seen():
    observer = PodObserver()
    observer.observe([body()], START, 100)
    observer.observe([body(trainer(running={}))], START, 103)
    pod = observer.observe([body(trainer(running={}))], START, 110)["p"]
    assert (pod.age, pod.phase_age) == (10, 7)


def test_a_reused_address_belongs_to_the_running_pod():
    pods = [
        Pod("old", address="a", deleting=True),
        Pod("new", address="a"),
        Pod("ended", address="a", phase=Phase.ENDED),
    ]
    assert by_address({pod.name: pod for pod in pods}) == {"a": "new"}


def test_the_cache_never_goes_back():
    def child(uid, version):
        return {"metadata": {"uid": uid, "resourceVersion": str(version)}}

    cache = Cache()
    for news in (child("kept", 10), child("kept", 9), child("missed", 3), child("deleted", 4), child("newer", 30)):
        cache.put(news)
    assert child("kept", 10) in list(cache)
    cache.remove("deleted")
    cache.replace([child("kept", 10), child("deleted", 4)], listed_version=20)
    cache.put(child("missed", 5))
    assert list(cache) == [child("newer", 30), child("kept", 10)]


def test_the_trainer_is_found_by_name_behind_an_injected_sidecar():
    pod = body(trainer(terminated={"exitCode": 1}))
    pod["spec"]["containers"].reverse()
    assert read_pod(trim_pod(pod), START, "trainer").exit == Exit(1)
