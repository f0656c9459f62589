groups:
  - name: pdray
    rules:
      - alert: PdrayNodeStalled
        expr: pdray_node_healthy == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.node }} has not served for 5 minutes. `pdray status` gives the reason."

      # A node that stalls is replaced within seconds, often between two scrapes, so only this shows it.
      - alert: PdrayNodeReplaced
        expr: increase(pdray_node_restarts_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} stalled or died, and was replaced."

      # Behind a backlog of prompts, handoffs are old too, but KV still moves.
      - alert: PdrayHandoffStuck
        expr: |
          (
            pdray_queue_oldest_seconds{queue=~"transfer|bootstrap|inflight"} > 60
              unless on (job, instance, node) rate(pdray_transfer_bytes_total[2m]) > 0
            or pdray_queue_oldest_seconds{queue="quarantine"} > 60
          ) and on (job, instance) pdray_gate{state=~"open|draining"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A handoff has been in the {{ $labels.queue }} queue of {{ $labels.node }} for over a minute."

      - alert: PdrayLongPause
        expr: pdray_pause_seconds > 900
        labels:
          severity: warning
        annotations:
          summary: Generation has been paused for over 15 minutes. See whether the trainer is alive.

      - alert: PdrayVersionsDisagree
        expr: (pdray_weight_epoch >= 0) != on (job, instance) group_left () pdray_committed_epoch
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.node }} holds weights other than the committed ones."

      # Not pdray_refusals_total, which also counts the ordinary backpressure on callers that wait for room.
      - alert: PdraySustainedRefusals
        expr: sum by (job, instance) (rate(pdray_requests_total{outcome="refused"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Callers have been refused for 5 minutes. Add nodes, or raise max_queued_requests.

      - alert: PdrayMetricsMissing
        expr: up{job="pdray"} == 0 or pdray_staleness_seconds > 30
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The gateway or the controller has stopped, so no other alert can fire.
