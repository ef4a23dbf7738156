{{- $secure := not .Values.insecure }}
{{- if and $secure (not (and .Values.tlsSecret .Values.tokenSecret)) }}
{{- fail "set tlsSecret and tokenSecret; or, on a network that you trust, insecure=true" }}
{{- end }}
{{- if and .Values.insecure (or .Values.tlsSecret .Values.tokenSecret .Values.clientTokenSecret .Values.workers.tokenSecret) }}
{{- fail "insecure=true would leave the Secrets of TLS and the tokens unused" }}
{{- end }}
{{- if and $secure (eq .Values.workers.tokenSecret .Values.tokenSecret) }}
{{- fail "workers.tokenSecret names the operator's token; leave it out, and the workers get a token of their own" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "gradwire.serverLabels" . | nindent 4 }}
spec:
  clusterIP: None
  # A shard's name must resolve while it recovers.
  publishNotReadyAddresses: true
  selector: {{- include "gradwire.serverLabels" . | nindent 4 }}
  ports:
    - { name: grpc, port: 7070 }
    - { name: http, port: 9470 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "gradwire.serverLabels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name | quote }}
  replicas: {{ .Values.shards }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "gradwire.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gradwire.serverLabels" . | nindent 8 }}
    spec:
      {{- include "gradwire.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.server.nodeSelector }}
      tolerations: {{ toJson .Values.server.tolerations }}
      # Shards on one node would share its network card.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gradwire.serverLabels" . | nindent 14 }}
      containers:
        - name: server
          image: {{ .Values.server.image | quote }}
          command:
            - gradwire-server
            - --listen=0.0.0.0:7070
            - --http=0.0.0.0:9470
            - --state-dir=/state/gradwire
            {{- if $secure }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --tls-ca=/secrets/tls/ca.crt
            - --token-file=/secrets/token/token
            - --http-token-file=/secrets/clients/http.token
            {{- if not .Values.workers.tokenSecret }}
            - --worker-token-file=/secrets/clients/worker.token
            - --worker-shards={{ include "gradwire.servers" . }}
            {{- end }}
            {{- else }}
            - --insecure
            {{- end }}
            {{- range .Values.server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 7070 }
            - { name: http, containerPort: 9470 }
          # The HTTP port opens once the state has been recovered.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.server.resources }}
          {{- include "gradwire.container" . | nindent 10 }}
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
            {{- if $secure }}
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: token, mountPath: /secrets/token, readOnly: true }
            - { name: clients, mountPath: /secrets/clients, readOnly: true }
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- if $secure }}
        - { name: tls, secret: { secretName: {{ .Values.tlsSecret | quote }} } }
        - { name: token, secret: { secretName: {{ .Values.tokenSecret | quote }} } }
        - { name: clients, secret: { secretName: {{ include "gradwire.clientTokens" . | quote }} } }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.server.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ .Values.server.storage.size | quote }} }
