{{- with .Values.workers.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "kshot.name" $ }}-worker
  labels: {{- include "kshot.labels" (list $ "worker") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kshot.name" $ }}-worker}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: kshot_runnable_blocks
          selector:
            matchLabels: {pod: {{ include "kshot.name" $ }}-coordinator-0}
        target:
          type: AverageValue
          averageValue: {{ coalesce .blocksPerWorker $.Values.workers.gpus 4 | quote }}
{{- end }}
{{- end }}
