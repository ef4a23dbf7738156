{{- $secure := not .Values.insecure }}
{{- with .Values.workers }}
{{- if .count }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so one with other settings takes its place.
  name: {{ $.Release.Name | trunc 36 }}-workers-{{ list . (include "gradwire.servers" $) $.Values.tlsSecret (include "gradwire.clientTokens" $) $.Values.imagePullSecrets | toJson | sha256sum | trunc 8 }}
  labels: {{- include "gradwire.labels" $ | nindent 4 }}
spec:
  # Each pod gets its rank as JOB_COMPLETION_INDEX.
  completionMode: Indexed
  completions: {{ .count }}
  parallelism: {{ .count }}
  backoffLimit: {{ .backoffLimit }}
  template:
    metadata:
      labels: {{- include "gradwire.labels" $ | nindent 8 }}
        app.kubernetes.io/component: worker
    spec:
      {{- include "gradwire.pod" $ | nindent 6 }}
      restartPolicy: OnFailure
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      containers:
        - name: worker
          image: {{ .image | quote }}
          command: {{ toJson .command }}
          env:
            - { name: GRADWIRE_SERVER, value: {{ include "gradwire.servers" $ | quote }} }
            - { name: GRADWIRE_WORLD_SIZE, value: {{ .count | quote }} }
            {{- if $secure }}
            - { name: GRADWIRE_TLS_CA, value: /secrets/tls/ca.crt }
            - name: GRADWIRE_TOKEN
              valueFrom:
                {{- if .tokenSecret }}
                secretKeyRef: { name: {{ .tokenSecret | quote }}, key: token }
                {{- else }}
                secretKeyRef: { name: {{ include "gradwire.clientTokens" $ | quote }}, key: worker.token }
                {{- end }}
            {{- end }}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson .resources }}
          {{- include "gradwire.container" $ | nindent 10 }}
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            {{- if $secure }}
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            {{- end }}
            {{- range .volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- if $secure }}
        - name: tls
          secret:
            secretName: {{ $.Values.tlsSecret | quote }}
            items: [{ key: ca.crt, path: ca.crt }]
        {{- end }}
        {{- range .volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
