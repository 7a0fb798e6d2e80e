{{- if .Values.disruptionBudget.enabled }}
{{- range $component := list "daemon" "proxy" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "quantd.name" $ }}-{{ $component }}
  labels: {{- include "quantd.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  # A replica on a dead GPU must not keep its node from being drained for repair.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "quantd.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
