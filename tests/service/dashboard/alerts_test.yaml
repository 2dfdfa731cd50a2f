# For `promtool test rules`. All is well for an hour, and then everything goes wrong.
rule_files: [../../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="meshwright"}', values: 1x60 0x40}
      - {series: meshwright_scheduler_idle_seconds, values: 1x60 100x40}
      - {series: meshwright_certificate_expiry_timestamp_seconds, values: 1214400x100}
      - {series: 'meshwright_nodes{state="avoided"}', values: 0x60 1x40}
      - {series: meshwright_queue_longest_wait_seconds, values: 17400+60x100}
      - {series: 'meshwright_job_failed{job_id="a"}', values: _x61 1x40}
      - {series: 'meshwright_job_idle_seconds{job_id="b"}', values: 5x60 60+60x40}
      - {series: 'meshwright_job_attempt{job_id="c"}', values: 7x30 8x29 9x10 10x30}
      - {series: 'meshwright_job_state{job_id="d", state="restarting"}', values: _x50 1x50}
      - {series: 'meshwright_job_unsaved_seconds{job_id="e"}', values: 3000+60x100}
      - {series: 'meshwright_job_tokens_per_second{job_id="f"}', values: 100x40 50x4 90x15 60x40}
      - {series: 'meshwright_job_straggler_ratio{job_id="g"}', values: _x55 0.8x45}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples: []
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 85m
        exp_samples: [{labels: "{}", value: 12}]
