{{- if .Values.networkPolicy.enabled }}
{{- $name := include "quantd.name" . }}
{{- $daemon := list . "daemon" }}
{{- $proxy := list . "proxy" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  {{- include "quantd.metadata" $daemon | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "quantd.selector" $daemon | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.listen.grpcPort }}}]
      from:
        - podSelector:
            matchLabels: {{- include "quantd.selector" $proxy | nindent 14 }}
    - ports: [{port: {{ .Values.listen.metricsPort }}}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
    {{- range .Values.networkPolicy.extraIngress }}
    - {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-proxy
  {{- include "quantd.metadata" $proxy | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "quantd.selector" $proxy | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.listen.proxyPort }}}]
      from: {{ toJson .Values.networkPolicy.from }}
{{- end }}
