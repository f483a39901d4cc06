# Critical pages, a warning is for working hours, and info needs no action.
# runbook.md says what to do about each.
# The daemon counts spikes in steps, not minutes, so the same rules suit long windows and rare short ones.
groups:
  - name: stepwatch.alerts
    rules:
      - alert: StepwatchBubbleSpike
        expr: |
          (
            stepwatch_last_spike_excess_seconds{phase="bubble"}
            and time() - stepwatch_last_spike_timestamp_seconds{phase="bubble"} < 15 * 60
            and stepwatch_recent_spikes{phase="bubble"} < 3
          )
          * on (run, worker, device) group_left (rank, stage) stepwatch:rank
        labels:
          severity: warning
        annotations:
          summary: >-
            Pipeline bubble spike in {{ $labels.run }} on
            {{ with $labels.rank }}rank {{ . }} {{ end }}({{ $labels.worker }}{{ with $labels.device }}, device {{ . }}{{ end }})
          description: >-
            Pipeline bubble was {{ $value | humanizeDuration }} above normal in one step.
            Run `stepwatch explain` on {{ $labels.worker }} for the cause.
          runbook: runbook.md#stepwatchbubblespike

      - alert: StepwatchBubbleSpike
        expr: |
          (
            stepwatch_last_spike_excess_seconds{phase="bubble"}
            and time() - stepwatch_last_spike_timestamp_seconds{phase="bubble"} < 15 * 60
            and stepwatch_recent_spikes{phase="bubble"} >= 3
          )
          * on (run, worker, device) group_left (rank, stage) stepwatch:rank
        labels:
          severity: critical
        annotations:
          summary: >-
            Pipeline bubble spike in {{ $labels.run }} on
            {{ with $labels.rank }}rank {{ . }} {{ end }}({{ $labels.worker }}{{ with $labels.device }}, device {{ . }}{{ end }})
          description: >-
            Pipeline bubble was {{ $value | humanizeDuration }} above normal again: at least 3 of the last 100 steps had a spike.
            Run `stepwatch explain` on {{ $labels.worker }} for the cause.
          runbook: runbook.md#stepwatchbubblespike

      - alert: StepwatchFreeTimeSpike
        expr: |
          (
            stepwatch_last_spike_excess_seconds{phase="free"}
            and time() - stepwatch_last_spike_timestamp_seconds{phase="free"} < 15 * 60
            and stepwatch_recent_spikes{phase="free"} < 3
          )
          * on (run, worker, device) group_left (rank, stage) stepwatch:rank
        labels:
          severity: warning
        annotations:
          summary: >-
            Free time spike in {{ $labels.run }} on
            {{ with $labels.rank }}rank {{ . }} {{ end }}({{ $labels.worker }}{{ with $labels.device }}, device {{ . }}{{ end }})
          description: >-
            Free time was {{ $value | humanizeDuration }} above normal in one step.
            Run `stepwatch explain` on {{ $labels.worker }} for the cause.
          runbook: runbook.md#stepwatchfreetimespike

      - alert: StepwatchFreeTimeSpike
        expr: |
          (
            stepwatch_last_spike_excess_seconds{phase="free"}
            and time() - stepwatch_last_spike_timestamp_seconds{phase="free"} < 15 * 60
            and stepwatch_recent_spikes{phase="free"} >= 3
          )
          * on (run, worker, device) group_left (rank, stage) stepwatch:rank
        labels:
          severity: critical
        annotations:
          summary: >-
            Free time spike in {{ $labels.run }} on
            {{ with $labels.rank }}rank {{ . }} {{ end }}({{ $labels.worker }}{{ with $labels.device }}, device {{ . }}{{ end }})
          description: >-
            Free time was {{ $value | humanizeDuration }} above normal again: at least 3 of the last 100 steps had a spike.
            Run `stepwatch explain` on {{ $labels.worker }} for the cause.
          runbook: runbook.md#stepwatchfreetimespike

      # All ranks slow down together, so this is one alert for the run.
      - alert: StepwatchStepTimeRegression
        expr: |
          max by (run) (
            stepwatch_regression_ratio
            and on (run, worker, device) stepwatch_run_state{state=~"recording|between_windows"} == 1
          ) > 1.05 < 1.25
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.run }} has become slower
          description: >-
            Steps take {{ $value | printf "%.2f" }} times as long as before.
            Look for a straggler, and run `stepwatch explain` on one of its hosts.
          runbook: runbook.md#stepwatchsteptimeregression

      - alert: StepwatchStepTimeRegression
        expr: |
          max by (run) (
            stepwatch_regression_ratio
            and on (run, worker, device) stepwatch_run_state{state=~"recording|between_windows"} == 1
          ) >= 1.25
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.run }} has become slower
          description: >-
            Steps take {{ $value | printf "%.2f" }} times as long as before.
            Look for a straggler, and run `stepwatch explain` on one of its hosts.
          runbook: runbook.md#stepwatchsteptimeregression

      - alert: StepwatchStraggler
        expr: |
          stepwatch:straggler_score > 1.15
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            Straggler in {{ $labels.run }}:
            {{ with $labels.rank }}rank {{ . }} {{ end }}({{ $labels.worker }}{{ with $labels.device }}, device {{ . }}{{ end }})
          description: >-
            It needs {{ $value | printf "%.2f" }} times as long as its peers for its own work, and they wait for it.
          runbook: runbook.md#stepwatchstraggler

      - alert: StepwatchRunSilent
        expr: |
          max by (run, state) (
            (stepwatch_run_state{state=~"hung|killed"} == 1)
            * on (instance, run, worker, device) group_left () (stepwatch_silence_seconds < 6 * 3600)
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.run }} has gone silent: {{ $labels.state }}
          description: >-
            It stopped in the middle of a profiling window, and has written nothing for
            {{ $value | humanizeDuration }}.
          runbook: runbook.md#stepwatchrunsilent

      - alert: StepwatchRunSilent
        expr: |
          max by (run, state) (
            (stepwatch_run_state{state="overdue"} == 1)
            * on (instance, run, worker, device) group_left () (stepwatch_silence_seconds < 6 * 3600)
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.run }} has gone silent: {{ $labels.state }}
          description: >-
            Its process still runs, but its next profiling window is overdue. It has written nothing for
            {{ $value | humanizeDuration }}.
          runbook: runbook.md#stepwatchrunsilent

      # A crash between two windows looks like success. Only a job that was seen at work has a silence.
      - alert: StepwatchRunEnded
        expr: |
          min by (run) (
            stepwatch_silence_seconds < stepwatch_allowed_silence_seconds + 15 * 60
            and ignoring (state) stepwatch_run_state{state="finished"} == 1
          )
          unless on (run) stepwatch_run_state{state!~"finished|unknown"} == 1
          unless on (run) stepwatch_process_running == 1
        for: 1m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.run }} has ended
          description: >-
            Its last profiling window ended cleanly {{ $value | humanizeDuration }} ago, and no other has begun.
            Check the job's exit status if it should still run.
          runbook: runbook.md#stepwatchrunended

      - alert: StepwatchLagging
        expr: |
          stepwatch_lag_seconds > 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            stepwatch on {{ $labels.instance }} is falling behind
          description: >-
            A live capture has gone unread for {{ $value | humanizeDuration }}, so metrics and alerts are late.
          runbook: runbook.md#stepwatchlagging

      - alert: StepwatchDamagedInput
        expr: |
          (time() - stepwatch_last_damage_timestamp_seconds < 15 * 60)
          * on (run, worker, device) group_left (rank, stage) stepwatch:rank
        labels:
          severity: warning
        annotations:
          summary: >-
            Damaged profiler files in {{ $labels.run }} on
            {{ with $labels.rank }}rank {{ . }} {{ end }}({{ $labels.worker }}{{ with $labels.device }}, device {{ . }}{{ end }})
          description: >-
            Damage was found {{ $value | humanizeDuration }} ago, so some steps lack metrics.
            `stepwatch status` names the file, the place and the cause.
          runbook: runbook.md#stepwatchdamagedinput

      - alert: StepwatchCaptureFailed
        expr: |
          stepwatch_captures{state="failed"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            stepwatch on {{ $labels.instance }} cannot process or write captures
          description: >-
            {{ $value }} captures have failed. `stepwatch status` names the error.
          runbook: runbook.md#stepwatchcapturefailed

      - alert: StepwatchNoRoom
        expr: |
          max without (state) (stepwatch_captures{state="held"}) > 0 or stepwatch_state_unsaved > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            stepwatch on {{ $labels.instance }} has no disk space for its files
          description: >-
            Final files are waiting, or the state cannot be saved. Metrics go on. `stepwatch status` names the limit.
          runbook: runbook.md#stepwatchnoroom

      - alert: StepwatchDown
        expr: |
          up{job="stepwatch"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            stepwatch on {{ $labels.instance }} is down
          description: >-
            It has not answered for 2 minutes, so that host's ranks raise no alerts.
          runbook: runbook.md#stepwatchdown
