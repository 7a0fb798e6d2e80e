{{/* Short enough for the longest suffix, "-dashboard". */}}
{{- define "quantd.name" -}}
{{- $name := ternary .Release.Name (printf "%s-quantd" .Release.Name) (contains "quantd" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* This and "quantd.pod" take (list $ COMPONENT). */}}
{{- define "quantd.selector" -}}
app.kubernetes.io/name: quantd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/*
The labels and annotations of an object. It takes (list $ COMPONENT LABELS ANNOTATIONS), of which the
last two may be left out. They win over the common ones, but no label replaces one of the chart's.
*/}}
{{- define "quantd.metadata" -}}
{{- $root := first . -}}
{{- $arguments := concat . (list dict dict) -}}
{{- $own := include "quantd.selector" (slice . 0 2) | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
labels: {{ mergeOverwrite dict $root.Values.commonLabels (index $arguments 2) $own | toJson }}
{{- with mergeOverwrite dict $root.Values.commonAnnotations (index $arguments 3) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "quantd.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "quantd.name" .) "" .Values.serviceAccount.create) -}}
{{- end }}

{{/* What the pods of both components have. */}}
{{- define "quantd.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: {{ and $values.serviceAccount.automount (eq (last .) "daemon") }}
{{- with include "quantd.serviceAccount" (first .) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- /* The daemon reads its flags from variables that start with QUANTD_, as a Service's would. */}}
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "quantd.selector" . | nindent 8 }}
{{- end }}

{{- define "quantd.container" -}}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The daemon's flags, as a list. */}}
{{- define "quantd.flags" -}}
{{- $v := .Values -}}
{{- if not (or $v.tokenSecret $v.tls.requireClientCertificate $v.allowUnauthenticated) -}}
{{- fail "nothing says who may call quantd; set tokenSecret, tls.requireClientCertificate or allowUnauthenticated" -}}
{{- end -}}
{{- if and $v.tls.requireClientCertificate (not $v.tls.secret) -}}
{{- fail "tls.requireClientCertificate is set without tls.secret; name the Secret that holds the certificates" -}}
{{- end -}}
{{- $flags := dict
  "listen" (printf "%s:%d" $v.listen.address (int $v.listen.grpcPort))
  "metrics-listen" (printf "%s:%d" $v.listen.address (int $v.listen.metricsPort))
  "store" "/var/lib/quantd"
  "preload" (join "," $v.preload)
  "require-gpu" (gt (int $v.gpu.count) 0)
  "devices" (ternary "" "cpu" (gt (int $v.gpu.count) 0))
  "drain-delay" $v.drain.delaySeconds
  "drain-timeout" $v.drain.timeoutSeconds
  "log-format" "json"
  "allow-unauthenticated" $v.allowUnauthenticated
  "token-file" (ternary "" "/etc/quantd/tokens/tokens" (empty $v.tokenSecret))
  "tls-cert" (ternary "" "/etc/quantd/tls/tls.crt" (empty $v.tls.secret))
  "tls-key" (ternary "" "/etc/quantd/tls/tls.key" (empty $v.tls.secret))
  "tls-client-ca" (ternary "/etc/quantd/tls/ca.crt" "" $v.tls.requireClientCertificate) -}}
{{- range $name, $value := $v.flags }}{{ $_ := set $flags $name $value }}{{ end -}}
{{- range $name, $value := $flags }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- {{ printf "--%s" $name | quote }}
{{- end }}
{{- else if ne (toString $value) "" }}
{{- /* JSON keeps large numbers whole, and Kubernetes would expand $(NAME). */}}
{{- $text := ternary (toString $value) (toJson $value) (kindIs "string" $value) }}
- {{ printf "--%s=%s" $name ($text | replace "$" "$$") | quote }}
{{- end }}
{{- end }}
{{- end }}
