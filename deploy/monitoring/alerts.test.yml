# promtool test rules alerts.test.yml
# Each alert is quiet at its first time, and fires once at its second.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'kshot_runnable_blocks{job="c", instance="a"}', values: 0x10 stale}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotCoordinatorGone", alertstate="firing"})'
        eval_time: 12m
      - expr: 'count(ALERTS{alertname="KshotCoordinatorGone", alertstate="firing"})'
        eval_time: 20m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_jobs{state="stalled"}', values: 0x10 1x10}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotStorageStalled", alertstate="firing"})'
        eval_time: 13m
      - expr: 'count(ALERTS{alertname="KshotStorageStalled", alertstate="firing"})'
        eval_time: 17m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_jobs{state="running"}', values: 1x60}
      - {series: 'kshot_attempts_total{outcome="succeeded"}', values: 0+9x20 180x40}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotNoProgress", alertstate="firing"})'
        eval_time: 45m
      - expr: 'count(ALERTS{alertname="KshotNoProgress", alertstate="firing"})'
        eval_time: 55m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_state_disk_bytes{part="free"}', values: 11x20 9x20}
      - {series: 'kshot_state_disk_bytes{part="all"}', values: 100x40}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotDiskNearlyFull", alertstate="firing"})'
        eval_time: 25m
      - expr: 'count(ALERTS{alertname="KshotDiskNearlyFull", alertstate="firing"})'
        eval_time: 35m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_jobs{state="waiting"}', values: 1x20}
      - {series: 'kshot_jobs{state="outranked"}', values: 1x20}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotJobsWithoutWorkers", alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="KshotJobsWithoutWorkers", alertstate="firing"})'
        eval_time: 20m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_workers{state="set_aside"}', values: 0x10 1x10}
      - {series: 'kshot_workers{state="slow"}', values: 1x20}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotWorkersUnfit", alertstate="firing"})'
        eval_time: 13m
      - expr: 'count(ALERTS{alertname="KshotWorkersUnfit", alertstate="firing"})'
        eval_time: 17m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_workers_lost_total', values: 0x15 2x15 3+1x10}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotWorkersDying", alertstate="firing"})'
        eval_time: 25m
      - expr: 'count(ALERTS{alertname="KshotWorkersDying", alertstate="firing"})'
        eval_time: 40m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_attempts_total{outcome="succeeded"}', values: 0+100x60}
      - {series: 'kshot_attempts_total{outcome="failed"}', values: 0+1x30 40+10x30}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotTasksFailing", alertstate="firing"})'
        eval_time: 30m
      - expr: 'count(ALERTS{alertname="KshotTasksFailing", alertstate="firing"})'
        eval_time: 55m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_worker_connected', values: 1x5 0x3 1x5 0x15}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotWorkerDisconnected", alertstate="firing"})'
        eval_time: 20m
      - expr: 'count(ALERTS{alertname="KshotWorkerDisconnected", alertstate="firing"})'
        eval_time: 30m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_jobs_ended_total{state="failed"}', values: 0x10 1x5}
      - {series: 'kshot_jobs_ended_total{state="succeeded"}', values: 0+1x15}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotJobFailed", alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="KshotJobFailed", alertstate="firing"})'
        eval_time: 14m
        exp_samples: [{value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kshot_skipped_updates_total', values: 0x15 2x15 10+10x5}
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="KshotGradientsNotFinite", alertstate="firing"})'
        eval_time: 25m
      - expr: 'count(ALERTS{alertname="KshotGradientsNotFinite", alertstate="firing"})'
        eval_time: 36m
        exp_samples: [{value: 1}]
