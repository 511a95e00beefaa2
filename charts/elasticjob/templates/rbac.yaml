{{- $name := include "elasticjob.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "elasticjob.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "elasticjob.labels" . | nindent 4 }}
rules:
  # delete: ttlSecondsAfterFinished.
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs/status], verbs: [update]}
  # patch: stops a pod but keeps its log.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  # torchrun tells only its log why a process failed.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, delete]}
  # Each job's certificates, by name. The operator can't list Secrets.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, delete]}
  # list: a volume that can't be mounted shows only in Events.
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "elasticjob.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
