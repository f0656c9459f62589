# promtool test rules deploy/prometheus/alerts.test.yaml
# Each alert is quiet, then fires, then clears. There is one sample a minute.
rule_files:
  - alerts.yaml

tests:
  - name: A node that is out for long, but not one that is soon back
    interval: 1m
    input_series:
      - {series: 'pdray_node_healthy{node="decode-0"}', values: 1 0x7 1x5}
      - {series: 'pdray_node_healthy{node="decode-1"}', values: 1x5 0 1x7}
    alert_rule_test:
      - {alertname: PdrayNodeStalled, eval_time: 4m, exp_alerts: []}
      - alertname: PdrayNodeStalled
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, node: decode-0}
            exp_annotations:
              summary: decode-0 has not served for 5 minutes. `pdray status` gives the reason.
      - {alertname: PdrayNodeStalled, eval_time: 10m, exp_alerts: []}

  - name: A node that is replaced
    interval: 1m
    input_series:
      - {series: 'pdray_node_restarts_total{node="decode-0"}', values: 0x2 1x20}
    alert_rule_test:
      - {alertname: PdrayNodeReplaced, eval_time: 2m, exp_alerts: []}
      - alertname: PdrayNodeReplaced
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, node: decode-0}
            exp_annotations:
              summary: decode-0 stalled or died, and was replaced.
      - {alertname: PdrayNodeReplaced, eval_time: 15m, exp_alerts: []}

  - name: A handoff that is stuck, but not while a pause holds it, nor a long generation
    interval: 1m
    input_series:
      - {series: 'pdray_queue_oldest_seconds{node="decode-0", queue="transfer"}', values: 0+60x8 0x3}
      - {series: 'pdray_queue_oldest_seconds{node="decode-0", queue="running"}', values: 0+60x12}
      - {series: 'pdray_transfer_bytes_total{node="decode-0"}', values: 1000x12}
      - {series: 'pdray_gate{state="open"}', values: 0x4 1x7}
      - {series: 'pdray_gate{state="in_place"}', values: 1x4 0x7}
    alert_rule_test:
      - {alertname: PdrayHandoffStuck, eval_time: 4m, exp_alerts: []}
      - alertname: PdrayHandoffStuck
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, node: decode-0, queue: transfer}
            exp_annotations:
              summary: A handoff has been in the transfer queue of decode-0 for over a minute.
      - {alertname: PdrayHandoffStuck, eval_time: 10m, exp_alerts: []}

  - name: A quarantine that is not lifted while KV moves, but not a backlog that moves
    interval: 1m
    input_series:
      - {series: 'pdray_queue_oldest_seconds{node="decode-0", queue="transfer"}', values: 200x8}
      - {series: 'pdray_queue_oldest_seconds{node="decode-0", queue="quarantine"}', values: 0x2 60+60x3 0x2}
      - {series: 'pdray_transfer_bytes_total{node="decode-0"}', values: 0+1000x8}
      - {series: 'pdray_gate{state="open"}', values: 1x8}
    alert_rule_test:
      - {alertname: PdrayHandoffStuck, eval_time: 3m, exp_alerts: []}
      - alertname: PdrayHandoffStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, node: decode-0, queue: quarantine}
            exp_annotations:
              summary: A handoff has been in the quarantine queue of decode-0 for over a minute.
      - {alertname: PdrayHandoffStuck, eval_time: 8m, exp_alerts: []}

  - name: A pause that is not lifted
    interval: 1m
    input_series:
      - {series: 'pdray_pause_seconds', values: 0+60x18 0x3}
    alert_rule_test:
      - {alertname: PdrayLongPause, eval_time: 14m, exp_alerts: []}
      - alertname: PdrayLongPause
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Generation has been paused for over 15 minutes. See whether the trainer is alive.
      - {alertname: PdrayLongPause, eval_time: 20m, exp_alerts: []}

  - name: A node on old weights, but not one that has none yet
    interval: 1m
    input_series:
      - {series: 'pdray_committed_epoch', values: 3x2 4x8}
      - {series: 'pdray_weight_epoch{node="decode-0"}', values: 3x6 4x4}
      - {series: 'pdray_weight_epoch{node="decode-1"}', values: 3x2 4x8}
      - {series: 'pdray_weight_epoch{node="prefill-0"}', values: -1x11}
    alert_rule_test:
      - {alertname: PdrayVersionsDisagree, eval_time: 3m, exp_alerts: []}
      - alertname: PdrayVersionsDisagree
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, node: decode-0}
            exp_annotations:
              summary: decode-0 holds weights other than the committed ones.
      - {alertname: PdrayVersionsDisagree, eval_time: 8m, exp_alerts: []}

  - name: Refusals that go on, but not one burst
    interval: 1m
    input_series:
      - {series: 'pdray_requests_total{outcome="refused"}', values: 0 50x8 51+9x9 132x6}
      - {series: 'pdray_requests_total{outcome="stop"}', values: 0+100x26}
    alert_rule_test:
      - {alertname: PdraySustainedRefusals, eval_time: 8m, exp_alerts: []}
      - alertname: PdraySustainedRefusals
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Callers have been refused for 5 minutes. Add nodes, or raise max_queued_requests.
      - {alertname: PdraySustainedRefusals, eval_time: 24m, exp_alerts: []}

  - name: A gateway that does not answer
    interval: 1m
    input_series:
      - {series: 'up{job="pdray"}', values: 1 0x3 1x3}
    alert_rule_test:
      - {alertname: PdrayMetricsMissing, eval_time: 1m, exp_alerts: []}
      - alertname: PdrayMetricsMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: pdray}
            exp_annotations:
              summary: The gateway or the controller has stopped, so no other alert can fire.
      - {alertname: PdrayMetricsMissing, eval_time: 6m, exp_alerts: []}

  - name: A controller that has stopped
    interval: 1m
    input_series:
      - {series: 'pdray_staleness_seconds', values: 0+60x4 0x3}
    alert_rule_test:
      - {alertname: PdrayMetricsMissing, eval_time: 1m, exp_alerts: []}
      - alertname: PdrayMetricsMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The gateway or the controller has stopped, so no other alert can fire.
      - {alertname: PdrayMetricsMissing, eval_time: 6m, exp_alerts: []}
