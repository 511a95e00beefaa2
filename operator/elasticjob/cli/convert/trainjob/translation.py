"""Builds an ElasticJob's spec from a TrainJob and its runtime."""

from collections.abc import Sequence

from elasticjob.api import command
from elasticjob.api.model import Json
from elasticjob.api.spec import MAX_BACKOFF_LIMIT
from elasticjob.cli.convert import launch, pods
from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob import claims, commands, identity, initializers, mpi, patches, sizes, steps
from elasticjob.cli.convert.trainjob.runtimes import GROUP
from elasticjob.cli.convert.trainjob.steps import NODE, Step

_LOST_VARIABLES = (
    "no longer gets PET_NODE_RANK or PET_MASTER_*, and PET_NNODES is now a range. torchrun does not need them, "
    "but a script in the image that reads them must read GROUP_RANK, MASTER_* and GROUP_WORLD_SIZE"
)


def translate(job: Fields, runtime: Fields, metadata: Json, entrypoint: Sequence[str]) -> tuple[Json, list[Json]]:
    """Returns the new spec, and the claims that it needs. `job` is the TrainJob's spec, and `metadata` gains labels."""
    has_settings, settings = "trainer" in job.values, job.section("trainer")
    old = runtime.section("spec")
    policy = old.section("mlPolicy")
    is_mpi = _is_mpi(runtime, policy)
    plugin = policy.section("mpi" if is_mpi else "torch")
    patches.apply(job, old.inside("template"))
    job_set = _job_set(old.section("template"), metadata)

    all_steps = steps.read(job_set)
    trainers = [step for step in all_steps if step.role == "trainer"]
    if len(trainers) != 1:
        raise job_set.error("replicatedJobs", f"must have one job with the label {steps.ROLE_LABEL}: trainer")
    (step,) = trainers
    # Kubeflow counts in the job's resources alone, though the pods get those merged with the runtime's.
    resources = _copy_of_resources(settings, step.container(NODE))
    if is_mpi:
        others = mpi.keep_the_launcher(plugin, job_set, step, all_steps)
        all_steps = [each for each in all_steps if each is not others]
        size = sizes.of_mpi(settings, policy, plugin, resources, others)
        if "image" in settings.values:
            settings.warn("image", "was only the launcher's, and is now every node's")
    else:
        size = sizes.of_torch(settings, policy, plugin, resources)
        _check_torch(job, plugin, size, has_settings)
    _merge_settings(settings, step.container(NODE))
    for part in (settings, plugin, policy):
        part.refuse_the_rest()

    volume_claims = claims.take(job_set, metadata)
    earlier = [each for each in all_steps if each is not step]
    if unknown := [each.name for each in earlier if each.role not in initializers.ROLES]:
        raise job_set.error("replicatedJobs", f"has {unknown[0]}, which is neither the trainer nor an initializer")
    initializers.move_into(step, earlier, job.section("initializer"), set(volume_claims))
    claims.mount(volume_claims, step.pod)

    template, _ = pods.template_of(step.job, NODE)
    # The container now has parts of both objects, so a path into either would mislead.
    trainer = job.related("the trainer's ", template["spec"]["containers"][0])
    template["spec"]["containers"][0] = trainer.values
    processes, started = commands.rewrite(trainer, entrypoint, size, is_mpi)
    placed = job.related("the new template's ", template)
    identity.translate(placed, started.one_process)
    if not is_mpi:
        trainer.warn("env", _LOST_VARIABLES)
    spec = {"minNodes": size.nodes, "maxNodes": size.nodes, "replicas": size.nodes} | processes
    spec |= _failure_policy(job_set, step, started) | _lifetime(job, job_set, step)
    spec |= _scheduling(old.section("podGroupPolicy"), placed.values)
    runtime.drop_the_rest()
    return spec | {"template": placed.values}, list(volume_claims.values())


def _is_mpi(runtime: Fields, policy: Fields) -> bool:
    """Whether the runtime is DeepSpeed's and not torch's. Any other is an error."""
    metadata = runtime.inside("metadata")
    framework = metadata.inside("labels").peek(f"{GROUP}/framework", str) or metadata.peek("name", str) or ""
    for name in ("apiVersion", "kind", "metadata", "status"):
        runtime.values.pop(name, None)
    if "torch" not in policy.values and not ("mpi" in policy.values and "deepspeed" in framework):
        raise runtime.error(
            "spec.mlPolicy", f"must have torch, or mpi with the label {GROUP}/framework: deepspeed, to be converted"
        )
    return "torch" not in policy.values


def _job_set(template: Fields, metadata: Json) -> Fields:
    """Returns the JobSet's spec. Its labels and annotations go to the job, whose own win."""
    old = template.section("metadata")
    old.values.pop("creationTimestamp", None)
    for kind in ("labels", "annotations"):
        values = old.inside(kind)
        for name in [name for name in values.values if "jobset.sigs.k8s.io/" in name]:
            values.drop(name, "it is for JobSet")
        if old.take(kind, dict):
            metadata[kind] = values.values | metadata.get(kind, {})
    return template.section("spec")


def _copy_of_resources(settings: Fields, container: Fields) -> Fields:
    part, name = (settings, "resourcesPerNode") if "resourcesPerNode" in settings.values else (container, "resources")
    return part.copy().inside(name)


def _check_torch(job: Fields, torch: Fields, size: sizes.Size, has_settings: bool) -> None:
    torch.drop("elasticPolicy", "Kubeflow never applied it; see --nodes")
    if torch.section("envInjection").take("targets", list):
        raise torch.error(
            "envInjection", "gives other containers their node's rank, which is not known when they start"
        )
    if not has_settings and size.nodes * size.procs > 1:
        raise job.error("trainer", "is missing, so Kubeflow did not join the processes; add `trainer: {}` to join them")


def _merge_settings(settings: Fields, container: Fields) -> None:
    """Puts what the TrainJob's `trainer` sets into the runtime's container."""
    if image := settings.take("image", str):
        container.values["image"] = image
    for name in ("command", "args"):
        if name in settings.values:
            container.values[name] = settings.words(name)
            del settings.values[name]
    patches.upsert_variables(container, settings.each("env"))
    settings.values.pop("env", None)
    if "resourcesPerNode" in settings.values:
        wanted, resources = settings.section("resourcesPerNode"), container.inside("resources")
        for kind in ("limits", "requests"):
            old, new = resources.take(kind, dict) or {}, wanted.take(kind, dict) or {}
            if kept := [name for name in old if name not in new]:
                wanted.warn(kind, f"keeps the runtime's {', '.join(kept)}, as only Kubeflow Trainer 2.3 and later do")
            if old or new:
                resources.values[kind] = old | new


def _failure_policy(job_set: Fields, step: Step, started: launch.Launch) -> Json:
    flag, policy = started.flags.get("max-restarts", ""), job_set.section("failurePolicy")
    limits = [step.job.take("backoffLimit", int), policy.take("maxRestarts", int)]
    given = [limit for limit in (*limits, int(flag) if command.is_count(flag) else None) if limit is not None]
    if len(set(given)) > 1:
        step.job.warn("backoffLimit", f"and the other limits on restarts are now one budget of {max(given)}")
    return {"failurePolicy": {"backoffLimit": min(max(given), MAX_BACKOFF_LIMIT)}} if given else {}


def _lifetime(job: Fields, job_set: Fields, step: Step) -> Json:
    if job.values.get("managedBy") == f"{GROUP}/trainjob-controller":  # the default
        del job.values["managedBy"]
    job_set.values.pop("suspend", None)  # Kubeflow overwrites it with the job's
    deadlines = [part.take("activeDeadlineSeconds", int) for part in (job, step.job)]
    fields = {
        "activeDeadlineSeconds": min(filter(None, deadlines), default=None),
        "ttlSecondsAfterFinished": job_set.take("ttlSecondsAfterFinished", int),
        "suspend": job.take("suspend", bool) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _scheduling(policy: Fields, template: Json) -> Json:
    if "volcano" in policy.values:
        policy.section("volcano")
        return {"scheduling": {"podGroup": "Volcano"}}
    if "coscheduling" not in policy.values:
        return {}
    if "schedulerName" not in template["spec"]:
        template["spec"]["schedulerName"] = "default-scheduler"  # as before; the operator would name another
    timeout = policy.section("coscheduling").take("scheduleTimeoutSeconds", int) or 60
    return {"scheduling": {"podGroup": "SchedulerPlugins", "gangTimeoutSeconds": timeout}}
