apiVersion: apps/v1
kind: Deployment
metadata: {{- include "elasticjob.metadata" (list .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "elasticjob.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "elasticjob.name" . }}
      {{- include "elasticjob.placement" .Values | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]  # or the pods of the last version would count
          labelSelector:
            matchLabels: {{- include "elasticjob.selector" . | nindent 14 }}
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
            - --lease={{ .Release.Namespace }}/{{ include "elasticjob.name" . }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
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
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "elasticjob.metadata" (list .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
{{- end }}
