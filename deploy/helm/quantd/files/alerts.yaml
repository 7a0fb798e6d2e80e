# Only what callers feel is critical. The rest can wait for the morning.
groups:
  - name: quantd
    rules:
      - alert: QuantdNotServing
        expr: |
          max by (namespace) (quantd_serving{job="quantd"} or 0 * up{job="quantd"}) == 0
          or absent(up{job="quantd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of quantd is serving.
          action: >-
            The last line of a replica's log says why it stopped. If the pods are pending, look for
            free GPUs and for the store's volume.

      - alert: QuantdCallsFailing
        expr: |
          sum by (namespace) (rate(quantd_calls_total{job="quantd", status=~"INTERNAL|UNKNOWN|UNAVAILABLE|DATA_LOSS|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          / sum by (namespace) (rate(quantd_calls_total{job="quantd"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail or are refused."
          action: >-
            Find the status on the dashboard. RESOURCE_EXHAUSTED names the limit in its message:
            raise that, or add replicas, as for DEADLINE_EXCEEDED. For the others, read the log.

      - alert: QuantdReplicaDown
        expr: up{job="quantd"} == 0 or quantd_serving{job="quantd"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not serving."
          action: >-
            The others have taken its calls. Read its log. If it finds no usable GPU, run nvidia-smi
            on its node and drain that.

      - alert: QuantdRestarting
        expr: changes(process_start_time_seconds{job="quantd"}[1h]) >= 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times within an hour."
          action: >-
            Exit status 3 is a GPU fault: look for Xid errors in the node's kernel log, and drain
            it. If it was killed for memory, raise its limit or lower --max-buffer-bytes.

      - alert: QuantdQueueSlow
        expr: |
          histogram_quantile(0.9, sum by (namespace, instance, le) (
            rate(quantd_stage_duration_seconds_bucket{job="quantd", rpc=~".*Gemm|Moe", stage="queue"}[5m])
          )) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the Gemm calls on {{ $labels.instance }} wait over 50 ms for a device.
          action: >-
            If all replicas are busy, add some. If one is, a single weight draws its calls there:
            store copies under several names, and share the callers among them.

      - alert: QuantdWeightsThrashing
        expr: |
          rate(quantd_weight_evictions_total{job="quantd"}[10m]) > 0.1
          and rate(quantd_weight_misses_total{job="quantd"}[10m]) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps evicting weights and loading them again."
          action: The weights in use do not fit. Raise --device-budget, or add replicas to share them.

      - alert: QuantdStoreErrors
        expr: increase(quantd_store_errors_total{job="quantd"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed to read or write the store."
          action: >-
            The log names the file and the cause. Grow a full volume. Create a corrupt weight again.
            For a newer format, finish the upgrade.

      - alert: QuantdBuffersNearLimit
        expr: |
          quantd_buffer_bytes{job="quantd"}
          / ignoring (limit) quantd_limit{job="quantd", limit="max_buffer_bytes"} > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Buffers on {{ $labels.instance }} hold {{ $value | humanizePercentage }} of their limit.
          action: >-
            If quantd_buffers_expired_total grows, a client forgets to delete its buffers: fix it,
            or shorten --buffer-lease. Otherwise give the replica more memory.

      - alert: QuantdKernelDisabled
        expr: quantd_kernel_disabled{job="quantd"} == 1
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} does without {{ $labels.kernel }} on {{ $labels.device }}."
          action: >-
            Results are right, but slower. Unless --disable-kernels names it, it failed its check at
            start-up: run quantd --self-test on that node, and report the output.

      - alert: QuantdCertificateExpiring
        expr: quantd_tls_certificate_expiry_timestamp_seconds{job="quantd"} - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} expires within a week.
          action: Renew it in place. The daemon and the proxy take the new one without a restart.

      - alert: QuantdCredentialsNotReloaded
        expr: increase(quantd_credential_reload_failures_total{job="quantd"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not read its new tokens or certificate."
          action: >-
            It keeps the old ones, so a revoked token still works, and it would not start again.
            The log says what is wrong with the file.
