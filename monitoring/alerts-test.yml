# SPDX-License-Identifier: GPL-2.0
# promtool test rules alerts-test.yml
rule_files: [alerts.yml]
evaluation_interval: 10s

tests:
  - name: an interface stays down
    interval: 10s
    input_series:
      - series: 'ko2iblnd_up{nid="a", interface="ib0"}'
        values: 1 0x30
    alert_rule_test:
      - {eval_time: 1m, alertname: Ko2iblndInterfaceDown}
      - eval_time: 2m
        alertname: Ko2iblndInterfaceDown
        exp_alerts:
          - exp_labels: {nid: a, interface: ib0, severity: critical}
            exp_annotations:
              summary: "a on ib0 is down"

  - name: a peer is frozen
    interval: 10s
    input_series:
      - series: 'ko2iblnd_peer_fault{instance="n", peer="p", fault="frozen"}'
        values: 1x30
    alert_rule_test:
      - {eval_time: 50s, alertname: Ko2iblndPeerDown}
      - eval_time: 70s
        alertname: Ko2iblndPeerDown
        exp_alerts:
          - exp_labels: {instance: n, peer: p, fault: frozen, severity: critical}
            exp_annotations:
              summary: "p cannot be reached: frozen"
              description: "Run `o2ibctl why p` on n."

  - name: a peer is mtu
    interval: 10s
    input_series:
      - series: 'ko2iblnd_peer_fault{instance="n", peer="p", fault="mtu"}'
        values: 1x30
    alert_rule_test:
      - {eval_time: 50s, alertname: Ko2iblndPeerMtu}
      - eval_time: 70s
        alertname: Ko2iblndPeerMtu
        exp_alerts:
          - exp_labels: {instance: n, peer: p, fault: mtu, severity: critical}
            exp_annotations:
              summary: "p differs in MTU"
              description: "Run `o2ibctl why p` on n."

  - name: a peer is starved
    interval: 10s
    input_series:
      - series: 'ko2iblnd_peer_fault{instance="n", peer="p", fault="starved"}'
        values: 1x30
    alert_rule_test:
      - {eval_time: 50s, alertname: Ko2iblndPeerStalled}
      - eval_time: 70s
        alertname: Ko2iblndPeerStalled
        exp_alerts:
          - exp_labels: {instance: n, peer: p, fault: starved, severity: warning}
            exp_annotations:
              summary: "LNet on p takes no messages: starved"
              description: "Run `o2ibctl why p` on n."

  - name: a peer is lossy
    interval: 10s
    input_series:
      - series: 'ko2iblnd_peer_fault{instance="n", peer="p", fault="lossy"}'
        values: 1 stale 1 stale 1 stale 1 stale 1
    alert_rule_test:
      - {eval_time: 50s, alertname: Ko2iblndPathDegraded}
      - eval_time: 70s
        alertname: Ko2iblndPathDegraded
        exp_alerts:
          - exp_labels: {instance: n, peer: p, fault: lossy, severity: warning}
            exp_annotations:
              summary: "The path to p is lossy"
              description: "Run `o2ibctl why p` on n."

  - name: one lost packet raises nothing
    interval: 10s
    input_series:
      - series: 'ko2iblnd_peer_fault{instance="n", peer="p", fault="lossy"}'
        values: 1 1 stale
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[10m])
        eval_time: 5m

  - name: many peers die
    interval: 10s
    input_series:
      - series: 'ko2iblnd_sick_peers{fault="dead"}'
        values: 5x20 6x30
    alert_rule_test:
      - {eval_time: 5m, alertname: Ko2iblndManySickPeers}
      - eval_time: 6m
        alertname: Ko2iblndManySickPeers
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "6 peers are sick: suspect this node or a switch"

  - name: connections keep failing
    interval: 10s
    input_series:
      - series: 'ko2iblnd_closes_total{nid="a", cause="transport_error"}'
        values: 0+1x60
    alert_rule_test:
      - {eval_time: 1m, alertname: Ko2iblndConnectionsFailing}
      - eval_time: 3m
        alertname: Ko2iblndConnectionsFailing
        exp_alerts:
          - exp_labels: {nid: a, severity: warning}
            exp_annotations:
              summary: "Connections of a keep failing"

  - name: a break every three minutes is resumed on a, and expires on b; c has only four
    interval: 3m
    input_series:
      - series: 'ko2iblnd_breaks_resumed_total{instance="n", nid="a"}'
        values: 0+1x20
      - series: 'ko2iblnd_holds_expired_total{instance="n", nid="a"}'
        values: 0x20
      - series: 'ko2iblnd_breaks_resumed_total{instance="n", nid="b"}'
        values: 0x20
      - series: 'ko2iblnd_holds_expired_total{instance="n", nid="b"}'
        values: 0+1x20
      - series: 'ko2iblnd_breaks_resumed_total{instance="n", nid="c"}'
        values: 0 4x19
      - series: 'ko2iblnd_holds_expired_total{instance="n", nid="c"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 21m, alertname: Ko2iblndFrequentBreaks}
      - eval_time: 39m
        alertname: Ko2iblndFrequentBreaks
        exp_alerts:
          - exp_labels: {instance: n, nid: a, severity: warning}
            exp_annotations:
              summary: "Connections of a keep breaking"
              description: "Run `o2ibctl status` on n."
          - exp_labels: {instance: n, nid: b, severity: warning}
            exp_annotations:
              summary: "Connections of b keep breaking"
              description: "Run `o2ibctl status` on n."

  - name: a bug
    interval: 10s
    input_series:
      - series: 'ko2iblnd_broken_invariants_total'
        values: 0 0 1
    alert_rule_test:
      - {eval_time: 10s, alertname: Ko2iblndDriverBug}
      - eval_time: 30s
        alertname: Ko2iblndDriverBug
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The driver has noticed a bug of its own: run `o2ibctl report`"

  - name: a roll-back
    interval: 10s
    input_series:
      - series: 'ko2iblnd_loaded'
        values: 1 0x90
    alert_rule_test:
      - {eval_time: 9m, alertname: Ko2iblndNotLoaded}
      - eval_time: 11m
        alertname: Ko2iblndNotLoaded
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: "This driver is not loaded, so its peers are not watched"

  - name: the timer stops
    interval: 10s
    input_series:
      - series: 'ko2iblnd_read_timestamp_seconds'
        values: 0+10x6 60x30
    alert_rule_test:
      - {eval_time: 2m, alertname: Ko2iblndMetricsStale}
      - eval_time: 4m
        alertname: Ko2iblndMetricsStale
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The metrics are old: check o2ibctl-metrics.timer"
