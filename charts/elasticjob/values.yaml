# The operator's image. None is published: build the Dockerfile, push it, and name it here.
image:
  registry: localhost
  repository: elasticjob
  tag: ""      # default: the chart's appVersion
  digest: ""   # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
# In the release's namespace, as in [{name: my-registry}].
imagePullSecrets: []

logLevel: info

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}

# Keep the operator off spot nodes: a job can't recover from a lost node while it is down.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}

crd:
  # Upgraded with the release, and kept when it is uninstalled, so that no job is deleted with it.
  install: true

# Managed worker pods copy their agent from the operator's image, in an init container.
agent:
  # Added to those pods, so these must exist in each job's namespace.
  imagePullSecrets: []

# The etcd pod that each job gets, in the job's namespace.
etcd:
  image:
    registry: registry.k8s.io
    repository: etcd
    tag: 3.5.24-0   # 3.6 has no v2 API, which the Torchrun launcher needs
    digest: ""
    pullPolicy: IfNotPresent
  # These must exist in each job's namespace.
  imagePullSecrets: []
  # With both requests and limits, it is admitted under any ResourceQuota.
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {cpu: "1", memory: 512Mi}
  # Keep it off spot nodes too.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
