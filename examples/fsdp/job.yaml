apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: fsdp
spec:
  minNodes: 1
  maxNodes: 3
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/trainer:cpu  # any image with PyTorch 2.6 or later
          command: [torchrun, /code/train.py, /checkpoints/fsdp, --steps=240, --pause=0.2]
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: code, configMap: {name: fsdp-code}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}  # ReadWriteMany
