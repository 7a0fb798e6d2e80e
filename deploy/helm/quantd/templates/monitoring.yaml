{{- $name := include "quantd.name" . }}
{{- $labels := .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  {{- include "quantd.metadata" (list . "monitoring" $labels) | nindent 2 }}
spec:
  # The alerts and the dashboard look for job="quantd".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "quantd.selector" (list . "daemon") | nindent 6 }}
  endpoints:
    - {port: metrics, interval: 15s}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  {{- include "quantd.metadata" (list . "monitoring" $labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  {{- include "quantd.metadata" (list . "monitoring" (merge (dict "grafana_dashboard" "1") $labels)) | nindent 2 }}
data:
  quantd.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
