apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "elasticjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "elasticjob.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # there is no leader election; running jobs go on during the gap
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "elasticjob.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "elasticjob.name" . }}
      {{- include "elasticjob.placement" .Values | nindent 6 }}
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "elasticjob.image" (list .Values.image .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --health-port=8080
            - --log-level={{ .Values.logLevel }}
            - {{ printf "--settings=%s" (include "elasticjob.settings" . | fromYaml | toJson) | quote }}
          ports: [{name: health, containerPort: 8080}]
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          resources: {{ .Values.resources | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes:
        - name: tmp  # client keys pass through here, so it stays in memory
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
