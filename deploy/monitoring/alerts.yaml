# For a Prometheus whose scrape job for the service is named meshwright.
groups:
  - name: meshwright-service
    rules:
      - alert: MeshwrightDown
        expr: up{job="meshwright"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The service at {{ $labels.instance }} does not answer.
          description: Running jobs go on, but none is restarted after a fault. Check the service and Ray's head.
      - alert: MeshwrightSchedulerFailing
        expr: meshwright_scheduler_idle_seconds > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The scheduler finishes no pass.
          description: Most often the store's disk is full. The service's output says why.
      - alert: MeshwrightCertificateExpiring
        expr: meshwright_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The TLS certificate expires within 14 days.
          description: Renew it, and restart the service.
      - alert: MeshwrightNodeAvoided
        expr: meshwright_nodes{state="avoided"} > 0
        labels: {severity: warning}
        annotations:
          summary: Nodes have caused repeated faults.
          description: "`meshwright cluster` names them."
      - alert: MeshwrightQueueWaiting
        expr: meshwright_queue_longest_wait_seconds > 6 * 3600
        labels: {severity: info}
        annotations:
          summary: A job has been queued for over 6 hours.
          description: The dashboard's queue says what it waits for.
  - name: meshwright-jobs
    rules:
      - alert: MeshwrightJobFailed
        expr: meshwright_job_failed == 1
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} failed with {{ $labels.reason_code }}.
          description: "`meshwright status {{ $labels.job_id }}` says why."
      - alert: MeshwrightJobStuck
        expr: meshwright_job_idle_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: No rank of job {{ $labels.job_id }} has moved for 15 minutes.
          description: It is restarted when its timeout in `recovery` has passed.
      - alert: MeshwrightJobRestarting
        expr: meshwright_job_attempt - min_over_time(meshwright_job_attempt[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has restarted three times in an hour.
          description: Its Time page gives each cause.
      - alert: MeshwrightJobNotBack
        expr: meshwright_job_state{state="restarting"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has waited 30 minutes to restart.
          description: "`meshwright status {{ $labels.job_id }}` says for what."
      - alert: MeshwrightJobUnsaved
        expr: meshwright_job_unsaved_seconds > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has saved no checkpoint for 2 hours.
          description: Check its storage, and `checkpoint.every_minutes`.
      - alert: MeshwrightJobSlowedDown
        expr: meshwright_job_tokens_per_second < 0.7 * quantile_over_time(0.5, meshwright_job_tokens_per_second[6h])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} runs at under 70% of its usual speed.
          description: Look at its step time by rank, or take a profile.
      - alert: MeshwrightJobStraggler
        expr: meshwright_job_straggler_ratio
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} holds job {{ $labels.job_id }} up.
          description: "`meshwright profile {{ $labels.job_id }} --rank {{ $labels.rank }}` shows what it does."
