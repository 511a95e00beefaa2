"""Translates Kubeflow Trainer's TrainJobs, by the rules with which its controller merges a job into its runtime."""
