{{- if not (or .Values.insecure .Values.clientTokenSecret) }}
{{- $name := include "gradwire.clientTokens" . }}
{{- /* An upgrade keeps the tokens that running workers hold. */}}
{{- $present := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name | quote }}
  labels: {{- include "gradwire.labels" . | nindent 4 }}
data:
  {{- range list "worker.token" "http.token" }}
  {{ . }}: {{ get $present . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
