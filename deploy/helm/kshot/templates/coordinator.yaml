{{- $name := printf "%s-coordinator" (include "kshot.name" .) }}
{{- $self := list . "coordinator" }}
{{- $own := .Values.coordinator }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kshot.labels" $self | nindent 4 }}
spec:
  type: {{ $own.serviceType }}
  selector: {{- include "kshot.labels" $self | nindent 4 }}
  ports:
    - {name: api, port: 7468, targetPort: api, appProtocol: tls}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "kshot.labels" $self | nindent 4 }}
spec:
  # A state folder has one coordinator.
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "kshot.labels" $self | nindent 6 }}
  template:
    metadata: {{- include "kshot.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "kshot.pod" (list . $own) | nindent 6 }}
      # For the last checkpoint of every job.
      terminationGracePeriodSeconds: 120
      containers:
        - {{- include "kshot.container" $self | nindent 10 }}
          command:
            - kshot
            - coordinator
            - --state=/volume/state
            - --secrets=/secrets
            - --listen=0.0.0.0:7468
            - --monitor=0.0.0.0:7469
            {{- if $own.data }}
            - --data-root=/data
            {{- end }}
            {{- with $own.checkpoints }}
            - {{ printf "--checkpoints=%s" . | quote }}
            {{- end }}
            {{- range $own.allowHosts }}
            - {{ printf "--allow-host=%s" . | quote }}
            {{- end }}
          env:
            - {name: KSHOT_LOG, value: {{ .Values.log | quote }}}
            - {name: KSHOT_LOG_FORMAT, value: json}
            - {name: XDG_CACHE_HOME, value: /volume/cache}
            - {name: TMPDIR, value: /scratch}
            # For commands that are run with `kubectl exec`.
            - {name: KSHOT_TOKEN_FILE, value: /secrets/admin.token}
            - {name: KSHOT_CERTIFICATE, value: /secrets/authority.pem}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson $own.envFrom }}
          ports:
            - {name: api, containerPort: 7468}
            - {name: monitor, containerPort: 7469}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: state, mountPath: /volume}
            - {name: scratch, mountPath: /scratch}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- if $own.data }}
            - {name: data, mountPath: /data, readOnly: true}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - name: secrets
          secret: {secretName: {{ include "kshot.secret" . | quote }}, defaultMode: 288}
        {{- with $own.data }}
        - {{ merge (dict "name" "data") . | toJson }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $own.storage.size | quote }}}
