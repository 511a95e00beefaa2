{{- if .Values.userRoles.install }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "elasticjob.name" . }}-view
  labels:
    {{- include "elasticjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs], verbs: [get, list, watch]}
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs/status, elasticjobs/scale], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "elasticjob.name" . }}-edit
  labels:
    {{- include "elasticjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs], verbs: [create, update, patch, delete, deletecollection]}
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs/scale], verbs: [update, patch]}
{{- end }}
