apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: sharded
spec:
  minNodes: 2
  maxNodes: 3
  template:
    spec:
      containers:
        - name: trainer
          image: my/trainer  # any image with PyTorch, transformers and s3fs
          command: [torchrun, /code/train.py, /texts, --checkpoint-dir=s3://my-bucket/sharded]
          envFrom:
            - secretRef: {name: s3-credentials}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any AWS_ENDPOINT_URL
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: texts, mountPath: /texts, readOnly: true}
      volumes:
        - {name: code, configMap: {name: sharded-code}}
        - {name: texts, persistentVolumeClaim: {claimName: texts}}  # ReadOnlyMany
      affinity:
        podAntiAffinity:  # one worker to a machine
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {elasticjob.dev/job-name: sharded, elasticjob.dev/role: worker}
