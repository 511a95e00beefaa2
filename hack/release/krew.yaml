apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: elasticjob
spec:
  version: VERSION
  shortDescription: Run and follow elastic PyTorch jobs
  description: Creates ElasticJobs, and shows their status, logs and stacks.
  caveats: It needs python3, 3.11 or later. Its first run installs its dependencies with pip.
  platforms:
    - selector:
        matchExpressions:
          - {key: os, operator: In, values: [darwin, linux]}
      uri: ARCHIVE
      sha256: CHECKSUM
      bin: kubectl-elasticjob
