{{- if .Values.networkPolicy.enabled }}
{{- $coordinator := include "kshot.labels" (list . "coordinator") | fromYaml }}
{{- $worker := include "kshot.labels" (list . "worker") | fromYaml }}
{{- /* A rule with no peers would admit everyone. */}}
{{- $monitoring := list }}
{{- with .Values.networkPolicy.monitoring }}
{{- $monitoring = list (dict "from" . "ports" (list (dict "port" 7469))) }}
{{- end }}
# The coordinator may call out, for named data sets, hub models and S3.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kshot.name" . }}-coordinator
  labels: {{ toJson $coordinator }}
spec:
  podSelector: {matchLabels: {{ toJson $coordinator }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7468}]
      from: {{ append .Values.networkPolicy.clients (dict "podSelector" (dict "matchLabels" $worker)) | toJson }}
    {{- range $monitoring }}
    - {{ toJson . }}
    {{- end }}
---
# A worker sees every job's data, and may call only the coordinator and DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kshot.name" . }}-worker
  labels: {{ toJson $worker }}
spec:
  podSelector: {matchLabels: {{ toJson $worker }}}
  policyTypes: [Ingress, Egress]
  ingress: {{ toJson $monitoring }}
  egress:
    - ports: [{port: 7468}]
      to: [{podSelector: {matchLabels: {{ toJson $coordinator }}}}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
{{- end }}
