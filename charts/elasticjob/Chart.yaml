apiVersion: v2
name: elasticjob
description: A Kubernetes operator for elastic PyTorch training
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [pytorch, training, elastic, spot]
