"""Each job's loop in the operator's process, and the parts of the Kubernetes backend that it makes its passes over."""
