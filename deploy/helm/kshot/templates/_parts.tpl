{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "kshot.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "kshot.secret" -}}
{{ .Values.secret.existing | default (include "kshot.name" .) }}
{{- end }}

{{/* These take a list: the root, and "coordinator" or "worker". */}}
{{- define "kshot.labels" -}}
app.kubernetes.io/name: kshot
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kshot.podMetadata" -}}
labels: {{- include "kshot.labels" . | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "7469"
{{- end }}

{{- define "kshot.container" -}}
{{- $root := first . -}}
name: {{ last . }}
image: {{ printf "%s:%s" (get $root.Values.images (last .)) (toString ($root.Values.images.tag | default $root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $root.Values.images.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  httpGet: {path: /healthz, port: monitor}
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: monitor}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: monitor}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* This takes the root, and the values of the coordinator or of the workers. */}}
{{- define "kshot.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson (first .).Values.images.pullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
affinity: {{ toJson (last .).affinity }}
{{- end }}
