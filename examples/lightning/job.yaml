apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: lightning
spec:
  minNodes: 1
  maxNodes: 3
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/trainer:cpu  # any image with PyTorch and lightning
          command: [torchrun, /code/train.py, /checkpoints/lightning, --steps=240, --pause=0.2]
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: code, configMap: {name: lightning-code}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}  # ReadWriteMany
