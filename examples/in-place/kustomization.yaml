resources: [job.yaml]
configMapGenerator:
  - name: spirals-code
    files: [train.py]
    options: {disableNameSuffixHash: true}
