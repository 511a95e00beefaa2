resources: [job.yaml]
configMapGenerator:
  - name: distilgpt2-code
    files: [train.py]
    options: {disableNameSuffixHash: true}
