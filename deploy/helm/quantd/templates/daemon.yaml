{{- $name := include "quantd.name" . }}
{{- $daemon := list . "daemon" }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  {{- include "quantd.metadata" $daemon | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # An old replica gives up its GPU before the new one asks for it.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # The proxy must have found a new replica before the next one goes.
  minReadySeconds: {{ .Values.drain.delaySeconds }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds .Values.drain.delaySeconds 600 }}
  selector:
    matchLabels: {{- include "quantd.selector" $daemon | nindent 6 }}
  template:
    metadata:
      {{- include "quantd.metadata" (list . "daemon" .Values.podLabels .Values.podAnnotations) | nindent 6 }}
    spec:
      {{- include "quantd.pod" $daemon | nindent 6 }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 10 }}
      containers:
        - name: quantd
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "quantd.flags" . | trim | nindent 12 }}
          {{- if or .Values.env .Values.extraEnv }}
          env:
            {{- range $variable, $value := .Values.env }}
            - {name: {{ quote $variable }}, value: {{ $value | replace "$" "$$" | quote }}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: {{ .Values.listen.grpcPort }}}
            - {name: metrics, containerPort: {{ .Values.listen.metricsPort }}}
          # Over HTTP, since Kubernetes' gRPC probes cannot speak TLS.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          {{- include "quantd.container" . | nindent 10 }}
          volumeMounts:
            - {name: store, mountPath: /var/lib/quantd}
            {{- if .Values.tokenSecret }}
            - {name: tokens, mountPath: /etc/quantd/tokens, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/quantd/tls, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: {{ .Values.store.existingClaim | default (printf "%s-store" $name) | quote }}
        {{- range $volume, $secret := dict "tokens" .Values.tokenSecret "tls" .Values.tls.secret }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
# The proxy finds the ready replicas by the SRV records of its port `grpc`.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  {{- include "quantd.metadata" $daemon | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "quantd.selector" $daemon | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.listen.grpcPort }}}
    - {name: metrics, port: {{ .Values.listen.metricsPort }}}
