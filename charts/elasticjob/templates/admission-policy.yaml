{{- /* A release that installs nothing else cluster-wide may lack the rights for this. */ -}}
{{- if and (dig "admissionPolicy" "install" true .Values.AsMap) (or (include "elasticjob.readsCluster" .) .Values.crd.install) }}
{{- $name := include "elasticjob.name" . }}
{{- $metadata := dict "name" (printf "%s-%s" $name .Release.Namespace) "labels" (include "elasticjob.labels" . | fromYaml) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      {{- range $group, $resources := dict
        "" (list "pods" "services" "secrets")
        "discovery.k8s.io" (list "endpointslices")
        "networking.k8s.io" (list "networkpolicies")
        "kueue.x-k8s.io" (list "workloads" "workloads/status")
        "scheduling.volcano.sh" (list "podgroups")
        "scheduling.x-k8s.io" (list "podgroups") }}
      - {apiGroups: [{{ $group | quote }}], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: {{ toJson $resources }}}
      {{- end }}
  matchConditions:
    - name: is-the-operator
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  validations:
    - message: The ElasticJob operator may change only objects that an ElasticJob controls
      expression: >-
        [dyn(object), dyn(oldObject)].all(o, o == null || (has(o.metadata.ownerReferences) &&
        o.metadata.ownerReferences.exists(r, r.kind == "ElasticJob" && r.apiVersion.startsWith("elasticjob.dev/") &&
        has(r.controller) && r.controller)))
    - message: The ElasticJob operator may not have a token made for a ServiceAccount
      expression: request.resource.resource != "secrets" || object == null || dyn(object).type == "Opaque"
    - message: The ElasticJob operator may give endpoints only to a job's own Service
      expression: >-
        request.resource.resource != "endpointslices" || object == null ||
        (object.metadata.labels["kubernetes.io/service-name"] == object.metadata.name &&
        object.metadata.name.matches("-[0-9a-f]{6}-etcd$"))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]
{{- end }}
