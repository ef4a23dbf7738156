{{/* The shards, as --server takes them. */}}
{{- define "gradwire.servers" -}}
{{- range $shard := until (int .Values.shards) -}}
{{ if $shard }},{{ end }}{{ $.Release.Name }}-{{ $shard }}.{{ $.Release.Name }}.{{ $.Release.Namespace }}.svc:7070
{{- end -}}
{{- end -}}

{{/* The Secret with the workers' token, and that of the status page and the metrics. */}}
{{- define "gradwire.clientTokens" -}}
{{ .Values.clientTokenSecret | default (printf "%s-client-tokens" .Release.Name) }}
{{- end -}}

{{- define "gradwire.labels" -}}
app.kubernetes.io/name: gradwire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gradwire.serverLabels" -}}
{{ include "gradwire.labels" . }}
app.kubernetes.io/component: server
{{- end -}}

{{/* With the next, this meets the "restricted" Pod Security Standard. */}}
{{- define "gradwire.pod" -}}
automountServiceAccountToken: false
# Those variables would be named GRADWIRE_PORT and the like.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- end -}}

{{- define "gradwire.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end -}}
