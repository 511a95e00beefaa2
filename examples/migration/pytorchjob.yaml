# An elastic Kubeflow job, to try: kubectl elasticjob convert -f examples/migration/pytorchjob.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: reviews
  labels: {kueue.x-k8s.io/queue-name: research, team: language}
spec:
  elasticPolicy:
    rdzvBackend: c10d
    minReplicas: 1
    maxReplicas: 4
    maxRestarts: 5
    nProcPerNode: 1
    metrics:
      - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}
  runPolicy: {ttlSecondsAfterFinished: 3600}
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: localhost/trainer:cpu
              command:
                - bash
                - -c
                - |
                  cd /tmp && torchrun --nnodes=1:4 --node_rank $RANK \
                    --rdzv_endpoint "$MASTER_ADDR:$MASTER_PORT" \
                    --no-python python -c 'import os, torch.distributed as d; d.init_process_group("gloo"); d.barrier(); print("world", d.get_world_size())'
