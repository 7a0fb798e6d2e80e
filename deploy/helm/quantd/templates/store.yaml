{{- if not .Values.store.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "quantd.name" . }}-store
  {{- include "quantd.metadata" (list . "store" dict (dict "helm.sh/resource-policy" "keep")) | nindent 2 }}
spec:
  accessModes: [{{ .Values.store.accessMode }}]
  {{- with .Values.store.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.store.size }}}
{{- end }}
