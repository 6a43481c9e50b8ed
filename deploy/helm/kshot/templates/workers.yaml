{{- $self := list . "worker" }}
{{- $own := .Values.workers }}
{{- $resources := deepCopy $own.resources }}
{{- if $own.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kshot.name" . }}-worker
  labels: {{- include "kshot.labels" $self | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 50%}
  selector:
    matchLabels: {{- include "kshot.labels" $self | nindent 6 }}
  template:
    metadata: {{- include "kshot.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "kshot.pod" (list . $own) | nindent 6 }}
      {{- with $own.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      containers:
        - {{- include "kshot.container" $self | nindent 10 }}
          command:
            - kshot-worker
            - --device={{ if $own.gpus }}cuda{{ else }}cpu{{ end }}
            - --cache=/scratch
            - --cache-size={{ mul $own.cacheGiB 1024 }}
            - --monitor=0.0.0.0:7469
          env:
            - {name: KSHOT_COORDINATOR, value: "{{ include "kshot.name" . }}-coordinator:7468"}
            - {name: KSHOT_TOKEN_FILE, value: /secrets/worker.token}
            - {name: KSHOT_CERTIFICATE, value: /secrets/authority.pem}
            - {name: KSHOT_LOG, value: {{ .Values.log | quote }}}
            - {name: KSHOT_LOG_FORMAT, value: json}
            - {name: TMPDIR, value: /scratch}
            - {name: CUDA_CACHE_PATH, value: /scratch/cuda}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson ($own.envFrom | default list) }}
          ports:
            - {name: monitor, containerPort: 7469}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: scratch, emptyDir: {}}
        - name: secrets
          secret:
            secretName: {{ include "kshot.secret" . | quote }}
            defaultMode: 288
            # Neither the key nor the admin's token.
            items:
              - {key: worker.token, path: worker.token}
              - {key: authority.pem, path: authority.pem}
