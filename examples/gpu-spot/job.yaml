# A job for GPU spot nodes. NOT RUN: the API server accepts it, but it has never met a GPU or a cloud.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: on-spot
spec:
  minNodes: 2
  maxNodes: 8
  allowedNodes: [2, 4, 8]       # the sizes that divide the global batch; the other pods wait as spares
  checkpointGraceSeconds: 90    # within the notice, which is about two minutes on EKS, but about 15 s on GKE
  scaleUpDelaySeconds: 300      # so that a flickering market does not restart the job each minute
  failurePolicy:
    progressTimeoutSeconds: 900
  scheduling:
    surplusPriorityClassName: elasticjob-surplus
    gangTimeoutSeconds: 900     # longer than a new machine takes to come up
  template:
    spec:
      nodeSelector:
        karpenter.sh/capacity-type: spot   # on GKE: cloud.google.com/gke-spot: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: registry.example.com/trainer:1
          command: [torchrun, train.py, /checkpoints/on-spot]   # one process for each GPU
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}  # ReadWriteMany
