# A job of the archived TorchElastic Controller, with its etcd in the same file.
apiVersion: v1
kind: Service
metadata: {name: etcd-service}
spec:
  selector: {app: etcd}
  ports: [{port: 2379}]
---
apiVersion: elastic.pytorch.org/v1alpha1
kind: ElasticJob
metadata:
  name: photos
spec:
  rdzvEndpoint: etcd-service:2379
  minReplicas: 1
  maxReplicas: 128
  backoffLimit: 2
  cleanPodPolicy: Running
  replicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template:
        apiVersion: v1
        kind: Pod
        spec:
          containers:
            - name: worker
              image: localhost/trainer:cpu
              args:  # the image's entry point was the launcher
                - --nproc_per_node=1
                - --no-python
                - python
                - -c
                - import torch.distributed as d; d.init_process_group("gloo"); d.barrier(); print("world", d.get_world_size())
