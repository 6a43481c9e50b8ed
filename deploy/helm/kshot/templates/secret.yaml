{{- if not .Values.secret.existing }}
{{- $name := include "kshot.name" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kshot.labels" (list . "coordinator") | nindent 4 }}
{{- with lookup "v1" "Secret" .Release.Namespace $name }}
data: {{- toYaml .data | nindent 2 }}
{{- else }}
{{- $service := printf "%s-coordinator" $name }}
{{- $qualified := printf "%s.%s" $service .Release.Namespace }}
{{- $names := concat (list $service $qualified (printf "%s.svc" $qualified) "localhost") .Values.secret.hosts }}
{{- $made := genSelfSignedCert $service (list "127.0.0.1") $names 3650 }}
data:
  admin.token: {{ printf "kshot_%s" (randAlphaNum 48) | b64enc }}
  worker.token: {{ printf "kshot_%s" (randAlphaNum 48) | b64enc }}
  certificate.pem: {{ $made.Cert | b64enc }}
  authority.pem: {{ $made.Cert | b64enc }}
  key.pem: {{ $made.Key | b64enc }}
{{- end }}
{{- end }}
