apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: distilgpt2
spec:
  minNodes: 1
  maxNodes: 3
  template:
    spec:
      containers:
        - name: trainer
          image: my/trainer  # any image with PyTorch and transformers
          command: [torchrun, /code/train.py, --checkpoint-dir=/checkpoints/distilgpt2, --output=/checkpoints/tuned]
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: code, configMap: {name: distilgpt2-code}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}  # ReadWriteMany
      affinity:
        podAntiAffinity:  # one worker to a machine
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {elasticjob.dev/job-name: distilgpt2, elasticjob.dev/role: worker}
