groups:
  - name: warmpod
    rules:
      - alert: WarmpodDown
        expr: up{job="warmpod"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The endpoint does not answer."
      - alert: WarmpodDegraded
        expr: warmpod_state{state="degraded"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A pod, a router or Redis is missing. `warmpod status` says which."
      - alert: WarmpodEngineSilent
        expr: warmpod_pod_scraped == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} gives no metrics. See `warmpod logs`."
      - alert: WarmpodEvictions
        expr: sum by (job) (rate(warmpod_computed_tokens_total{reason="evicted"}[15m])) / sum by (job) (rate(warmpod_prompt_tokens_total[15m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of prompt tokens are computed again after an eviction. Raise `host_memory`."
      - alert: WarmpodClientHabit
        expr: sum by (job) (rate(warmpod_habit_tokens_total[15m])) / sum by (job) (rate(warmpod_prompt_tokens_total[15m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Clients change the start of their prompts. The dashboard says how."
      - alert: WarmpodPredictionError
        expr: sum by (job) (rate(warmpod_prediction_error_tokens_total[15m])) / sum by (job) (rate(warmpod_prompt_tokens_total[15m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Predicted hits are off by over 10% of prompt tokens. Run `warmpod verify`."
      - alert: WarmpodPoolFaults
        expr: sum by (job, fault) (rate(warmpod_pool_faults_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The pooled cache keeps having {{ $labels.fault }}."
      - alert: WarmpodIndexLag
        expr: max by (job) (warmpod_index_lag_seconds) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A router applies cache events late, or the nodes' clocks differ."
      - alert: WarmpodSlowFirstToken
        expr: histogram_quantile(0.9, sum by (job, tenant, class, model, le) (rate(warmpod_service_ttft_seconds_bucket{class!="batch"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "P90 time to first token is over 5 s for {{ $labels.tenant }} ({{ $labels.class }}) on {{ $labels.model }}."
      - alert: WarmpodSlowTokens
        expr: histogram_quantile(0.9, sum by (job, tenant, class, model, le) (rate(warmpod_service_token_gap_seconds_bucket{class!="batch"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "P90 time between tokens is over 0.25 s for {{ $labels.tenant }} ({{ $labels.class }}) on {{ $labels.model }}."
      - alert: WarmpodErrors
        expr: rate(warmpod_service_errors_total[5m]) / rate(warmpod_service_requests_total[5m]) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests of {{ $labels.tenant }} ({{ $labels.class }}) fail on {{ $labels.model }}."
      - alert: WarmpodRefusals
        expr: rate(warmpod_service_refusals_total{class!="batch"}[5m]) / rate(warmpod_service_requests_total{class!="batch"}[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests of {{ $labels.tenant }} ({{ $labels.class }}) get 429 on {{ $labels.model }}. Raise its limits, or add pods."
