{{- $name := include "quantd.name" . }}
{{- $proxy := list . "proxy" }}
{{- $configuration := tpl (.Files.Get "files/nginx.conf") . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  {{- include "quantd.metadata" $proxy | nindent 2 }}
data:
  nginx.conf: | {{- $configuration | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  {{- include "quantd.metadata" $proxy | nindent 2 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  selector:
    matchLabels: {{- include "quantd.selector" $proxy | nindent 6 }}
  template:
    metadata:
      {{- $annotations := merge (dict "checksum/configuration" (sha256sum $configuration)) .Values.proxy.podAnnotations }}
      {{- include "quantd.metadata" (list . "proxy" .Values.proxy.podLabels $annotations) | nindent 6 }}
    spec:
      {{- include "quantd.pod" $proxy | nindent 6 }}
      nodeSelector: {{ toJson .Values.proxy.nodeSelector }}
      affinity: {{ toJson .Values.proxy.affinity }}
      tolerations: {{ toJson .Values.proxy.tolerations }}
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 10 }}
      containers:
        - name: nginx
          image: {{ quote .Values.proxy.image }}
          command: [nginx, -e, stderr, -p, /tmp, -c, /etc/quantd/nginx.conf]
          ports:
            - {name: grpc, containerPort: {{ .Values.listen.proxyPort }}}
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: grpc}
          lifecycle:
            # Keeps serving while the Service forgets it. The image's stop signal then drains it.
            preStop:
              exec: {command: [sleep, {{ quote .Values.drain.delaySeconds }}]}
          resources: {{ toJson .Values.proxy.resources }}
          {{- include "quantd.container" . | nindent 10 }}
          volumeMounts:
            - {name: configuration, mountPath: /etc/quantd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: configuration
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ $name }}-proxy}
              {{- with .Values.tls.secret }}
              - secret: {name: {{ quote . }}}
              {{- end }}
---
# What clients connect to.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "quantd.metadata" (list . "proxy" dict .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "quantd.selector" $proxy | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
