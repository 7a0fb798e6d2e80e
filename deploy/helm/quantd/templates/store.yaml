{{- if not .Values.store.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "quantd.name" . }}-store
  labels: {{- include "quantd.labels" (list . "store") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.store.accessMode }}]
  {{- with .Values.store.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.store.size }}}
{{- end }}
