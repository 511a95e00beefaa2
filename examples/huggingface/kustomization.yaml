resources: [job.yaml]
configMapGenerator:
  - name: huggingface-code
    files: [train.py]
    options: {disableNameSuffixHash: true}
