# Values for the prometheus-adapter chart: the metric that quantd's autoscaler follows. It is the
# mean wait of a Gemm for its device, and 0 for a replica that had no calls.
rules:
  custom:
    - seriesQuery: quantd_stage_duration_seconds_count{stage="queue",namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: .*, as: quantd_queue_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(quantd_stage_duration_seconds_sum{<<.LabelMatchers>>,rpc=~".*Gemm|Moe",stage="queue"}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(quantd_stage_duration_seconds_count{<<.LabelMatchers>>,rpc=~".*Gemm|Moe",stage="queue"}[2m])), 1)
        or 0 * sum by (<<.GroupBy>>) (quantd_serving{<<.LabelMatchers>>})
