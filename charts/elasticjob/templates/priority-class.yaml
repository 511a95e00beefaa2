{{- if .Values.surplusPriorityClass.install }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .Values.surplusPriorityClass.name }}
  labels: {{- include "elasticjob.labels" . | nindent 4 }}
value: {{ int .Values.surplusPriorityClass.value }}
preemptionPolicy: Never
description: Workers above an ElasticJob's minimum. They make way for any other pod, and the job shrinks.
{{- end }}
