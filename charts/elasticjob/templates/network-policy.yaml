{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "elasticjob.metadata" (list .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress: [{from: {{ toJson . }}, ports: [{port: health}]}]
  {{- end }}
{{- end }}
