apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: spirals
spec:
  minNodes: 2
  maxNodes: 3
  heartbeatTimeoutSeconds: 5
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/trainer:cpu  # any image with PyTorch
          command: [torchrun, /code/train.py, --checkpoint=/checkpoints/spirals.pt, --steps=800, --pause=0.05]
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: code, configMap: {name: spirals-code}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}  # ReadWriteMany
      affinity:
        podAntiAffinity:  # one worker to a machine
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {elasticjob.dev/job-name: spirals, elasticjob.dev/role: worker}
