resources: [job.yaml]
configMapGenerator:
  - name: lightning-code
    files: [train.py]
    options: {disableNameSuffixHash: true}
