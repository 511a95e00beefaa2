# The operator's image. None is published: build the Dockerfile, push it, and name it here.
image:
  registry: localhost
  repository: elasticjob
  tag: ""      # default: the chart's appVersion
  digest: ""   # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
# In the release's namespace, as in [{name: my-registry}].
imagePullSecrets: []

# One leads, and another takes over within 15 s. They are put on different nodes where possible.
replicas: 2

# With a list, the operator sees only those namespaces, and gets Roles in them in place of a ClusterRole.
# Two releases must not watch the same namespace.
watchNamespaces: []
# With such a list, it may still read nodes, Kueue's flavors and priority classes if this is set. Kueue needs that.
readClusterObjects: false

autoscaling:
  # A job leaves a machine with one of these taints as a planned change, unless its pods tolerate that taint.
  removalTaints:
    - ToBeDeletedByClusterAutoscaler
    - karpenter.sh/disrupted
    - cloud.google.com/impending-node-termination
    - aws-node-termination-handler/spot-itn
    - aws-node-termination-handler/asg-lifecycle-termination
    - aws-node-termination-handler/scheduled-maintenance
  # How long a job that can't train waits for a new machine, before it goes back to one that it has found faulty.
  machineStartSeconds: 0

# A job leaves a machine that is cordoned and has one of these conditions, as a planned change.
faultConditions:
  # NVSentinel
  - GpuMemWatch
  - GpuSmWatch
  - GpuNvlinkWatch
  - GpuNvswitchFatalWatch
  - GpuPcieWatch
  - GpuThermalWatch
  - GpuPowerWatch
  - GpuInforomWatch
  - GpuMcuWatch
  - GpuPmuWatch
  - GpuDriverWatch
  - SysLogsXIDError
  - SysLogsSXIDError
  - SysLogsGPUFallenOff
  # Node Problem Detector
  - KernelDeadlock
  - ReadonlyFilesystem
  - XfsShutdown
  - CperHardwareErrorFatal
  - DiskBadBlock

# A job's ranks are ordered by these labels of their machines, which go from the widest domain to the narrowest.
topologyLabels:
  - topology.kubernetes.io/zone
  - cloud.google.com/gce-topology-block
  - cloud.google.com/gce-topology-subblock
  - cloud.google.com/gce-topology-host
  - topology.k8s.aws/network-node-layer-1
  - topology.k8s.aws/network-node-layer-2
  - topology.k8s.aws/network-node-layer-3
  - nvidia.com/gpu.clique

logLevel: info    # debug shows what woke each job, which rules acted, and what they did
logFormat: text   # or json

# The operator's own limit on its writes to the API server. Jobs that have begun to train go first.
apiLimit: {writesPerSecond: 50, burst: 100}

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

# The next three are cluster-wide, so only one release in a cluster may install them.
crd:
  # Upgraded with the release, and kept when it is uninstalled, so that no job is deleted with it.
  install: true
# For a job's spec.scheduling.surplusPriorityClassName.
surplusPriorityClass:
  install: true
  name: elasticjob-surplus
  # Below pods without a class, which have 0. Below -10, the Cluster Autoscaler would add no node for it.
  value: -5
userRoles:
  # Whoever has view, edit or admin in a namespace may do the same with its ElasticJobs.
  install: true

admissionPolicy:
  # It lets the operator change only objects that an ElasticJob controls. It is cluster-wide, so a release with
  # watchNamespaces installs it only along with the CRD or with readClusterObjects.
  install: true

networkPolicy:
  # Each job's pods take connections only from each other and from the operator. The operator takes them
  # only from metricsFrom, a list of NetworkPolicy peers. Connections that go out are not limited.
  enabled: true
  # The metrics name every namespace's jobs, so list only where your Prometheus runs.
  metricsFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

monitoring:
  # These two need the Prometheus Operator. Give them the labels that your Prometheus selects by.
  podMonitor: {enabled: false, labels: {}, interval: 30s}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap that Grafana's sidecar finds by its label.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Managed worker pods copy their agent from the operator's image, in an init container.
agent:
  # Added to those pods, so these must exist in each job's namespace.
  imagePullSecrets: []

# The etcd pod that each job gets, in the job's namespace.
etcd:
  image:
    registry: registry.k8s.io
    repository: etcd
    tag: 3.5.24-0
    digest: ""
    pullPolicy: IfNotPresent
  # What differs for Torchrun jobs, as in {tag: 3.5.24-0}. They need the v2 API, which etcd 3.6 lacks.
  torchrunImage: {}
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
