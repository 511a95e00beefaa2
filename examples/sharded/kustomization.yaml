resources: [job.yaml]
configMapGenerator:
  - name: sharded-code
    files: [train.py]
    options: {disableNameSuffixHash: true}
