# SPDX-License-Identifier: GPL-2.0
# Prometheus alert rules for what `o2ibctl metrics` writes. They expect a scrape at least every 30 s.
groups:
  - name: ko2iblnd
    rules:
      - alert: Ko2iblndInterfaceDown
        expr: ko2iblnd_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.nid }} on {{ $labels.interface }} is down"

      - alert: Ko2iblndPeerDown
        expr: max_over_time(ko2iblnd_peer_fault{fault=~"dead|frozen|refused"}[30s])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.peer }} cannot be reached: {{ $labels.fault }}"
          description: "Run `o2ibctl why {{ $labels.peer }}` on {{ $labels.instance }}."

      - alert: Ko2iblndPeerMtu
        expr: max_over_time(ko2iblnd_peer_fault{fault=~"mtu"}[30s])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.peer }} differs in MTU"
          description: "Run `o2ibctl why {{ $labels.peer }}` on {{ $labels.instance }}."

      - alert: Ko2iblndPeerStalled
        expr: max_over_time(ko2iblnd_peer_fault{fault=~"starved|busy"}[30s])
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "LNet on {{ $labels.peer }} takes no messages: {{ $labels.fault }}"
          description: "Run `o2ibctl why {{ $labels.peer }}` on {{ $labels.instance }}."

      - alert: Ko2iblndPathDegraded
        expr: max_over_time(ko2iblnd_peer_fault{fault=~"slow|lossy"}[30s])
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The path to {{ $labels.peer }} is {{ $labels.fault }}"
          description: "Run `o2ibctl why {{ $labels.peer }}` on {{ $labels.instance }}."

      # Only the worst few are named by the alerts above.
      - alert: Ko2iblndManySickPeers
        expr: sum without (fault) (ko2iblnd_sick_peers) > 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} peers are sick: suspect this node or a switch"

      - alert: Ko2iblndConnectionsFailing
        expr: >-
          sum without (cause) (increase(ko2iblnd_closes_total{cause=~
          "transport_error|protocol_error|local_error|send_timeout|mtu_mismatch"}[10m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "Connections of {{ $labels.nid }} keep failing"

      # A break that is resumed fails no I/O, so nothing else may show it.
      - alert: Ko2iblndFrequentBreaks
        expr: >-
          increase(ko2iblnd_breaks_resumed_total[1h])
          + increase(ko2iblnd_holds_expired_total[1h]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Connections of {{ $labels.nid }} keep breaking"
          description: "Run `o2ibctl status` on {{ $labels.instance }}."

      - alert: Ko2iblndDriverBug
        expr: ko2iblnd_broken_invariants_total > 0
        labels: {severity: warning}
        annotations:
          summary: "The driver has noticed a bug of its own: run `o2ibctl report`"

      - alert: Ko2iblndNotLoaded
        expr: ko2iblnd_loaded == 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "This driver is not loaded, so its peers are not watched"

      - alert: Ko2iblndMetricsStale
        expr: time() - ko2iblnd_read_timestamp_seconds > 120
        labels: {severity: warning}
        annotations:
          summary: "The metrics are old: check o2ibctl-metrics.timer"
