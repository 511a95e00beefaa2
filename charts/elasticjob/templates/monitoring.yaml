{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "elasticjob.metadata" (list . $monitoring.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      interval: {{ $monitoring.podMonitor.interval }}
      honorLabels: true  # a job's series keep its namespace, and don't get the operator's
{{- end }}
{{- if $monitoring.alerts.enabled }}
{{- /* Another release's leader must not hide that this one has none. */}}
{{- $leader := printf "elasticjob_leader{namespace=%q}" .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "elasticjob.metadata" (list . $monitoring.alerts.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "elasticjob_leader" $leader | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "elasticjob.metadata" (list . $monitoring.dashboard.labels) | nindent 2 }}
data:
  elasticjob.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
