{{- define "elasticjob.name" -}}
{{- (contains "elasticjob" .Release.Name | ternary .Release.Name (printf "%s-elasticjob" .Release.Name)) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "elasticjob.selector" -}}
app.kubernetes.io/name: elasticjob
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "elasticjob.labels" -}}
{{ include "elasticjob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* An image's full name, from a list of its values and a default tag. */}}
{{- define "elasticjob.image" -}}
{{- $image := first . -}}
{{- $tag := $image.tag | default (last .) -}}
{{- list $image.registry $image.repository | compact | join "/" -}}
{{- if $image.digest }}@{{ $image.digest }}{{ else }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}{{ end -}}
{{- end -}}

{{/* The pod fields that say where a pod runs and how it pulls, from the values at that level. */}}
{{- define "elasticjob.placement" -}}
{{- pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" "imagePullSecrets" | toYaml -}}
{{- end -}}

{{/* The metadata of an object in the release's namespace, from a list of the root and any further labels. */}}
{{- define "elasticjob.metadata" -}}
{{- $root := first . -}}
name: {{ include "elasticjob.name" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- merge (include "elasticjob.labels" $root | fromYaml) (rest . | first | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* Not empty if the operator may read objects that are in no namespace. */}}
{{- define "elasticjob.readsCluster" -}}
{{- if or (empty .Values.watchNamespaces) .Values.readClusterObjects }}true{{ end -}}
{{- end -}}

{{- define "elasticjob.settings" -}}
apiLimit: {{ .Values.apiLimit | toJson }}
faultConditions: {{ (include "elasticjob.readsCluster" . | empty | ternary list (.Values.faultConditions | default list)) | toJson }}
topologyLabels: {{ (include "elasticjob.readsCluster" . | empty | ternary list (.Values.topologyLabels | default list)) | toJson }}
{{- with .Values.autoscaling }}{{/* which `helm upgrade --reuse-values` may leave out */}}
machineStartSeconds: {{ .machineStartSeconds | default 0 | int }}
removalTaints: {{ (include "elasticjob.readsCluster" $ | empty | ternary list (.removalTaints | default list)) | toJson }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
operatorPeer:
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}}
  podSelector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
{{- end }}
agent:
  image: {{ include "elasticjob.image" (list .Values.image .Chart.AppVersion) | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  imagePullSecrets: {{ .Values.agent.imagePullSecrets | toJson }}
etcd:
  image: {{ include "elasticjob.image" (list .Values.etcd.image "") | quote }}
  {{- with .Values.etcd.torchrunImage }}
  torchrunImage: {{ include "elasticjob.image" (list (merge (deepCopy .) (omit $.Values.etcd.image "digest")) "") | quote }}
  {{- end }}
  imagePullPolicy: {{ .Values.etcd.image.pullPolicy }}
  resources: {{ .Values.etcd.resources | default dict | toJson }}
  podSpec: {{- include "elasticjob.placement" .Values.etcd | nindent 4 }}
{{- end -}}
