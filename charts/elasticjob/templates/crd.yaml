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
        - {rule: '!has(self.spec.replicas) || (has(self.status) && has(self.status.defaultReplicas) && self.status.defaultReplicas == self.spec.replicas) || (self.spec.minNodes <= self.spec.replicas &&
            self.spec.replicas <= self.spec.maxNodes)', message: replicas must be between minNodes and maxNodes, fieldPath: .spec.replicas}
        - {rule: '!has(self.spec.replicas) || (has(self.status) && has(self.status.defaultReplicas) && self.status.defaultReplicas == self.spec.replicas) || !has(self.spec.allowedNodes) || self.spec.allowedNodes.exists(n,
            n <= self.spec.replicas)', message: replicas must be at least the smallest of allowedNodes, fieldPath: .spec.replicas}
        - {rule: '!has(self.status) || !has(self.status.fullNodes) || (has(self.status) && has(self.status.resizeMode) && self.status.resizeMode == ''Auto'') || self.spec.maxNodes <= self.status.fullNodes
            || self.spec.maxNodes <= oldSelf.spec.maxNodes', message: 'maxNodes cannot exceed status.fullNodes, the size that a Trainer or Lightning run is defined by', fieldPath: .spec.maxNodes}
        - {rule: '!(has(self.status) && has(self.status.resizeMode) && self.status.resizeMode == ''Held'') || !has(self.status.fullNodes) || self.spec.maxNodes >= self.status.fullNodes || self.spec.maxNodes
            >= oldSelf.spec.maxNodes', message: 'maxNodes cannot be less than status.fullNodes, because the job is held at that size', fieldPath: .spec.maxNodes}
        - {rule: (has(self.spec.resizePolicy) && self.spec.resizePolicy == 'InPlace') == (has(oldSelf.spec.resizePolicy) && oldSelf.spec.resizePolicy == 'InPlace') && (!has(self.status) || !has(self.status.startTime)
            || ((has(self.spec.resizePolicy) && self.spec.resizePolicy == 'Restart') == (has(oldSelf.spec.resizePolicy) && oldSelf.spec.resizePolicy == 'Restart') && (has(self.status.resizeMode) || (has(self.spec.resizePolicy)
            && self.spec.resizePolicy == 'Auto') == (has(oldSelf.spec.resizePolicy) && oldSelf.spec.resizePolicy == 'Auto'))) || (!has(self.status.resizeMode) && !(has(self.spec.resizePolicy) && self.spec.resizePolicy
            == 'Auto'))), message: 'resizePolicy cannot be changed to or from InPlace, or to or from Auto once the job has started', fieldPath: .spec.resizePolicy}
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            type: object
            description: The job that is wanted.
            required: [minNodes, maxNodes, template]
            properties:
              minNodes: {type: integer, description: The fewest nodes to train on. Training waits while fewer have joined. A node is one worker pod., minimum: 1, maximum: 2048}
              maxNodes: {type: integer, description: The most nodes that the job may use., minimum: 1, maximum: 2048}
              template:
                type: object
                description: The template of the worker pods. Its first container runs the training. restartPolicy is always set to Never.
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
                      workloadRef:
                        type: object
                        properties:
                          name: {type: string}
                          podGroup: {type: string}
                          podGroupReplicaKey: {type: string}
                    required: [containers]
                required: [spec]
              replicas: {type: integer, description: 'How many nodes the job asks for now. Defaults to maxNodes. `kubectl scale` sets it, and an HPA needs it set.', minimum: 1, maximum: 2048}
              spares: {type: integer, description: 'Managed only. How many extra pods wait, with the script loaded, to take the place of a lost node.', minimum: 0, maximum: 256}
              procsPerNode: {type: integer, description: 'The training processes per node. Defaults to the command''s --nproc-per-node, or else one per device, or 1.', minimum: 1, maximum: 1024}
              allowedNodes:
                type: array
                description: Managed only. The numbers of nodes that the job may train on. Pods beyond such a number wait as spares.
                minItems: 1
                maxItems: 2048
                items: {type: integer, minimum: 1, maximum: 2048}
              launcher:
                type: string
                description: What starts the training processes in each pod. Managed injects this project's agent, and needs only PyTorch in the image. Torchrun uses PyTorch's own torchrun, and needs python-etcd
                  too.
                enum: [Managed, Torchrun]
                default: Managed
              resizePolicy:
                type: string
                description: What happens to a Hugging Face Trainer or Lightning script when the number of nodes changes. Auto, the default, keeps the script running and gives the same run at any size.
                  If that is not possible, the job trains only at its full size. InPlace fails the job instead, and also if the script uses neither framework nor the elasticjob library. Restart restarts
                  the script at each change. Auto and InPlace need the Managed launcher.
                enum: [Auto, Restart, InPlace]
              resumeArgs:
                type: array
                description: Managed only. Arguments that make the script resume from a checkpoint, such as --resume. They are appended as typed to the script's arguments, at every start after it has saved
                  a checkpoint. There may be 64, of up to 2,000 characters each.
                maxItems: 64
                items: {type: string, maxLength: 2000, pattern: '^[^\x00]*$'}
              checkpointUrl: {type: string, description: 'Managed only. An fsspec URL for the job''s checkpoints, such as s3://bucket/run. The image needs its driver. A Trainer or Lightning job uploads
                  its checkpoints there, and its output folder once it has succeeded, so that it needs no shared volume. It is also the default for the library''s checkpoint_dir.', maxLength: 500, pattern: '^[A-Za-z][A-Za-z0-9+._-]*://[^\x00]+$'}
              warmStart: {type: boolean, description: Managed only. Whether to fork the training processes from one that has imported torch. Defaults to true.}
              nodeCheck: {type: boolean, description: Managed only. Whether to check each new node's devices before it joins. Defaults to true.}
              checkpointGraceSeconds: {type: integer, description: Managed only. How many seconds the script has between SIGTERM and SIGKILL in a planned change. Defaults to 90. It is also the default for
                  the pods' terminationGracePeriodSeconds., minimum: 0, maximum: 86400}
              scaleUpDelaySeconds: {type: integer, description: Managed only. The least number of seconds from the start of a round until the job grows again. Defaults to 0., minimum: 0, maximum: 86400}
              heartbeatTimeoutSeconds: {type: integer, description: 'A node that sends no heartbeat for this many seconds is evicted, and the others go on without it.', minimum: 3, maximum: 3600, default: 10}
              suspend: {type: boolean, description: 'If true, all of the job''s pods are removed. The job keeps its counters, and resumes when this is set to false.', default: false}
              activeDeadlineSeconds: {type: integer, description: The job fails if it is still active this many seconds after it started or last resumed., minimum: 1, maximum: 31536000}
              ttlSecondsAfterFinished: {type: integer, description: 'The job is deleted, with its pods and their logs, this many seconds after it succeeds or fails.', minimum: 0, maximum: 31536000}
              failurePolicy:
                type: object
                description: Which failures count, and how many the job may have.
                properties:
                  backoffLimit: {type: integer, description: How many failures the whole job retries before it fails. A lost or preempted node does not count as a failure., minimum: 0, maximum: 10000, default: 6}
                  resetAfterSeconds: {type: integer, description: The count of failures goes back to zero after this many seconds of training without a failure., minimum: 1, maximum: 31536000, default: 3600}
                  joinTimeoutSeconds: {type: integer, description: How many seconds a worker's container may run without joining the rendezvous before its pod counts as failed., minimum: 1, maximum: 86400,
                    default: 600}
                  rules:
                    type: array
                    description: Managed only. Rules that handle failures by exit code. The first rule that matches applies. If none matches, the failure is counted.
                    maxItems: 20
                    items:
                      type: object
                      description: What to do about a failure with certain exit codes.
                      required: [action, onExitCodes]
                      properties:
                        action:
                          type: string
                          description: FailJob fails the job at once. Count counts the failure against backoffLimit. Ignore retries without counting.
                          enum: [FailJob, Count, Ignore]
                        onExitCodes:
                          type: object
                          description: The exit codes that the rule applies to. It checks the process or container that failed first.
                          required: [operator, values]
                          properties:
                            operator:
                              type: string
                              description: In matches the exit codes in values. NotIn matches all other exit codes.
                              enum: [In, NotIn]
                            values:
                              type: array
                              description: The exit codes to compare with. A process that was killed by a signal has 128 plus the signal's number.
                              minItems: 1
                              maxItems: 255
                              items: {type: integer, minimum: 1, maximum: 255}
                  progressTimeoutSeconds: {type: integer, description: 'Managed only. How many seconds the job may go without an optimizer step. After that, every process logs its stack and the round fails.',
                    minimum: 1, maximum: 31536000}
                  slowNodes:
                    type: string
                    description: Managed only. What to do about a node that stays slower than the others. Report, the default, only reports it. Replace also replaces its pod, if the job can train without
                      it.
                    enum: [Report, Replace]
                  onNotFinite:
                    type: string
                    description: Managed only. What a job that resizes in place does about a batch whose gradients are NaN or infinite. Fail, the default, ends the job with NotFinite. SkipStep leaves that
                      step's update out, up to 10 times in a row.
                    enum: [Fail, SkipStep]
                default: {}
              scheduling:
                type: object
                description: How the job shares the cluster with others.
                properties:
                  surplusPriorityClassName: {type: string, description: 'The PriorityClass for the pods above the job''s minimum size, so that other jobs can preempt them. The Helm chart provides the class
                      elasticjob-surplus.', maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                  gangTimeoutSeconds: {type: integer, description: 'If only part of the job''s minimum is scheduled for this many seconds, it frees those nodes and retries later.', minimum: 1, maximum: 86400}
                  podGroup:
                    type: string
                    description: The gang scheduler to create a PodGroup for. It schedules the job's minimum size all together or not at all.
                    enum: [Volcano, SchedulerPlugins]
                default: {}
            x-kubernetes-validations:
            - {rule: self.minNodes <= self.maxNodes, message: minNodes must not exceed maxNodes, fieldPath: .minNodes}
            - {rule: '!has(self.allowedNodes) || self.allowedNodes.all(n, self.minNodes <= n && n <= self.maxNodes)', message: allowedNodes must all be between minNodes and maxNodes, fieldPath: .allowedNodes}
            - {rule: 'self.launcher != ''Managed'' || size(self.template.spec.containers) == 0 || (has(self.template.spec.containers[0].command) && size(self.template.spec.containers[0].command) > 0)',
              message: 'the first container needs a command, because the Managed launcher cannot see an image''s entry point', fieldPath: .template}
            - {rule: self.launcher == 'Managed' || !has(self.allowedNodes), message: allowedNodes needs the Managed launcher, fieldPath: .allowedNodes}
            - {rule: self.launcher == 'Managed' || !has(self.spares), message: spares needs the Managed launcher, fieldPath: .spares}
            - {rule: self.launcher == 'Managed' || !has(self.warmStart), message: warmStart needs the Managed launcher, fieldPath: .warmStart}
            - {rule: self.launcher == 'Managed' || !has(self.nodeCheck), message: nodeCheck needs the Managed launcher, fieldPath: .nodeCheck}
            - {rule: self.launcher == 'Managed' || !has(self.resumeArgs), message: resumeArgs needs the Managed launcher, fieldPath: .resumeArgs}
            - {rule: self.launcher == 'Managed' || !has(self.checkpointUrl), message: checkpointUrl needs the Managed launcher, fieldPath: .checkpointUrl}
            - {rule: self.launcher == 'Managed' || !has(self.checkpointGraceSeconds), message: checkpointGraceSeconds needs the Managed launcher, fieldPath: .checkpointGraceSeconds}
            - {rule: self.launcher == 'Managed' || !has(self.scaleUpDelaySeconds), message: scaleUpDelaySeconds needs the Managed launcher, fieldPath: .scaleUpDelaySeconds}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.rules), message: failurePolicy.rules needs the Managed launcher, fieldPath: .failurePolicy.rules}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.progressTimeoutSeconds), message: failurePolicy.progressTimeoutSeconds needs the Managed launcher, fieldPath: .failurePolicy.progressTimeoutSeconds}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.slowNodes), message: failurePolicy.slowNodes needs the Managed launcher, fieldPath: .failurePolicy.slowNodes}
            - {rule: self.launcher == 'Managed' || !has(self.failurePolicy.onNotFinite), message: failurePolicy.onNotFinite needs the Managed launcher, fieldPath: .failurePolicy.onNotFinite}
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
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.nodeCheck) ? has(oldSelf.nodeCheck) && self.nodeCheck == oldSelf.nodeCheck : !has(oldSelf.nodeCheck))', message: nodeCheck can only be
                changed while the job is suspended, fieldPath: .nodeCheck}
            - {rule: 'oldSelf.suspend || self.suspend || (has(self.checkpointUrl) ? has(oldSelf.checkpointUrl) && self.checkpointUrl == oldSelf.checkpointUrl : !has(oldSelf.checkpointUrl))', message: checkpointUrl
                can only be changed while the job is suspended, fieldPath: .checkpointUrl}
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
                    type: {type: string, description: 'The condition''s type, such as Running, Degraded, Succeeded or Failed.'}
                    status:
                      type: string
                      description: Whether the condition holds.
                      enum: ['True', 'False']
                    reason: {type: string, description: 'The reason for the status, as one CamelCase word.'}
                    message: {type: string, description: A human-readable explanation of the status.}
                    lastTransitionTime: {type: string, format: date-time, description: When status last changed.}
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
              observedGeneration: {type: integer, description: The generation of the spec that this status is based on.}
              state:
                type: string
                description: A one-word summary of the conditions.
                enum: [Queued, Pending, Running, Recovering, Suspended, Succeeded, Failed]
              replicas: {type: integer, description: 'How many worker pods the job has or has requested, without spares and pods that are leaving.'}
              defaultReplicas: {type: integer, description: The value that the operator has given spec.replicas for a PodDisruptionBudget. It then follows maxNodes.}
              selector: {type: string, description: The label selector of the worker pods.}
              nodes: {type: integer, description: How many nodes are training now.}
              round: {type: integer, description: 'The number of the latest round, counted from 1. A round is a stretch of training by one set of nodes.'}
              nextRound:
                type: object
                description: Managed only. The round that is being prepared, if one is.
                required: [round, cause, since]
                properties:
                  round: {type: integer, description: The number that the round will have.}
                  cause: {type: string, description: Why the change is made. This will be the current round's verdict.}
                  since: {type: string, format: date-time, description: When this stage of the change began.}
                  members:
                    type: array
                    description: The next round's pods, in rank order. Unset while the job waits for a pod to replace one that is leaving.
                    items: {type: string}
                  preparation: {type: integer, description: 'The number of this attempt to prepare a round. It is set with members, and goes up if they change.'}
              preparations: {type: integer, description: How many attempts the job has made to prepare a round while another trained.}
              failures: {type: integer, description: How many failures count against backoffLimit.}
              evictions: {type: integer, description: How many nodes were evicted because their heartbeats stopped.}
              lastFailure:
                type: object
                description: The latest failure that was counted.
                required: [message]
                properties:
                  message: {type: string, description: 'What went wrong, with the end of the traceback or log.'}
                  podName: {type: string, description: 'The pod that failed first. It is kept, so that its log can be read.'}
                  nodeName: {type: string, description: The machine that the pod ran on.}
                  rank: {type: integer, description: The global rank of the process that failed first.}
                  exitCode: {type: integer, description: 'That process''s exit code. If a signal killed it, this is 128 plus the signal''s number.'}
                  time: {type: string, format: date-time, description: When the failure was counted.}
              failedStarts:
                type: object
                description: New pods that failed before they could train. It is cleared once the job has all the pods that it wants.
                required: [count, last, retryTime, pods]
                properties:
                  count: {type: integer, description: How many starts have failed in a row. The wait before the next attempt doubles each time.}
                  last:
                    type: object
                    description: The latest failed start.
                    required: [message]
                    properties:
                      message: {type: string, description: 'What went wrong, with the end of the traceback or log.'}
                      podName: {type: string, description: 'The pod that failed first. It is kept, so that its log can be read.'}
                      nodeName: {type: string, description: The machine that the pod ran on.}
                      rank: {type: integer, description: The global rank of the process that failed first.}
                      exitCode: {type: integer, description: 'That process''s exit code. If a signal killed it, this is 128 plus the signal''s number.'}
                      time: {type: string, format: date-time, description: When the failure was counted.}
                  retryTime: {type: string, format: date-time, description: When the job next tries to replace the pod that failed.}
                  pods: {type: integer, description: 'How many pods the job keeps until retryTime, unless it needs more to train.'}
              progress:
                type: object
                description: Managed only. How far training has come. It is updated at most every 10 seconds, and when a round ends.
                required: [step, time]
                properties:
                  step: {type: integer, description: 'The latest step. In a job that resizes in place, this is the last committed step. Otherwise it is the step count of rank 0''s optimizer, or else the
                      number of calls to that optimizer.'}
                  total: {type: integer, description: The total number of steps to train. Set only for jobs that resize in place.}
                  time: {type: string, format: date-time, description: When the latest step was reported.}
                  stepsPerSecond: {type: number, description: 'The recent training speed, without the stalls between rounds. It is 0 once steps have stopped.'}
                  loss: {type: number, description: 'The sum of what rank 0 passes to backward() in a step, as a mean over about a second.'}
                  lossHistory:
                    type: object
                    description: The loss so far.
                    required: [steps, losses]
                    properties:
                      steps:
                        type: array
                        description: The steps, in order.
                        items: {type: integer}
                      losses:
                        type: array
                        description: The loss at each.
                        items: {type: number}
                  ranks:
                    type: array
                    description: The step times of up to 64 ranks. A larger job lists its 32 slowest and its 32 fastest ranks.
                    items:
                      type: object
                      description: Where one rank spends the time of a typical step. Each figure is a median over about half a minute.
                      required: [rank, computingSeconds, loadingSeconds, waitingSeconds]
                      properties:
                        rank: {type: integer, description: The global rank of the process.}
                        computingSeconds: {type: number, description: The seconds per step spent outside collectives and DataLoaders.}
                        loadingSeconds: {type: number, description: The seconds per step spent in DataLoaders.}
                        waitingSeconds: {type: number, description: The seconds per step spent in collectives.}
              suspects:
                type: array
                description: 'Managed only. The ranks that hold the job up: at most eight that are hung, and eight that are slow.'
                items:
                  type: object
                  description: A rank that holds the job up.
                  required: [rank, podName, reason, message, since]
                  properties:
                    rank: {type: integer, description: The global rank of the process.}
                    podName: {type: string, description: The pod that the rank runs in.}
                    nodeName: {type: string, description: The machine that the pod runs on.}
                    reason: {type: string, description: 'Why the rank is a suspect: Hung or Slow.'}
                    message: {type: string, description: 'Where the rank hangs, or how much slower it is and in which part of a step.'}
                    since: {type: string, format: date-time, description: When it became a suspect.}
              stalledSince: {type: string, format: date-time, description: 'Managed only. When the last step was taken, if a hang or a change of round has stalled the job since.'}
              slowReplacements:
                type: array
                description: The latest nodes that were replaced because failurePolicy.slowNodes is Replace.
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
                    cause: {type: string, description: 'Why the round began: Started for the first, and otherwise the previous round''s verdict.'}
                    startTime: {type: string, format: date-time, description: When the round began.}
                    endTime: {type: string, format: date-time, description: When the round ended.}
                    verdict: {type: string, description: 'Why the round ended, such as NodeJoined or PodLost. Only WorkerFailed counts against backoffLimit.'}
                    detail: {type: string, description: 'An explanation of the verdict, such as which pods could not reach each other, or what failed.'}
                    notice: {type: string, description: Managed only. Why the round did not resume from the job's own newest checkpoint.}
                    preparation: {type: integer, description: 'The number of the attempt that prepared this round, if it was prepared while the previous round trained.'}
                    gapSeconds: {type: number, description: 'The seconds from the end of the previous round, or from when the job resumed, to the start of this round.'}
                    stallSeconds: {type: number, description: 'Managed only. The seconds from the last step before this round to its first step, or its end if it took none.'}
                    stepsLost: {type: integer, description: Managed only. How many steps this round had to repeat. Unset if the script's optimizer does not show that.}
                    lostWorkSeconds: {type: number, description: How many seconds the repeated steps had taken the first time.}
                    firstStep: {type: integer, description: Managed only. The step that the round began at.}
                    firstStepTime: {type: string, format: date-time, description: When the round took its first step.}
                    lastStep: {type: integer, description: The last step that the round reached. It is set when another round or a suspension follows.}
                    lastStepTime: {type: string, format: date-time, description: When the round took its last step.}
                    globalBatch: {type: integer, description: 'Managed only. The samples per typical step, summed over all ranks. Set only if they come from DataLoaders.'}
                    hungSeconds: {type: number, description: The total seconds of the round's hangs that ended by themselves.}
                    hangs:
                      type: array
                      description: The round's latest three hangs.
                      items:
                        type: object
                        description: A period in which a round took no step, and seemed to do no other work.
                        required: [time, step, message]
                        properties:
                          time: {type: string, format: date-time, description: When the last step before the hang was taken.}
                          step: {type: integer, description: The number of the last step before the hang.}
                          message: {type: string, description: 'Which rank held the job up, and where in the code.'}
                          seconds: {type: number, description: 'How many seconds the hang lasted, if it ended by itself.'}
              earlierRounds:
                type: object
                description: 'The total time that history does not cover: older rounds, and waits for a round that a suspension ended.'
                properties:
                  activeSeconds: {type: number, description: The seconds spent in rounds and in the gaps before them.}
                  stallSeconds: {type: number, description: The part of activeSeconds in which the job did not train.}
                  nodeSeconds: {type: number, description: 'The same time as activeSeconds, once for each node of its round. Release 0.1 has not counted it.'}
              beforeFirstStep:
                type: object
                description: Managed only. The time spent in and between rounds before the job's first step. Goodput leaves it out.
                properties:
                  activeSeconds: {type: number, description: The seconds spent in rounds and in the gaps before them.}
                  stallSeconds: {type: number, description: The part of activeSeconds in which the job did not train.}
                  nodeSeconds: {type: number, description: 'The same time as activeSeconds, once for each node of its round. Release 0.1 has not counted it.'}
              startTime: {type: string, format: date-time, description: When the job first started.}
              completionTime: {type: string, format: date-time, description: When the job succeeded or failed.}
              workers:
                type: array
                description: The job's workers. A worker pod that is not listed is being deleted, or is kept for its log.
                items:
                  type: object
                  description: One worker pod that the job has or has asked for.
                  required: [name]
                  properties:
                    name: {type: string, description: The pod's name. No name is used twice.}
                    state:
                      type: string
                      description: One of Requested, Pending (its pod exists), Starting (its container runs), Joined or Finished.
                      enum: [Requested, Pending, Starting, Joined, Finished]
                    nodeName: {type: string, description: The machine that it runs on.}
                    rank: {type: integer, description: 'Its node rank in the latest round, if it took part.'}
                    excused: {type: boolean, description: 'True if a crash of this pod will not count as a failure, because its round has already ended.'}
                    surplus: {type: boolean, description: 'True if other jobs can preempt the pod, because it has the surplus priority class or its own Kueue Workload.'}
                    workload: {type: string, description: 'The Kueue Workload whose quota the pod uses, if the job is in a queue.'}
                    setAside: {type: string, description: Why the pod is left out of rounds for now. It rejoins if the other pods can reach it again.}
                    leaving:
                      type: object
                      description: Why the pod is about to leave. It keeps training until the next round is ready.
                      required: [verdict]
                      properties:
                        verdict: {type: string, description: 'The verdict that the round will get when the pod leaves, such as PodLost, ScaledDown or NodeSlow.'}
                        detail: {type: string, description: A human-readable explanation of the verdict.}
                    brokenLinks: {type: integer, description: 'How often this pod and another could not reach each other. Of two such pods, the one with more is replaced.'}
                    checkWaived: {type: boolean, description: 'True if the pod may train although it has failed its node check, since the job has found no better machine.'}
                    hasTrained: {type: boolean, description: Managed only. True once the pod has been a member of a round that took a step.}
              podsNamed: {type: integer, description: How many worker pod names have been used. The next pod's name ends in this number.}
              rendezvous:
                type: object
                description: The etcd server through which the job's workers find each other.
                required: [podName, revision]
                properties:
                  podName: {type: string, description: The name of the job's etcd pod.}
                  revision: {type: string, description: A hash of the spec's fields that can't change while pods are running.}
                  created: {type: boolean, description: Whether the operator has seen the etcd pod.}
                  reached: {type: boolean, description: Whether the operator has read from this etcd.}
                  round: {type: integer, description: 'Torchrun only. torchrun''s own number for the latest round, as stored in etcd.'}
              rendezvousCount: {type: integer, description: How many etcd pods the job has had.}
              queue:
                type: object
                description: The job's place in a Kueue queue. Set only while Kueue decides whether the job runs.
                required: [name, workload, nodes, revision]
                properties:
                  name: {type: string, description: The name of the LocalQueue.}
                  workload: {type: string, description: The Workload that requests quota for the job's minimum size and its etcd. Each further pod has its own.}
                  nodes: {type: integer, description: How many worker pods that Workload is for.}
                  revision: {type: string, description: A hash of the spec's fields and the labels that the Workload was built from.}
                  admitted: {type: boolean, description: 'Whether Kueue has admitted that Workload, so that the job may run.'}
              timesQueued: {type: integer, description: How many times the job has queued a new Workload for its minimum size.}
              podGroup: {type: string, description: 'The gang scheduler for which the job has a PodGroup, or has requested one.'}
              retryTime: {type: string, format: date-time, description: When the current back-off ends.}
              retryReason: {type: string, description: What caused the current back-off.}
              shortSince: {type: string, format: date-time, description: Since when only part of the job's minimum size has been scheduled. Set only with gangTimeoutSeconds.}
              nodesFreed: {type: boolean, description: True while the job pauses after it has freed its nodes because of gangTimeoutSeconds.}
              healthySeconds: {type: integer, description: 'The seconds of training since the last failure, without the latest round. See resetAfterSeconds.'}
              avoidedNodes:
                type: array
                description: Machines that new pods avoid if they can, such as those that went silent or could not start a pod.
                items: {type: string}
              faultyNodes:
                type: array
                description: Machines that caused two failures in a row, or gave wrong numbers. No pod goes there unless the job needs it.
                items: {type: string}
              nodeFaults:
                type: array
                description: The latest machines that the job has proved to give wrong numbers.
                items:
                  type: object
                  description: A machine that the job has proved to give wrong numbers.
                  required: [nodeName, time, message]
                  properties:
                    nodeName: {type: string, description: The machine.}
                    time: {type: string, format: date-time, description: When that was proved. Other jobs avoid the machine for a day.}
                    message: {type: string, description: What the machine has done.}
              drifts:
                type: array
                description: The latest ranks whose weights had drifted from the majority's.
                items:
                  type: object
                  description: A rank whose weights had drifted from the majority's. It has taken their state.
                  required: [nodeName, rank, step, time]
                  properties:
                    nodeName: {type: string, description: 'Its machine, which is now a suspect. The job leaves it if that happens again.'}
                    rank: {type: integer, description: The global rank.}
                    step: {type: integer, description: The step at which the difference was found.}
                    time: {type: string, format: date-time, description: When that was.}
              failedChecks:
                type: array
                description: The machines on which a new node has failed its check, since the job last had all its nodes.
                items: {type: string}
              notFinite:
                type: object
                description: The step whose gradients were NaN or infinite, while the job looks for the cause.
                required: [step]
                properties:
                  step: {type: integer, description: The step's number.}
                  nodeName: {type: string, description: 'The machine that those gradients came from, once that is known. Another then tries its batch.'}
                  rank: {type: integer, description: The global rank that they came from.}
                  nodes: {type: integer, description: How many nodes the job had then.}
              skippedSteps:
                type: object
                description: The steps that were skipped because their gradients were NaN or infinite.
                required: [count, latest]
                properties:
                  count: {type: integer, description: How many steps were skipped.}
                  latest:
                    type: array
                    description: The latest 16 of them, in order.
                    items: {type: integer}
              agentImage: {type: string, description: Managed only. The image from which the job's pods get their agent. A suspension clears it.}
              framework: {type: string, description: 'Managed only. The framework that runs the training loop: transformers, lightning or pytorch_lightning.'}
              accumulation: {type: integer, description: The micro-batches that each rank has in a step. Set only for a Trainer or Lightning job that resizes in place.}
              efficiency:
                type: object
                description: How well the job has used its nodes. Set only if a step is known to be the same work at any size.
                required: [firstStep]
                properties:
                  firstStep: {type: integer, description: The step that the job began at.}
                  nodes: {type: integer, description: The largest size at which a step has been timed.}
                  secondsPerStep: {type: number, description: The mean time of a step in the longest round of that size.}
                  steps: {type: integer, description: How many steps that round has had.}
                  shareOfNodeTime: {type: number, description: 'The share of the job''s node time, up to its latest step, that its kept steps would need at the full size.'}
                  shareOfFullPace: {type: number, description: 'The kept steps, as a share of those that the full size would have taken in that time.'}
              resizedBy: {type: string, description: 'Managed only. How the script is observed to go through a change of nodes. InPlace means that it keeps running. Restart means that it is restarted, as
                  with a framework''s FSDP.'}
              fullNodes: {type: integer, description: 'The job''s full size: the most nodes that it was allowed when it first trained. A Trainer or Lightning job gives the run of this size on any number
                  of nodes.'}
              resizeMode: {type: string, description: 'How the script is run. Unset if resizePolicy is Restart. It is Auto until the script is seen to use Trainer or Lightning. Then it is SameRun if the
                  script gives the same run at any size, or Held if it trains only at fullNodes.'}
              saved:
                type: object
                description: Managed only. Set once the script has saved its trained weights. From then on it is started with resumeArgs.
                required: [round]
                properties:
                  round: {type: integer, description: The latest round in which the script was seen to save.}
                  paths:
                    type: array
                    description: The first few files or folders that it saved to. It may have renamed or removed them since.
                    items: {type: string}
                  firstWeights:
                    type: array
                    description: Digests of the script's untrained weights. They are used to detect a restart that did not load a checkpoint.
                    items: {type: string}
              checkpoint:
                type: object
                description: Managed only. The newest whole checkpoint that the job knows of.
                required: [path, step, time, round]
                properties:
                  path: {type: string, description: 'Its path in the pods, or its URL.'}
                  step: {type: integer, description: The step that it was saved at.}
                  time: {type: string, format: date-time, description: When it was saved.}
                  round: {type: integer, description: 'The round that saved it, or that last resumed from it.'}
                  folder: {type: string, description: 'The output folder in which a framework''s job looks for its checkpoints, even if its script names another.'}
              furthestStep: {type: integer, description: Managed only. The highest step reached before the latest round. Only later steps count for resetAfterSeconds.}
            default: {observedGeneration: -1}
{{- end }}
