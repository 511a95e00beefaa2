{{- if .Values.crd.install }}
# Generated from operator/elasticjob by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticjobs.elasticjob.dev
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: elasticjob.dev
  scope: Namespaced
  names:
    kind: ElasticJob
    plural: elasticjobs
    singular: elasticjob
    shortNames: [ej]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: State, type: string, jsonPath: .status.state}
    - {name: Nodes, type: integer, jsonPath: .status.nodes}
    - {name: Min, type: integer, jsonPath: .spec.minNodes}
    - {name: Max, type: integer, jsonPath: .spec.maxNodes}
    - {name: Round, type: integer, jsonPath: .status.round}
    - {name: Failures, type: integer, jsonPath: .status.failures}
    - {name: Evictions, type: integer, jsonPath: .status.evictions}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Running")].message', priority: 1}
    subresources:
      status: {}
      scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
    schema:
      openAPIV3Schema:
        type: object
        description: A PyTorch job that trains on as many nodes as it can get, between a minimum and a maximum.
        required: [spec]
        x-kubernetes-validations:
        - {rule: self.metadata.name.size() <= 63, message: 'metadata.name must be at most 63 characters, because it labels the job''s pods'}
        - {rule: '!has(self.status) || !has(self.status.fullNodes) || (has(self.status) && has(self.status.resizeMode) && self.status.resizeMode == ''Auto'') || self.spec.maxNodes <= self.status.fullNodes
            || self.spec.maxNodes <= oldSelf.spec.maxNodes', message: 'maxNodes cannot exceed status.fullNodes, the size that a Trainer or Lightning run is defined by', fieldPath: .spec.maxNodes}
        - {rule: '!(has(self.status) && has(self.status.resizeMode) && self.status.resizeMode == ''Held'') || !has(self.status.fullNodes) || self.spec.maxNodes >= self.status.fullNodes || self.spec.maxNodes
            >= oldSelf.spec.maxNodes', message: 'maxNodes cannot be less than status.fullNodes, because the job is held at that size', fieldPath: .spec.maxNodes}
        - {rule: (has(self.spec.resizePolicy) && self.spec.resizePolicy == 'InPlace') == (has(oldSelf.spec.resizePolicy) && oldSelf.spec.resizePolicy == 'InPlace') && (!has(self.status) || !has(self.status.startTime)
            || ((has(self.spec.resizePolicy) && self.spec.resizePolicy == 'Restart') == (has(oldSelf.spec.resizePolicy) && oldSelf.spec.resizePolicy == 'Restart') && (has(self.status.resizeMode) || (has(self.spec.resizePolicy)
            && self.spec.resizePolicy == 'Auto') == (has(oldSelf.spec.resizePolicy) && oldSelf.spec.resizePolicy == 'Auto'))) || (!has(self.status.resizeMode) && !(has(self.spec.resizePolicy) && self.spec.resizePolicy
            == 'Auto'))), message: resizePolicy cannot be changed, fieldPath: .spec.resizePolicy}
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            type: object
            description: The job that is wanted.
            required: [minNodes, maxNodes, template]
            properties:
              minNodes: {type: integer, description: 'Training starts once this many nodes have joined, and pauses below it. A node is one worker pod.', minimum: 1, maximum: 2048}
              maxNodes: {type: integer, description: The most nodes that the job may use., minimum: 1, maximum: 2048}
              template:
                type: object
                description: An ordinary pod template. Its first container trains. Its restartPolicy is always set to Never.
                properties:
                  metadata:
                    type: object
                    properties:
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                      creationTimestamp: {type: string}
                      deletionGracePeriodSeconds: {type: integer}
                      deletionTimestamp: {type: string}
                      finalizers:
                        type: array
                        items: {type: string}
                      generateName: {type: string}
                      generation: {type: integer}
                      labels:
                        type: object
                        additionalProperties: {type: string}
                      name: {type: string}
                      namespace: {type: string}
                      ownerReferences:
                        type: array
                        items:
                          type: object
                          properties:
                            apiVersion: {type: string}
                            blockOwnerDeletion: {type: boolean}
                            controller: {type: boolean}
                            kind: {type: string}
                            name: {type: string}
                            uid: {type: string}
                      resourceVersion: {type: string}
                      selfLink: {type: string}
                      uid: {type: string}
                  spec:
                    type: object
                    properties:
                      activeDeadlineSeconds: {type: integer}
                      affinity:
                        type: object
                        properties:
                          nodeAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    preference:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                    weight: {type: integer}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: object
                                properties:
                                  nodeSelectorTerms:
                                    type: array
                                    items:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                          podAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                          podAntiAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                      automountServiceAccountToken: {type: boolean}
                      containers:
                        type: array
                        items:
                          type: object
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  containerPort: {type: integer}
                                  hostIP: {type: string}
                                  hostPort: {type: integer}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  bindMountOptions:
                                    type: array
                                    items: {type: string}
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                          required: [name, image]
                        minItems: 1
                      dnsConfig:
                        type: object
                        properties:
                          nameservers:
                            type: array
                            items: {type: string}
                          options:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          searches:
                            type: array
                            items: {type: string}
                      dnsPolicy: {type: string}
                      enableServiceLinks: {type: boolean}
                      evictionResponders:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            priority: {type: integer}
                      hostAliases:
                        type: array
                        items:
                          type: object
                          properties:
                            hostnames:
                              type: array
                              items: {type: string}
                            ip: {type: string}
                      hostIPC: {type: boolean}
                      hostNetwork: {type: boolean}
                      hostPID: {type: boolean}
                      hostUsers: {type: boolean}
                      hostname: {type: string}
                      hostnameOverride: {type: string}
                      imagePullSecrets:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      initContainers:
                        type: array
                        items:
                          type: object
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-preserve-unknown-fields: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  containerPort: {type: integer}
                                  hostIP: {type: string}
                                  hostPort: {type: integer}
                                  name: {type: string}
                                  protocol: {type: string}
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-preserve-unknown-fields: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  bindMountOptions:
                                    type: array
                                    items: {type: string}
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                      nodeName: {type: string}
                      nodeSelector:
                        type: object
                        additionalProperties: {type: string}
                      os:
                        type: object
                        properties:
                          name: {type: string}
                      overhead:
                        type: object
                        additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      preemptionPolicy: {type: string}
                      priority: {type: integer}
                      priorityClassName: {type: string}
                      readinessGates:
                        type: array
                        items:
                          type: object
                          properties:
                            conditionType: {type: string}
                      resourceClaims:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            resourceClaimName: {type: string}
                            resourceClaimTemplateName: {type: string}
                      resources:
                        type: object
                        properties:
                          claims:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                request: {type: string}
                          limits:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                          requests:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      restartPolicy: {type: string}
                      runtimeClassName: {type: string}
                      schedulerName: {type: string}
                      schedulingGates:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      schedulingGroup:
                        type: object
                        properties:
                          podGroupName: {type: string}
                      securityContext:
                        type: object
                        properties:
                          appArmorProfile:
                            type: object
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          fsGroup: {type: integer}
                          fsGroupChangePolicy: {type: string}
                          runAsGroup: {type: integer}
                          runAsNonRoot: {type: boolean}
                          runAsUser: {type: integer}
                          seLinuxChangePolicy: {type: string}
                          seLinuxOptions:
                            type: object
                            properties:
                              level: {type: string}
                              role: {type: string}
                              type: {type: string}
                              user: {type: string}
                          seccompProfile:
                            type: object
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          supplementalGroups:
                            type: array
                            items: {type: integer}
                          supplementalGroupsPolicy: {type: string}
                          sysctls:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          windowsOptions:
                            type: object
                            properties:
                              gmsaCredentialSpec: {type: string}
                              gmsaCredentialSpecName: {type: string}
                              hostProcess: {type: boolean}
                              runAsUserName: {type: string}
                      serviceAccount: {type: string}
                      serviceAccountName: {type: string}
                      setHostnameAsFQDN: {type: boolean}
                      shareProcessNamespace: {type: boolean}
                      subdomain: {type: string}
                      terminationGracePeriodSeconds: {type: integer}
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            effect: {type: string}
                            key: {type: string}
                            operator: {type: string}
                            tolerationSeconds: {type: integer}
                            value: {type: string}
                      topologySpreadConstraints:
                        type: array
                        items:
                          type: object
                          properties:
                            labelSelector:
                              type: object
                              properties:
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: string}
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string}
                            matchLabelKeys:
                              type: array
                              items: {type: string}
                            maxSkew: {type: integer}
                            minDomains: {type: integer}
                            nodeAffinityPolicy: {type: string}
                            nodeTaintsPolicy: {type: string}
                            topologyKey: {type: string}
                            whenUnsatisfiable: {type: string}
                      volumes:
                        type: array
                        items:
                          type: object
                          properties:
                            awsElasticBlockStore:
                              type: object
                              properties:
                                fsType: {type: string}
                                partition: {type: integer}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            azureDisk:
                              type: object
                              properties:
                                cachingMode: {type: string}
                                diskName: {type: string}
                                diskURI: {type: string}
                                fsType: {type: string}
                                kind: {type: string}
                                readOnly: {type: boolean}
                            azureFile:
                              type: object
                              properties:
                                readOnly: {type: boolean}
                                secretName: {type: string}
                                shareName: {type: string}
                            cephfs:
                              type: object
                              properties:
                                monitors:
                                  type: array
                                  items: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                                secretFile: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            cinder:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeID: {type: string}
                            configMap:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer}
                                      path: {type: string}
                                      user: {type: integer}
                                name: {type: string}
                                optional: {type: boolean}
                            csi:
                              type: object
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                nodePublishSecretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                                volumeAttributes:
                                  type: object
                                  additionalProperties: {type: string}
                            downwardAPI:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      mode: {type: integer}
                                      path: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      user: {type: integer}
                            emptyDir:
                              type: object
                              properties:
                                medium: {type: string}
                                mode: {type: integer}
                                sizeLimit: {x-kubernetes-preserve-unknown-fields: true}
                            ephemeral:
                              type: object
                              properties:
                                volumeClaimTemplate:
                                  type: object
                                  properties:
                                    metadata:
                                      type: object
                                      properties:
                                        annotations:
                                          type: object
                                          additionalProperties: {type: string}
                                        creationTimestamp: {type: string}
                                        deletionGracePeriodSeconds: {type: integer}
                                        deletionTimestamp: {type: string}
                                        finalizers:
                                          type: array
                                          items: {type: string}
                                        generateName: {type: string}
                                        generation: {type: integer}
                                        labels:
                                          type: object
                                          additionalProperties: {type: string}
                                        name: {type: string}
                                        namespace: {type: string}
                                        ownerReferences:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              apiVersion: {type: string}
                                              blockOwnerDeletion: {type: boolean}
                                              controller: {type: boolean}
                                              kind: {type: string}
                                              name: {type: string}
                                              uid: {type: string}
                                        resourceVersion: {type: string}
                                        selfLink: {type: string}
                                        uid: {type: string}
                                    spec:
                                      type: object
                                      properties:
                                        accessModes:
                                          type: array
                                          items: {type: string}
                                        dataSource:
                                          type: object
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                        dataSourceRef:
                                          type: object
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                            namespace: {type: string}
                                        resources:
                                          type: object
                                          properties:
                                            limits:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                            requests:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                        selector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        storageClassName: {type: string}
                                        volumeAttributesClassName: {type: string}
                                        volumeMode: {type: string}
                                        volumeName: {type: string}
                            fc:
                              type: object
                              properties:
                                fsType: {type: string}
                                lun: {type: integer}
                                readOnly: {type: boolean}
                                targetWWNs:
                                  type: array
                                  items: {type: string}
                                wwids:
                                  type: array
                                  items: {type: string}
                            flexVolume:
                              type: object
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                options:
                                  type: object
                                  additionalProperties: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            flocker:
                              type: object
                              properties:
                                datasetName: {type: string}
                                datasetUUID: {type: string}
                            gcePersistentDisk:
                              type: object
                              properties:
                                fsType: {type: string}
                                partition: {type: integer}
                                pdName: {type: string}
                                readOnly: {type: boolean}
                            gitRepo:
                              type: object
                              properties:
                                directory: {type: string}
                                repository: {type: string}
                                revision: {type: string}
                            glusterfs:
                              type: object
                              properties:
                                endpoints: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                            hostPath:
                              type: object
                              properties:
                                path: {type: string}
                                type: {type: string}
                            image:
                              type: object
                              properties:
                                pullPolicy: {type: string}
                                reference: {type: string}
                            iscsi:
                              type: object
                              properties:
                                chapAuthDiscovery: {type: boolean}
                                chapAuthSession: {type: boolean}
                                fsType: {type: string}
                                initiatorName: {type: string}
                                iqn: {type: string}
                                iscsiInterface: {type: string}
                                lun: {type: integer}
                                portals:
                                  type: array
                                  items: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                targetPortal: {type: string}
                            name: {type: string}
                            nfs:
                              type: object
                              properties:
                                path: {type: string}
                                readOnly: {type: boolean}
                                server: {type: string}
                            persistentVolumeClaim:
                              type: object
                              properties:
                                claimName: {type: string}
                                readOnly: {type: boolean}
                            photonPersistentDisk:
                              type: object
                              properties:
                                fsType: {type: string}
                                pdID: {type: string}
                            portworxVolume:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            projected:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                sources:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      clusterTrustBundle:
                                        type: object
                                        properties:
                                          labelSelector:
                                            type: object
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  properties:
                                                    key: {type: string}
                                                    operator: {type: string}
                                                    values:
                                                      type: array
                                                      items: {type: string}
                                              matchLabels:
                                                type: object
                                                additionalProperties: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          signerName: {type: string}
                                          user: {type: integer}
                                      configMap:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer}
                                                path: {type: string}
                                                user: {type: integer}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      downwardAPI:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                fieldRef:
                                                  type: object
                                                  properties:
                                                    apiVersion: {type: string}
                                                    fieldPath: {type: string}
                                                mode: {type: integer}
                                                path: {type: string}
                                                resourceFieldRef:
                                                  type: object
                                                  properties:
                                                    containerName: {type: string}
                                                    divisor: {x-kubernetes-preserve-unknown-fields: true}
                                                    resource: {type: string}
                                                user: {type: integer}
                                      podCertificate:
                                        type: object
                                        properties:
                                          certificateChainPath: {type: string}
                                          credentialBundlePath: {type: string}
                                          keyPath: {type: string}
                                          keyType: {type: string}
                                          maxExpirationSeconds: {type: integer}
                                          signerName: {type: string}
                                          user: {type: integer}
                                          userAnnotations:
                                            type: object
                                            additionalProperties: {type: string}
                                      secret:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer}
                                                path: {type: string}
                                                user: {type: integer}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      serviceAccountToken:
                                        type: object
                                        properties:
                                          audience: {type: string}
                                          expirationSeconds: {type: integer}
                                          path: {type: string}
                                          user: {type: integer}
                            quobyte:
                              type: object
                              properties:
                                group: {type: string}
                                readOnly: {type: boolean}
                                registry: {type: string}
                                tenant: {type: string}
                                user: {type: string}
                                volume: {type: string}
                            rbd:
                              type: object
                              properties:
                                fsType: {type: string}
                                image: {type: string}
                                keyring: {type: string}
                                monitors:
                                  type: array
                                  items: {type: string}
                                pool: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            scaleIO:
                              type: object
                              properties:
                                fsType: {type: string}
                                gateway: {type: string}
                                protectionDomain: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                sslEnabled: {type: boolean}
                                storageMode: {type: string}
                                storagePool: {type: string}
                                system: {type: string}
                                volumeName: {type: string}
                            secret:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer}
                                      path: {type: string}
                                      user: {type: integer}
                                optional: {type: boolean}
                                secretName: {type: string}
                            storageos:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeName: {type: string}
                                volumeNamespace: {type: string}
                            vsphereVolume:
                              type: object
                              properties:
                                fsType: {type: string}
                                storagePolicyID: {type: string}
                                storagePolicyName: {type: string}
                                volumePath: {type: string}
                    required: [containers]
                required: [spec]
              replicas: {type: integer, description: 'Nodes wanted now. Unset, it follows maxNodes. `kubectl scale` sets it, and an HPA needs it set.', minimum: 1, maximum: 2048}
              spares: {type: integer, description: 'Managed only. Pods beyond the wanted nodes, which wait with the script loaded to take a lost node''s place.', minimum: 0, maximum: 256}
              procsPerNode: {type: integer, description: 'Processes on each node. Unset: the command''s own --nproc-per-node, else the GPU limit, else 1.', minimum: 1, maximum: 1024}
              allowedNodes:
                type: array
                description: Managed only. Train only at these sizes. The other pods wait as spares.
                minItems: 1
                maxItems: 2048
                items: {type: integer, minimum: 1, maximum: 2048}
              launcher:
                type: string
                description: Managed injects an agent, and needs only PyTorch. Torchrun is PyTorch's own, and needs python-etcd too.
                enum: [Managed, Torchrun]
                default: Managed
              resizePolicy:
                type: string
                description: Auto (unset) resizes Trainer and Lightning as the same run, or holds them. InPlace fails them instead.
                enum: [Auto, Restart, InPlace]
              resumeArgs:
                type: array
                description: Managed only. Added to the script's arguments, as typed, in every start after it has saved a checkpoint.
                maxItems: 64
                items: {type: string, maxLength: 2000, pattern: '^[^\x00]*$'}
              warmStart: {type: boolean, description: 'Managed only. Training processes are forked from one that has imported torch, unless this is false.'}
              checkpointGraceSeconds: {type: integer, description: 'Managed only. Time from SIGTERM to SIGKILL on a planned change, and the pods'' default grace. Unset: 90.', minimum: 0, maximum: 86400}
              scaleUpDelaySeconds: {type: integer, description: 'Managed only. The least time between the start of a round and growing again. Unset: 0.', minimum: 0, maximum: 86400}
              heartbeatTimeoutSeconds: {type: integer, description: 'A node that stays silent for this long is evicted, and the others go on without it.', minimum: 3, maximum: 3600, default: 10}
              suspend: {type: boolean, description: 'Removes all pods. The job keeps its counters, and resumes when this is cleared.', default: false}
              activeDeadlineSeconds: {type: integer, description: The job fails this long after it started or last resumed., minimum: 1, maximum: 31536000}
              ttlSecondsAfterFinished: {type: integer, description: 'The job is deleted, with its pods and their logs, this long after it ends.', minimum: 0, maximum: 31536000}
              failurePolicy:
                type: object
                description: What the job's own failures may cost.
                properties:
                  backoffLimit: {type: integer, description: 'Retries for the whole job. Only its own failures count: a lost or preempted node is free.', minimum: 0, maximum: 10000, default: 6}
                  resetAfterSeconds: {type: integer, description: This much training without a failure sets the count of failures back to zero., minimum: 1, maximum: 31536000, default: 3600}
                  joinTimeoutSeconds: {type: integer, description: How long a started container may take to join the rendezvous., minimum: 1, maximum: 86400, default: 600}
                  rules:
                    type: array
                    description: Managed only. The first rule that matches decides. With none, the failure is counted.
                    maxItems: 20
                    items:
                      type: object
                      description: What to do about a failure with certain exit codes.
                      required: [action, onExitCodes]
                      properties:
                        action:
                          type: string
                          description: Fail the job at once, count the failure as usual, or retry without counting it.
                          enum: [FailJob, Count, Ignore]
                        onExitCodes:
                          type: object
                          description: Compared with the exit code of the process or container that failed first.
                          required: [operator, values]
                          properties:
                            operator:
                              type: string
                              description: Whether the rule is for these codes, or for all others.
                              enum: [In, NotIn]
                            values:
                              type: array
                              description: Exit codes. A process that a signal ended has 128 plus the signal's number.
                              minItems: 1
                              maxItems: 255
                              items: {type: integer, minimum: 1, maximum: 255}
                  progressTimeoutSeconds: {type: integer, description: 'Managed only. With no optimizer step for this long, every process logs its stack and the round fails.', minimum: 1, maximum: 31536000}
                  slowNodes:
                    type: string
                    description: 'Managed only. Replace moves a node that stays slow, if the job can train without it. Unset: Report.'
                    enum: [Report, Replace]
                default: {}
              scheduling:
                type: object
                description: How the job shares the cluster with others.
                properties:
                  surplusPriorityClassName: {type: string, description: 'For the pods above the minimum, so that other jobs can preempt them. The chart has elasticjob-surplus.', maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                  gangTimeoutSeconds: {type: integer, description: 'A job that holds only part of its minimum for this long frees those nodes, and tries again after a pause.', minimum: 1, maximum: 86400}
                  podGroup:
                    type: string
                    description: The job gets a PodGroup of this scheduler, which then places its minimum all together or not at all.
                    enum: [Volcano, SchedulerPlugins]
                default: {}
            x-kubernetes-validations:
            - {rule: self.minNodes <= self.maxNodes, message: minNodes must not exceed maxNodes, fieldPath: .minNodes}
            - {rule: '!has(self.replicas) || (self.minNodes <= self.replicas && self.replicas <= self.maxNodes)', message: replicas must be between minNodes and maxNodes, fieldPath: .replicas}
            - {rule: '!has(self.allowedNodes) || self.allowedNodes.all(n, self.minNodes <= n && n <= self.maxNodes)', message: allowedNodes must all be between minNodes and maxNodes, fieldPath: .allowedNodes}
            - {rule: '!has(self.allowedNodes) || !has(self.replicas) || self.allowedNodes.exists(n, n <= self.replicas)', message: replicas must be at least the smallest of allowedNodes, fieldPath: .replicas}
            - {rule: 'self.launcher != ''Managed'' || size(self.template.spec.containers) == 0 || (has(self.template.spec.containers[0].command) && size(self.template.spec.containers[0].command) > 0)',
              message: 'the first container needs a command, because the Managed launcher cannot see an image''s entry point', fieldPath: .template}
            - {rule: self.launcher == 'Managed' || !has(self.allowedNodes), message: allowedNodes needs the Managed launcher, fieldPath: .allowedNodes}
            - {rule: self.launcher == 'Managed' || !has(self.spares), message: spares needs the Managed launcher, fieldPath: .spares}
            - {rule: self.launcher == 'Managed' || !has(self.warmStart), message: warmStart needs the Managed launcher, fieldPath: .warmStart}
            - {rule: self.launcher == 'Managed' || !has(self.resumeArgs), message: resumeArgs needs the Managed launcher, fieldPath: .resumeArgs}
            - {rule: self.launcher == 'Managed' || !has(self.checkpointGraceSeconds), message: checkpointGraceSeconds needs the Managed launcher, fieldPath: .checkpointGraceSeconds}
            - {rule: self.launcher == 'Managed' || !has(self.scaleUpDelaySeconds), message: scaleUpDelaySeconds needs the Managed launcher, fieldPath: .scaleUpDelaySeconds}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.rules), message: failurePolicy.rules needs the Managed launcher, fieldPath: .failurePolicy.rules}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.progressTimeoutSeconds), message: failurePolicy.progressTimeoutSeconds needs the Managed launcher, fieldPath: .failurePolicy.progressTimeoutSeconds}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.slowNodes), message: failurePolicy.slowNodes needs the Managed launcher, fieldPath: .failurePolicy.slowNodes}
            - {rule: self.launcher == 'Managed' || !(has(self.resizePolicy) && self.resizePolicy == 'InPlace'), message: resizePolicy InPlace needs the Managed launcher, fieldPath: .resizePolicy}
            - {rule: self.launcher == 'Managed' || !(has(self.resizePolicy) && self.resizePolicy == 'Auto'), message: resizePolicy Auto needs the Managed launcher, fieldPath: .resizePolicy}
            - {rule: self.launcher == oldSelf.launcher, message: launcher cannot be changed, fieldPath: .launcher}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.template) ? has(oldSelf.template) && self.template == oldSelf.template : !has(oldSelf.template))', message: template can only be changed
                while the job is suspended, fieldPath: .template}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.procsPerNode) ? has(oldSelf.procsPerNode) && self.procsPerNode == oldSelf.procsPerNode : !has(oldSelf.procsPerNode))', message: procsPerNode
                can only be changed while the job is suspended, fieldPath: .procsPerNode}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.heartbeatTimeoutSeconds) ? has(oldSelf.heartbeatTimeoutSeconds) && self.heartbeatTimeoutSeconds == oldSelf.heartbeatTimeoutSeconds : !has(oldSelf.heartbeatTimeoutSeconds))',
              message: heartbeatTimeoutSeconds can only be changed while the job is suspended, fieldPath: .heartbeatTimeoutSeconds}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.scheduling.surplusPriorityClassName) ? has(oldSelf.scheduling.surplusPriorityClassName) && self.scheduling.surplusPriorityClassName ==
                oldSelf.scheduling.surplusPriorityClassName : !has(oldSelf.scheduling.surplusPriorityClassName))', message: scheduling.surplusPriorityClassName can only be changed while the job is suspended,
              fieldPath: .scheduling.surplusPriorityClassName}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.scheduling.podGroup) ? has(oldSelf.scheduling.podGroup) && self.scheduling.podGroup == oldSelf.scheduling.podGroup : !has(oldSelf.scheduling.podGroup))',
              message: scheduling.podGroup can only be changed while the job is suspended, fieldPath: .scheduling.podGroup}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.warmStart) ? has(oldSelf.warmStart) && self.warmStart == oldSelf.warmStart : !has(oldSelf.warmStart))', message: warmStart can only be
                changed while the job is suspended, fieldPath: .warmStart}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.minNodes) ? has(oldSelf.minNodes) && self.minNodes == oldSelf.minNodes : !has(oldSelf.minNodes)) || self.launcher != ''Torchrun''', message: 'minNodes
                can only be changed while the job is suspended if its launcher is Torchrun, which fixes it at launch', fieldPath: .minNodes}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.maxNodes) ? has(oldSelf.maxNodes) && self.maxNodes == oldSelf.maxNodes : !has(oldSelf.maxNodes)) || self.launcher != ''Torchrun''', message: 'maxNodes
                can only be changed while the job is suspended if its launcher is Torchrun, which fixes it at launch', fieldPath: .maxNodes}
          status:
            type: object
            description: The job as the operator last saw it.
            properties:
              conditions:
                type: array
                description: The job's conditions.
                items:
                  type: object
                  description: One fact about the job, with the reason for it.
                  required: [type, status, reason, message, lastTransitionTime]
                  properties:
                    type: {type: string, description: 'Which condition it is, such as Running, Degraded, Succeeded or Failed.'}
                    status:
                      type: string
                      description: Whether the condition holds.
                      enum: ['True', 'False']
                    reason: {type: string, description: 'Why, in one CamelCase word.'}
                    message: {type: string, description: 'Why, for a person.'}
                    lastTransitionTime: {type: string, format: date-time, description: When status last changed.}
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
              observedGeneration: {type: integer, description: The generation of the spec that this status answers.}
              state:
                type: string
                description: The conditions in one word.
                enum: [Queued, Pending, Running, Recovering, Suspended, Succeeded, Failed]
              replicas: {type: integer, description: 'Worker pods that the job has or has asked for, without its spares and those that are leaving.'}
              selector: {type: string, description: The label selector of the worker pods.}
              nodes: {type: integer, description: Nodes that are training now.}
              round: {type: integer, description: The latest round. A round is one set of nodes training together; the first is 1.}
              nextRound:
                type: object
                description: Managed only. The round that is being prepared, if one is.
                required: [round, cause, since]
                properties:
                  round: {type: integer, description: The number that the round will have.}
                  cause: {type: string, description: The verdict that the present round will get.}
                  since: {type: string, format: date-time, description: When this stage of the change began.}
                  members:
                    type: array
                    description: Its pods in rank order. Unset while the job waits for a pod to replace one that is leaving.
                    items: {type: string}
                  preparation: {type: integer, description: 'Set with the members. A change that is overtaken by another is prepared anew, under the next number.'}
              preparations: {type: integer, description: How many preparations have been begun.}
              failures: {type: integer, description: Failures counted against backoffLimit.}
              evictions: {type: integer, description: Nodes evicted because their heartbeats stopped.}
              lastFailure:
                type: object
                description: The latest failure that was counted.
                required: [message]
                properties:
                  message: {type: string, description: 'What went wrong, with the end of the traceback or log.'}
                  podName: {type: string, description: 'The pod that failed first. It is kept, so that its log can be read.'}
                  nodeName: {type: string, description: The machine that the pod ran on.}
                  rank: {type: integer, description: The global rank of the process that failed first.}
                  exitCode: {type: integer, description: 'Its exit code; 128 plus the number of the signal, if one ended it.'}
                  time: {type: string, format: date-time, description: When the failure was counted.}
              failedStarts:
                type: object
                description: Set from a new pod's failure to start until the job has all the pods that it wants.
                required: [count, last, retryTime, pods]
                properties:
                  count: {type: integer, description: How often that has happened in a row. The wait doubles each time.}
                  last:
                    type: object
                    description: The latest of them.
                    required: [message]
                    properties:
                      message: {type: string, description: 'What went wrong, with the end of the traceback or log.'}
                      podName: {type: string, description: 'The pod that failed first. It is kept, so that its log can be read.'}
                      nodeName: {type: string, description: The machine that the pod ran on.}
                      rank: {type: integer, description: The global rank of the process that failed first.}
                      exitCode: {type: integer, description: 'Its exit code; 128 plus the number of the signal, if one ended it.'}
                      time: {type: string, format: date-time, description: When the failure was counted.}
                  retryTime: {type: string, format: date-time, description: When the job asks for such a pod again.}
                  pods: {type: integer, description: 'How many pods the job keeps until then, unless it needs more to train.'}
              progress:
                type: object
                description: Managed only. Written at most every 10 seconds, and when a round ends.
                required: [step, time]
                properties:
                  step: {type: integer, description: 'In a job that resizes in place, the committed step. Else the count of rank 0''s optimizer, or of its calls.'}
                  total: {type: integer, description: Only for jobs that resize in place. The number of steps that the training has.}
                  time: {type: string, format: date-time, description: When that step was reported.}
                  stepsPerSecond: {type: number, description: 'The recent pace, without the stalls between rounds. It is 0 once steps have stopped.'}
                  ranks:
                    type: array
                    description: The paces of up to 64 ranks. Of more, the slowest half and the fastest half are given.
                    items:
                      type: object
                      description: How one rank's usual step is spent. Each part is a median over about half a minute.
                      required: [rank, computingSeconds, loadingSeconds, waitingSeconds]
                      properties:
                        rank: {type: integer, description: The global rank of the process.}
                        computingSeconds: {type: number, description: Outside collectives and DataLoaders.}
                        loadingSeconds: {type: number, description: In DataLoaders.}
                        waitingSeconds: {type: number, description: In collectives.}
              suspects:
                type: array
                description: Managed only. Up to eight ranks that are hung, and eight that are slow.
                items:
                  type: object
                  description: A rank that holds the job up.
                  required: [rank, podName, reason, message, since]
                  properties:
                    rank: {type: integer, description: The global rank of the process.}
                    podName: {type: string, description: Its pod.}
                    nodeName: {type: string, description: The machine that the pod runs on.}
                    reason: {type: string, description: Hung or Slow.}
                    message: {type: string, description: 'Where it hangs, or by how much it is slow and in what.'}
                    since: {type: string, format: date-time, description: When it became a suspect.}
              stalledSince: {type: string, format: date-time, description: 'Managed only. The last step before a hang or a change of round, until the next step.'}
              slowReplacements:
                type: array
                description: 'The latest nodes that slowNodes: Replace has moved.'
                items:
                  type: object
                  description: A node that was replaced for being slow.
                  required: [rank, time]
                  properties:
                    rank: {type: integer, description: 'The rank that was slow. If its next pod is slow too, the machine was not the cause.'}
                    time: {type: string, format: date-time, description: When it was replaced.}
              history:
                type: array
                description: The latest 20 rounds, oldest first.
                items:
                  type: object
                  description: One stretch of training by one set of nodes.
                  required: [round, nodes, cause, startTime]
                  properties:
                    round: {type: integer, description: The round's number.}
                    nodes: {type: integer, description: How many nodes took part.}
                    cause: {type: string, description: 'Why it was formed: Started, or the verdict on the round before.'}
                    startTime: {type: string, format: date-time, description: When it was formed.}
                    endTime: {type: string, format: date-time, description: When it ended.}
                    verdict: {type: string, description: 'Why it ended, such as NodeJoined or PodLost. Of the verdicts, only WorkerFailed counts against backoffLimit.'}
                    detail: {type: string, description: 'More about the verdict, such as which pods could not reach which, or what failed.'}
                    preparation: {type: integer, description: Set if it was prepared while the round before trained. It is the number of that preparation.}
                    gapSeconds: {type: number, description: 'From the end of the round before, or from resuming, to its start.'}
                    stallSeconds: {type: number, description: 'Managed only. From the last step before this round to its first, or to its end if it took none.'}
                    stepsLost: {type: integer, description: Managed only. Steps that this round had to repeat. It is left out if the script's optimizer does not say.}
                    lostWorkSeconds: {type: number, description: The time that those steps had taken.}
                    firstStep: {type: integer, description: Managed only. The step that it began at.}
                    firstStepTime: {type: string, format: date-time, description: When it took its first step.}
                    lastStep: {type: integer, description: The step that it had reached when another round or a suspension followed.}
                    lastStepTime: {type: string, format: date-time, description: When it took that step.}
                    globalBatch: {type: integer, description: 'Managed only. The samples that all ranks train on in a usual step, if they come from DataLoaders.'}
                    hungSeconds: {type: number, description: The time in hangs that ended by themselves.}
                    hangs:
                      type: array
                      description: Its latest three hangs.
                      items:
                        type: object
                        description: A time in which a round took no step, and seemed to do no other work.
                        required: [time, step, message]
                        properties:
                          time: {type: string, format: date-time, description: When the last step before it was taken.}
                          step: {type: integer, description: That step.}
                          message: {type: string, description: 'Who held the job up, and where.'}
                          seconds: {type: number, description: 'How long it lasted, if it ended by itself.'}
              earlierRounds:
                type: object
                description: 'The time that history does not hold: older rounds, and gaps that a suspension ended.'
                properties:
                  activeSeconds: {type: number, description: In rounds and in the gaps before them.}
                  stallSeconds: {type: number, description: The part of that without training.}
              beforeFirstStep:
                type: object
                description: Managed only. The part of all rounds' time that passed before the job's first step. Goodput leaves it out.
                properties:
                  activeSeconds: {type: number, description: In rounds and in the gaps before them.}
                  stallSeconds: {type: number, description: The part of that without training.}
              startTime: {type: string, format: date-time, description: When the job first started.}
              completionTime: {type: string, format: date-time, description: When the job succeeded or failed.}
              workers:
                type: array
                description: The job's workers. Any other worker pod is on its way out, or kept for its log.
                items:
                  type: object
                  description: One worker pod that the job has or has asked for.
                  required: [name]
                  properties:
                    name: {type: string, description: The pod's name. No name is used twice.}
                    state:
                      type: string
                      description: Requested, Pending (its pod exists), Starting (its container runs), Joined or Finished.
                      enum: [Requested, Pending, Starting, Joined, Finished]
                    nodeName: {type: string, description: The machine that it runs on.}
                    rank: {type: integer, description: 'Its node rank in the latest round, if it took part.'}
                    excused: {type: boolean, description: 'True if a crash of this pod will not count as a failure, because its round has already ended.'}
                    surplus: {type: boolean, description: 'Whether other jobs can take its place: its pod has the surplus priority class, or a Workload of its own.'}
                    workload: {type: string, description: 'Under Kueue, the Workload whose quota it uses.'}
                    setAside: {type: string, description: 'Why rounds go on without it, while they do. It rejoins if its peers reach it again.'}
                    leaving:
                      type: object
                      description: Set while it trains on until the next round is ready.
                      required: [verdict]
                      properties:
                        verdict: {type: string, description: 'What its round will end with: PodLost, ScaledDown, QuotaReclaimed or NodeSlow.'}
                        detail: {type: string, description: More about the verdict.}
                    brokenLinks: {type: integer, description: 'How often it has been one end of a broken link. Of the two ends, the one with more is replaced.'}
                    hasTrained: {type: boolean, description: Managed only. Set once it has been a member of a round that took a step.}
              podsNamed: {type: integer, description: How many worker names have been given out.}
              rendezvous:
                type: object
                description: The job's etcd.
                required: [podName, revision]
                properties:
                  podName: {type: string, description: The job's etcd pod.}
                  revision: {type: string, description: A hash of the fields that can't change under running pods.}
                  created: {type: boolean, description: Whether the pod has been seen.}
                  reached: {type: boolean, description: Whether the operator has read from it.}
                  round: {type: integer, description: Torchrun only. The number that etcd has for the latest round.}
              rendezvousCount: {type: integer, description: How many etcd pods the job has had.}
              queue:
                type: object
                description: Set while Kueue decides whether the job runs.
                required: [name, workload, nodes, revision]
                properties:
                  name: {type: string, description: The LocalQueue.}
                  workload: {type: string, description: The Workload for the job's minimum and its etcd. Each further pod has one of its own.}
                  nodes: {type: integer, description: How many worker pods that Workload is for.}
                  revision: {type: string, description: A hash of what that Workload was made from.}
                  admitted: {type: boolean, description: Whether the job may run.}
              timesQueued: {type: integer, description: How many Workloads have been named for the job's minimum.}
              podGroup: {type: string, description: The scheduler whose PodGroup the job has or has asked for.}
              retryTime: {type: string, format: date-time, description: The end of the current back-off.}
              retryReason: {type: string, description: What that back-off follows.}
              shortSince: {type: string, format: date-time, description: 'With gangTimeoutSeconds: since when the job has held only part of its minimum.'}
              nodesFreed: {type: boolean, description: Set during the pause that follows a gang timeout.}
              healthySeconds: {type: integer, description: 'Training time since the last failure, without that of the latest round.'}
              avoidedNodes:
                type: array
                description: Machines that went silent. New pods go elsewhere if they can.
                items: {type: string}
              faultyNodes:
                type: array
                description: Machines with two failures in a row. No pod goes there until failures are reset or the job needs them.
                items: {type: string}
              agentImage: {type: string, description: Managed only. The image from which the job's pods get their agent. A suspension clears it.}
              framework: {type: string, description: 'Managed only. What runs the script''s training loop: transformers, lightning or pytorch_lightning.'}
              resizedBy: {type: string, description: 'Managed only. How the script is seen to go through a change: InPlace, or Restart, as a framework''s FSDP does.'}
              fullNodes: {type: integer, description: The job's largest size when it first trained. A Trainer or Lightning job is the run of that size.}
              resizeMode: {type: string, description: 'Auto until the script is seen to use Trainer or Lightning, and then SameRun or Held. Unset under Restart.'}
              saved:
                type: object
                description: Managed only. Set once the script has saved its trained weights. From then on it is given spec.resumeArgs.
                required: [round]
                properties:
                  round: {type: integer, description: The latest round in which the script was seen to save.}
                  paths:
                    type: array
                    description: The first few files or folders that it saved to. It may have renamed or removed them since.
                    items: {type: string}
                  firstWeights:
                    type: array
                    description: Digests of its weights before they were trained, by which a start that has not resumed is recognised.
                    items: {type: string}
              furthestStep: {type: integer, description: Managed only. The highest step of the rounds before the latest. Only later steps count as healthy.}
{{- end }}
