rule_files: [recording.rules.yml, alerts.rules.yml]
evaluation_interval: 1m

tests:
  - name: a spike that is there from the first scrape warns, repeats page, and both end
    interval: 1m
    input_series:
      - { series: 'stepwatch_rank_info{run="r",worker="a",device="0",rank="8",stage="1",peers="stage 1"}', values: 1x40 }
      - { series: 'stepwatch_last_spike_excess_seconds{run="r",worker="a",device="0",phase="free"}', values: 0.5x40 }
      - { series: 'stepwatch_last_spike_timestamp_seconds{run="r",worker="a",device="0",phase="free"}', values: 0x9 600x30 }
      - { series: 'stepwatch_recent_spikes{run="r",worker="a",device="0",phase="free"}', values: 1x9 3x30 }
    alert_rule_test:
      - eval_time: 1m
        alertname: StepwatchFreeTimeSpike
        exp_alerts:
          - exp_labels: { severity: warning, run: r, worker: a, device: "0", rank: "8", stage: "1", phase: free }
            exp_annotations:
              summary: Free time spike in r on rank 8 (a, device 0)
              description: Free time was 500ms above normal in one step. Run `stepwatch explain` on a for the cause.
              runbook: runbook.md#stepwatchfreetimespike
    promql_expr_test:
      - expr: count by (severity) (ALERTS)
        eval_time: 11m
        exp_samples: [{ labels: '{severity="critical"}', value: 1 }]
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }

  - name: a rank is compared with its own stage, across hosts
    interval: 1m
    input_series:
      - { series: 'stepwatch_rank_info{run="r",worker="a",device="0",rank="0",stage="0",peers="stage 0"}', values: 1x9 }
      - { series: 'stepwatch_rank_info{run="r",worker="b",device="0",rank="1",stage="0",peers="stage 0"}', values: 1x9 }
      - { series: 'stepwatch_rank_info{run="r",worker="c",device="0",rank="2",stage="1",peers="stage 1"}', values: 1x9 }
      - { series: 'stepwatch_recent_step_seconds{run="r",worker="a",device="0",phase="compute",stat="p50"}', values: 1x9 }
      - { series: 'stepwatch_recent_step_seconds{run="r",worker="b",device="0",phase="compute",stat="p50"}', values: 1.25x9 }
      - { series: 'stepwatch_recent_step_seconds{run="r",worker="c",device="0",phase="compute",stat="p50"}', values: 3x9 }
      - { series: 'stepwatch_run_state{run="r",worker="a",device="0",state="recording"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="r",worker="b",device="0",state="between_windows"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="r",worker="c",device="0",state="recording"}', values: 1x9 }
      - { series: 'stepwatch_regression_ratio{run="r",worker="a",device="0"}', values: 1 1 1.1x7 }
      - { series: 'stepwatch_regression_ratio{run="r",worker="b",device="0"}', values: 1 1 1.1x7 }
      - { series: 'stepwatch_regression_ratio{run="r",worker="c",device="0"}', values: 1x9 }
    promql_expr_test:
      - expr: sum by (rank) (stepwatch:straggler_score)
        eval_time: 1m
        exp_samples: [{ labels: '{rank="0"}', value: 0.8 }, { labels: '{rank="1"}', value: 1.25 }]
      - expr: count by (alertname, severity, rank) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: [{ labels: '{alertname="StepwatchStraggler",severity="warning",rank="1"}', value: 1 }]
      - expr: count by (severity) (ALERTS{alertstate="firing",alertname="StepwatchStepTimeRegression"})
        eval_time: 6m
        exp_samples: [{ labels: '{severity="warning"}', value: 1 }]

  - name: hung, overdue, between windows, finished, old and daemon down are told apart
    interval: 1m
    input_series:
      - { series: 'stepwatch_run_state{run="hung",state="hung"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="late",state="overdue"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="pause",state="between_windows"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="done",state="finished"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="old",state="hung"}', values: 1x9 }
      - { series: 'stepwatch_run_state{run="unread",state="unknown"}', values: 1x9 }
      - { series: 'stepwatch_silence_seconds{run="unread"}', values: 600x9 }
      - { series: 'stepwatch_silence_seconds{run="hung"}', values: 600x9 }
      - { series: 'stepwatch_silence_seconds{run="late"}', values: 2000x9 }
      - { series: 'stepwatch_silence_seconds{run="pause"}', values: 600x9 }
      - { series: 'stepwatch_silence_seconds{run="done"}', values: 9000x9 }
      - { series: 'up{job="stepwatch",instance="a"}', values: 0x9 }
      - { series: 'stepwatch_lag_seconds{instance="b"}', values: 90x9 }
      - { series: 'stepwatch_lag_seconds{instance="c"}', values: 90 90 0x7 }
      - { series: 'stepwatch_captures{instance="c",state="failed"}', values: 2x9 }
    promql_expr_test:
      - expr: count by (alertname, severity, run, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="StepwatchRunSilent",severity="critical",run="hung"}', value: 1 }
          - { labels: '{alertname="StepwatchRunSilent",severity="critical",run="late"}', value: 1 }
          - { labels: '{alertname="StepwatchDown",severity="critical",instance="a"}', value: 1 }
          - { labels: '{alertname="StepwatchLagging",severity="warning",instance="b"}', value: 1 }
          - { labels: '{alertname="StepwatchCaptureFailed",severity="warning",instance="c"}', value: 1 }

  - name: files that wait for room, and state that cannot be saved, both warn
    interval: 1m
    input_series:
      - { series: 'stepwatch_captures{state="held",instance="a"}', values: 2x9 }
      - { series: 'stepwatch_state_unsaved{instance="a"}', values: 1x9 }
      - { series: 'stepwatch_captures{state="held",instance="b"}', values: 0x9 }
      - { series: 'stepwatch_state_unsaved{instance="b"}', values: 1x9 }
      - { series: 'stepwatch_state_unsaved{instance="c"}', values: 0x9 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="StepwatchNoRoom",alertstate="firing"})
        eval_time: 6m
        exp_samples: [{ labels: '{instance="a"}', value: 1 }, { labels: '{instance="b"}', value: 1 }]

  - name: a run that has ended is told for a while, unless it is an archive or any of it still works
    interval: 1m
    input_series:
      - { series: 'stepwatch_run_state{run="done",state="finished"}', values: 1x40 }
      - { series: 'stepwatch_silence_seconds{run="done"}', values: 0+60x40 }
      - { series: 'stepwatch_allowed_silence_seconds{run="done"}', values: 300x40 }
      - { series: 'stepwatch_process_running{run="done"}', values: 0x40 }
      - { series: 'stepwatch_run_state{run="archive",state="finished"}', values: 1x40 }
      - { series: 'stepwatch_allowed_silence_seconds{run="archive"}', values: 300x40 }
      - { series: 'stepwatch_run_state{run="trains on",state="finished"}', values: 1x40 }
      - { series: 'stepwatch_silence_seconds{run="trains on"}', values: 0+60x40 }
      - { series: 'stepwatch_allowed_silence_seconds{run="trains on"}', values: 300x40 }
      - { series: 'stepwatch_process_running{run="trains on"}', values: 1x40 }
      - { series: 'stepwatch_run_state{run="moved",worker="a",state="finished"}', values: 1x40 }
      - { series: 'stepwatch_silence_seconds{run="moved",worker="a"}', values: 0+60x40 }
      - { series: 'stepwatch_allowed_silence_seconds{run="moved",worker="a"}', values: 300x40 }
      - { series: 'stepwatch_run_state{run="moved",worker="b",state="recording"}', values: 1x40 }
    promql_expr_test:
      - expr: count by (alertname, severity, run) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: '{alertname="StepwatchRunEnded",severity="info",run="done"}', value: 1 }]
      - { expr: ALERTS, eval_time: 21m, exp_samples: [] }
