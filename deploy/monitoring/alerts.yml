groups:
  - name: kshot
    rules:
      - alert: KshotCoordinatorGone
        expr: max_over_time(kshot_runnable_blocks[1h]) unless on (job) kshot_runnable_blocks
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A coordinator that was scraped in the last hour is gone. Its jobs stand still, and lose nothing.
      - alert: KshotStorageStalled
        expr: kshot_jobs{state="stalled"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs cannot be saved. `kshot jobs` names the disk or the store.
      - alert: KshotNoProgress
        expr: kshot_jobs{state="running"} > 0 and on (job, instance) rate(kshot_attempts_total{outcome="succeeded"}[15m]) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Jobs have workers, and no task has ended for half an hour. Look at `kshot workers`.
      - alert: KshotDiskNearlyFull
        expr: kshot_state_disk_bytes{part="free"} / ignoring (part) kshot_state_disk_bytes{part="all"} < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Less than a tenth of the state folder's disk is free. Remove old uploads, or enlarge it.
      - alert: KshotJobsWithoutWorkers
        expr: kshot_jobs{state="waiting"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No worker fits some job. `kshot jobs` says why.
      - alert: KshotWorkersUnfit
        expr: kshot_workers{state=~"stuck|set_aside"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Workers are stuck, or keep failing tasks that others can do. `kshot workers` names them.
      - alert: KshotWorkersDying
        expr: increase(kshot_workers_lost_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: More than five workers have left without draining in 15 minutes. They may be short of memory.
      - alert: KshotTasksFailing
        expr: sum without (outcome) (rate(kshot_attempts_total{outcome=~"failed|out_of_memory|expired"}[10m])) / sum without (outcome) (rate(kshot_attempts_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than a twentieth of the attempts at tasks fail.
      - alert: KshotWorkerDisconnected
        expr: kshot_worker_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker cannot reach its coordinator. Its log says why.
      - alert: KshotJobFailed
        expr: increase(kshot_jobs_ended_total{state="failed"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: A job has failed. `kshot jobs` says which.
      - alert: KshotGradientsNotFinite
        expr: increase(kshot_skipped_updates_total[15m]) > 10
        labels: {severity: info}
        annotations:
          summary: Updates are being skipped. Some job's learning rate may be too high.
