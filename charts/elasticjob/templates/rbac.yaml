{{- /* docs/security.md gives the reason for each permission. */ -}}
{{- $name := include "elasticjob.name" . -}}
{{- $account := dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace | toJson -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "elasticjob.metadata" (list .) | nindent 2 }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "elasticjob.labels" $ | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs/status, elasticjobs/finalizers], verbs: [update]}
  - {apiGroups: [elasticjob.dev], resources: [elasticjobs/scale], verbs: [patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices/restricted], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], resourceNames: [default], verbs: [get]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [get, list, watch, create, patch, delete]}
  {{- if $.Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{{ $account }}]
{{- end }}
{{- if include "elasticjob.readsCluster" . }}
{{- $metadata := dict "name" (printf "%s-reader-%s" $name .Release.Namespace) "labels" (include "elasticjob.labels" . | fromYaml) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors, workloadpriorityclasses], verbs: [get]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $metadata.name }}}
subjects: [{{ $account }}]
{{- end }}
{{- $metadata := include "elasticjob.metadata" (list .) | fromYaml | merge (dict "name" (print $name "-election")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $metadata.name }}}
subjects: [{{ $account }}]
