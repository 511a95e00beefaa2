resources: [job.yaml]
configMapGenerator:
  - name: fsdp-code
    files: [train.py]
    options: {disableNameSuffixHash: true}
