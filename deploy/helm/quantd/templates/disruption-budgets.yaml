{{- if .Values.disruptionBudget.enabled }}
{{- range $component := list "daemon" "proxy" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "quantd.name" $ }}-{{ $component }}
  {{- include "quantd.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  # A replica on a dead GPU must not keep its node from being drained for repair.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "quantd.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
