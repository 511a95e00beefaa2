# Chart values for the local cluster: the operator on node1 and node2, and each job's etcd on node2 if it can be.
nodeSelector: {pool: system}
tolerations: &system [{key: pool, value: system, effect: NoSchedule}]
etcd:
  nodeSelector: {pool: system}
  tolerations: *system
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 10
          preference:
            matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node2]}]
