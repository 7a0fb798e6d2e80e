# For `promtool test rules`. In each case replica a is in trouble, and b is close to it but not.
rule_files: [../helm/quantd/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: losing one replica is a warning, and losing the last is critical
    interval: 1m
    input_series:
      - {series: 'up{job="quantd", instance="a"}', values: 0x40}
      - {series: 'up{job="quantd", instance="b"}', values: 1x40}
      - {series: 'quantd_serving{job="quantd", instance="b"}', values: 1x20 0x20}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, instance, severity) (ALERTS{alertstate="firing"})', eval_time: 14m}
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="QuantdReplicaDown", instance="a", severity="warning"}', value: 1}]
      - expr: *firing
        eval_time: 27m
        exp_samples:
          - {labels: '{alertname="QuantdReplicaDown", instance="a", severity="warning"}', value: 1}
          - {labels: '{alertname="QuantdNotServing", severity="critical"}', value: 1}

  - name: having no replica at all is critical
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="QuantdNotServing", severity="critical"}', value: 1}]

  - name: refusals are critical, and the callers' own mistakes are not
    interval: 1m
    input_series:
      - &up {series: 'up{job="quantd", instance="b"}', values: 1x120}
      - &serving {series: 'quantd_serving{job="quantd", instance="b"}', values: 1x120}
      - {series: 'quantd_calls_total{job="quantd", status="OK"}', values: 0+50x40}
      - {series: 'quantd_calls_total{job="quantd", status="INVALID_ARGUMENT"}', values: 0+40x40}
      - {series: 'quantd_calls_total{job="quantd", status="RESOURCE_EXHAUSTED"}', values: 0+4x20 90+10x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m}
    alert_rule_test:
      - alertname: QuantdCallsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 10% of calls fail or are refused.
              action: >-
                Find the status on the dashboard. RESOURCE_EXHAUSTED names the limit in its message:
                raise that, or add replicas, as for DEADLINE_EXCEEDED. For the others, read the log.

  - name: two restarts are a warning, and one is not
    interval: 1m
    input_series:
      - *up
      - *serving
      - {series: 'process_start_time_seconds{job="quantd", instance="a"}', values: 1x9 2x9 3x9}
      - {series: 'process_start_time_seconds{job="quantd", instance="b"}', values: 1x9 2x19}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="QuantdRestarting", instance="a", severity="warning"}', value: 1}]

  - name: Gemm calls that wait are a warning, and Quantize calls are not
    interval: 1m
    input_series:
      - *up
      - *serving
      - {series: 'quantd_stage_duration_seconds_bucket{job="quantd", instance="a", rpc="StreamGemm", stage="queue", le="0.05"}', values: 0+80x30}
      - {series: 'quantd_stage_duration_seconds_bucket{job="quantd", instance="a", rpc="StreamGemm", stage="queue", le="1"}', values: 0+100x30}
      - {series: 'quantd_stage_duration_seconds_bucket{job="quantd", instance="a", rpc="StreamGemm", stage="queue", le="+Inf"}', values: 0+100x30}
      - {series: 'quantd_stage_duration_seconds_bucket{job="quantd", instance="b", rpc="Quantize", stage="queue", le="1"}', values: 0+100x30}
      - {series: 'quantd_stage_duration_seconds_bucket{job="quantd", instance="b", rpc="Quantize", stage="queue", le="+Inf"}', values: 0+100x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="QuantdQueueSlow", instance="a", severity="warning"}', value: 1}]

  - name: evictions with misses are thrashing, and a cache that is filling is not
    interval: 1m
    input_series:
      - *up
      - *serving
      - {series: 'quantd_weight_evictions_total{job="quantd", instance="a"}', values: 0+10x60}
      - {series: 'quantd_weight_misses_total{job="quantd", instance="a"}', values: 0+10x60}
      - {series: 'quantd_weight_evictions_total{job="quantd", instance="b"}', values: 0x60}
      - {series: 'quantd_weight_misses_total{job="quantd", instance="b"}', values: 0+10x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 50m
        exp_samples: [{labels: '{alertname="QuantdWeightsThrashing", instance="a", severity="warning"}', value: 1}]

  - name: one error of the store or of a reload is a warning, which passes
    interval: 1m
    input_series:
      - *up
      - *serving
      - {series: 'quantd_store_errors_total{job="quantd", instance="a"}', values: 0x5 1x30}
      - {series: 'quantd_credential_reload_failures_total{job="quantd", instance="a"}', values: 0x5 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="QuantdStoreErrors", instance="a", severity="warning"}', value: 1}
          - {labels: '{alertname="QuantdCredentialsNotReloaded", instance="a", severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 25m}

  - name: full buffers, a disabled kernel and an old certificate are reported
    interval: 1m
    input_series:
      - *up
      - *serving
      - {series: 'quantd_buffer_bytes{job="quantd", instance="a"}', values: 95x70}
      - {series: 'quantd_buffer_bytes{job="quantd", instance="b"}', values: 85x70}
      - {series: 'quantd_limit{job="quantd", instance="a", limit="max_buffer_bytes"}', values: 100x70}
      - {series: 'quantd_limit{job="quantd", instance="b", limit="max_buffer_bytes"}', values: 100x70}
      - {series: 'quantd_limit{job="quantd", instance="b", limit="max_queue"}', values: 8x70}
      - {series: 'quantd_kernel_disabled{job="quantd", instance="a", kernel="sm90_w4a16"}', values: 1x70}
      - {series: 'quantd_tls_certificate_expiry_timestamp_seconds{job="quantd", instance="a"}', values: 518400x70}
      - {series: 'quantd_tls_certificate_expiry_timestamp_seconds{job="quantd", instance="b"}', values: 691200x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="QuantdBuffersNearLimit", instance="a", severity="warning"}', value: 1}
          - {labels: '{alertname="QuantdKernelDisabled", instance="a", severity="info"}', value: 1}
          - {labels: '{alertname="QuantdCertificateExpiring", instance="a", severity="warning"}', value: 1}
