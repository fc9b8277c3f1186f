# SPDX-License-Identifier: GPL-2.0
# Prometheus rules for what `o2ibctl metrics` writes; monitoring.md explains each alert.
# They expect a scrape and an evaluation at least once a minute.
#
# "Server" here means a Lustre server or an LNet router. Each server with a fault has its own
# alert, however many nodes report it. Clients are counted together.
#
# The order matters: a rule uses the results of those above it in its group.
groups:
  - name: ko2iblnd
    rules:
      # Which nodes there are

      # One series for each NID of a server. It is remembered for a day, since a dead server
      # cannot be scraped. If a NID has moved, its present owner wins.
      - record: ko2iblnd:servers
        expr: |
          label_replace(
            group by (instance, nid) (topk by (nid) (1,
              2 * ko2iblnd_server_info or last_over_time(ko2iblnd_server_info[1d])
            )),
            "peer", "$1", "instance", "(.*)")

      # How many clients run this driver.
      - record: ko2iblnd:clients
        expr: count(ko2iblnd_loaded == 1 unless on (instance) ko2iblnd:servers) or vector(0)

      # node_exporter serves an old file for ever. The rules below ignore the faults in one.
      - record: ko2iblnd:metrics_stale
        expr: time() - ko2iblnd_read_timestamp_seconds > 120

      # What each node says of itself

      - record: ko2iblnd:interface_down
        expr: ko2iblnd_up == 0 unless on (instance) ko2iblnd:metrics_stale

      - record: ko2iblnd:local_fault
        expr: |
          max_over_time(ko2iblnd_sick_peers{fault="local"}[1m]) > 0
          unless on (instance) (ko2iblnd:metrics_stale or ko2iblnd:interface_down)

      - record: ko2iblnd:sick_peers
        expr: |
          sum by (instance) (ko2iblnd_sick_peers{fault!="local"} > 0)
          unless on (instance) ko2iblnd:metrics_stale

      # A node that finds so many peers sick is probably at fault itself.
      - record: ko2iblnd:many_sick_peers
        expr: ko2iblnd:sick_peers > 5 > sum by (instance) (ko2iblnd_peers > 0) / 3

      # One outage closes each connection once, so it takes more than that.
      - record: ko2iblnd:connections_failing
        expr: |
          sum without (cause) (increase(ko2iblnd_closes_total{cause=~"transport_error|protocol_error|local_error|mtu_mismatch|peer_frozen|(send|credit|answer|echo)_timeout"}[10m]))
            > 10 > 2 * max_over_time(ko2iblnd_connections[10m])
          or sum without (cause) (increase(ko2iblnd_closes_total{cause="local_error"}[10m])) > 10

      # Connections that broke in the last minute. A break that is resumed fails no I/O.
      - record: ko2iblnd:breaks
        expr: |
          sum by (instance) (
            ko2iblnd_breaks_resumed_total - ko2iblnd_breaks_resumed_total offset 1m
            + ko2iblnd_holds_expired_total - ko2iblnd_holds_expired_total offset 1m > 0
          )

      # What nodes say of their peers

      # `instance` finds `fault` in `nid`. The minute bridges the gaps in a fault that comes and goes.
      - record: ko2iblnd:peer_faults
        expr: |
          label_replace(
            group by (instance, peer, fault) (
              max_over_time(ko2iblnd_peer_fault{fault!~"local|held|unstable"}[1m])
              or ko2iblnd_peer_fault{fault=~"held|unstable"}
            ),
            "nid", "$1", "peer", "(.*)")
          unless on (instance) (ko2iblnd:metrics_stale or ko2iblnd:many_sick_peers)

      # `peer` becomes the server's name where that is known, which joins the NIDs of one server.
      - record: ko2iblnd:named_faults
        expr: |
          ko2iblnd:peer_faults * on (nid) group_left (peer) ko2iblnd:servers
          or (ko2iblnd:peer_faults unless on (nid) ko2iblnd:servers)

      # One trouble can look different from different nodes, so like faults are one symptom.
      - record: ko2iblnd:reports
        expr: ko2iblnd:named_faults{fault=~"dead|frozen|refused"}
        labels: {symptom: down}
      - record: ko2iblnd:reports
        expr: ko2iblnd:named_faults{fault="mtu"}
        labels: {symptom: mtu}
      - record: ko2iblnd:reports
        expr: ko2iblnd:named_faults{fault=~"starved|busy"}
        labels: {symptom: stalled}
      - record: ko2iblnd:reports
        expr: ko2iblnd:named_faults{fault=~"slow|lossy"}
        labels: {symptom: degraded}
      - record: ko2iblnd:reports
        expr: ko2iblnd:named_faults{fault=~"held|unstable"}
        labels: {symptom: unstable}

      # A client's peers are all servers. Ten clients must agree, or a tenth of them if that is less.
      - record: ko2iblnd:confirmed_by_clients
        expr: |
          count by (peer, symptom) (group by (instance, peer, symptom) (
            ko2iblnd:reports unless on (instance) ko2iblnd:servers
          )) >= scalar(clamp_max(ko2iblnd:clients / 10, 10))

      # One server's word about another is enough, unless the clients blame the first.
      # The value is the number of nodes that report the symptom.
      - record: ko2iblnd:server_faults
        expr: |
          count by (peer, symptom) (group by (instance, peer, symptom) (ko2iblnd:reports))
          and on (peer, symptom) (
            ko2iblnd:confirmed_by_clients
            or ko2iblnd:reports and on (nid) ko2iblnd:servers
              and on (instance) (ko2iblnd:servers unless on (peer) ko2iblnd:confirmed_by_clients)
          )

      # Servers whose link broke in the last minute, by their peers' word or by their own counters.
      - record: ko2iblnd:server_broke
        expr: |
          group by (peer) (
            ko2iblnd:server_faults{symptom="unstable"}
            or ko2iblnd:servers
              and on (instance) (ko2iblnd:breaks > 5 > sum by (instance) (ko2iblnd_peers > 0) / 3)
          )

      - record: ko2iblnd:server_breaks_often
        expr: count_over_time(ko2iblnd:server_broke[1h:1m]) > 5

      # Servers that have one of the alerts about a peer, and need no second one about themselves.
      - record: ko2iblnd:blamed_servers
        expr: |
          ko2iblnd:servers
          and on (peer) (ko2iblnd:server_faults{symptom!="unstable"} or ko2iblnd:server_breaks_often)

      # Clients

      # What healthy servers say of clients.
      - record: ko2iblnd:client_reports
        expr: |
          ko2iblnd:reports and on (instance) ko2iblnd:servers
          unless on (instance) ko2iblnd:blamed_servers
          unless on (peer) (ko2iblnd:servers or ko2iblnd:server_faults)

      # A client's own counters also rise when a server's link breaks, and then do not count.
      - record: ko2iblnd:client_breaks_often
        expr: |
          count_over_time(group by (peer) (ko2iblnd:client_reports{symptom="unstable"})[1h:1m]) > 5
          or (
            count_over_time(ko2iblnd:breaks[1h:1m]) > 5
            unless on (instance) ko2iblnd:servers
            unless on () ko2iblnd:server_breaks_often
          )

      # Clients that report a fault of their own, or one in a server that others do not confirm.
      - record: ko2iblnd:sick_clients
        expr: |
          group by (instance) (
            ko2iblnd:interface_down
            or ko2iblnd:local_fault
            or ko2iblnd:many_sick_peers
            or (ko2iblnd:connections_failing
              unless on () (ko2iblnd:server_faults or ko2iblnd:server_breaks_often))
            or (ko2iblnd:reports{symptom!="unstable"} unless on (peer) ko2iblnd:server_faults)
          )
          unless on (instance) ko2iblnd:servers

      # A server names only its five sickest peers. It counts them all, once for each of its NIDs.
      - record: ko2iblnd:many_sick_clients
        expr: |
          max(
            count(ko2iblnd:sick_clients)
            or ceil(ko2iblnd:sick_peers / count by (instance) (ko2iblnd:servers))
              unless on (instance) (ko2iblnd:many_sick_peers or ko2iblnd:blamed_servers)
          ) > 10

      - record: ko2iblnd:widespread_faults
        expr: |
          count(ko2iblnd:many_sick_peers) and (
            count(ko2iblnd:many_sick_peers and on (instance) ko2iblnd:servers) > 5
            or count(ko2iblnd:many_sick_peers unless on (instance) ko2iblnd:servers)
              > clamp_max(ko2iblnd:clients / 2, 10)
          )

      # Alerts about a server, from what its peers say. Only the gravest fires.

      - alert: Ko2iblndPeerDown
        expr: |
          ko2iblnd:server_faults{symptom="down"}
          unless on (peer) (ko2iblnd:servers and on (instance) ko2iblnd:interface_down)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.peer }} cannot be reached from {{ $value }} node(s)"
          description: &why >-
            {{ with printf "ko2iblnd:reports{peer=%q, symptom=%q}" $labels.peer $labels.symptom | query -}}
            {{ with (sortByLabel "nid" . | sortByLabel "instance" | first).Labels -}}
            {{ .instance }} reports {{ .fault }}. Run `o2ibctl why {{ .nid }}` there.
            {{- end }}{{ end }}

      - alert: Ko2iblndPeerMtu
        expr: |
          ko2iblnd:server_faults{symptom="mtu"}
          unless on (peer) ko2iblnd:server_faults{symptom="down"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.peer }} differs in MTU from {{ $value }} node(s)"
          description: *why

      - alert: Ko2iblndPeerStalled
        expr: |
          ko2iblnd:server_faults{symptom="stalled"}
          unless on (peer) ko2iblnd:server_faults{symptom=~"down|mtu"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "LNet on {{ $labels.peer }} is slow to take messages from {{ $value }} node(s)"
          description: *why

      - alert: Ko2iblndPathDegraded
        expr: |
          ko2iblnd:server_faults{symptom="degraded"}
          unless on (peer) ko2iblnd:server_faults{symptom=~"down|mtu|stalled"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The path to {{ $labels.peer }} is slow or lossy from {{ $value }} node(s)"
          description: *why

      - alert: Ko2iblndFrequentBreaks
        expr: ko2iblnd:server_breaks_often
        labels: {severity: warning}
        annotations:
          summary: "Connections to {{ $labels.peer }} broke in {{ $value }} of the last 60 minutes"
          description: "Check its cable and its switch port, even if no I/O has failed."

      # Alerts about a server, from what it says itself

      - alert: Ko2iblndInterfaceDown
        expr: ko2iblnd:interface_down and on (instance) ko2iblnd:servers
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.nid }} on {{ $labels.interface }} is down"
          description: &doctor "Run `o2ibctl doctor` on {{ $labels.instance }}."

      # A link that breaks every minute keeps its peers unstable, which is Ko2iblndFrequentBreaks.
      - alert: Ko2iblndManySickPeers
        expr: |
          ko2iblnd:many_sick_peers
          and on (instance) (ko2iblnd:servers unless on (peer) ko2iblnd:server_broke)
          unless on (instance) ko2iblnd:blamed_servers
          unless on () ko2iblnd:widespread_faults
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} peers of {{ $labels.instance }} are sick: suspect that node or its link"
          description: *doctor

      - alert: Ko2iblndLocalFault
        expr: max without (fault) (ko2iblnd:local_fault) and on (instance) ko2iblnd:servers
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Messages wait or fail on {{ $labels.instance }} itself"
          description: *doctor

      - alert: Ko2iblndConnectionsFailing
        expr: |
          ko2iblnd:connections_failing and on (instance) ko2iblnd:servers
          unless on (instance) ko2iblnd:blamed_servers
          unless on () ko2iblnd:widespread_faults
        labels: {severity: warning}
        annotations:
          summary: "Connections of {{ $labels.nid }} keep failing"
          description: *doctor

      # Alerts for the whole fleet. Each fires once, and lists up to five nodes.

      - alert: Ko2iblndWidespreadFaults
        expr: ko2iblnd:widespread_faults
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} node(s) find many peers sick: suspect a switch or the subnet manager"
          description: >-
            Run `o2ibctl status` on:
            {{- range $i, $_ := query "ko2iblnd:many_sick_peers" | sortByLabel "instance" }}
            {{- if lt $i 5 }} {{ .Labels.instance }}{{ end }}{{ end }}

      - alert: Ko2iblndManySickClients
        expr: ko2iblnd:many_sick_clients unless ko2iblnd:widespread_faults
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "About {{ $value }} clients are sick"
          description: &clients >-
            Start with:
            {{- range $i, $_ := query "ko2iblnd:sick_clients or group by (peer) (ko2iblnd:client_reports)" | sortByLabel "instance" | sortByLabel "peer" }}
            {{- if lt $i 5 }} {{ or .Labels.instance .Labels.peer }}{{ end }}{{ end }}

      - alert: Ko2iblndSickClients
        expr: |
          group(ko2iblnd:sick_clients or ko2iblnd:client_reports{symptom!="unstable"})
          unless (ko2iblnd:many_sick_clients or ko2iblnd:widespread_faults)
        for: 2m
        labels: {severity: info}
        annotations:
          summary: "A few clients are sick"
          description: *clients

      # The wait lets Ko2iblndFrequentBreaks fire first if the link is a server's.
      - alert: Ko2iblndFrequentClientBreaks
        expr: group(ko2iblnd:client_breaks_often)
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Connections of some clients keep breaking"
          description: >-
            Even if no I/O has failed, check the links of:
            {{- range $i, $_ := query "ko2iblnd:client_breaks_often" | sortByLabel "instance" | sortByLabel "peer" }}
            {{- if lt $i 5 }} {{ or .Labels.instance .Labels.peer }}{{ end }}{{ end }}

      - alert: Ko2iblndDriverBug
        expr: count(group by (instance) (ko2iblnd_broken_invariants_total > 0))
        labels: {severity: warning}
        annotations:
          summary: "The driver has noticed a bug of its own on {{ $value }} node(s)"
          description: >-
            Run `o2ibctl report` on:
            {{- range $i, $_ := query "group by (instance) (ko2iblnd_broken_invariants_total > 0)" | sortByLabel "instance" }}
            {{- if lt $i 5 }} {{ .Labels.instance }}{{ end }}{{ end }}

      - alert: Ko2iblndMetricsStale
        expr: count(ko2iblnd:metrics_stale)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The metrics of {{ $value }} node(s) are old"
          description: >-
            Check `systemctl status 'o2ibctl-metrics.*'` and the clock on:
            {{- range $i, $_ := query "ko2iblnd:metrics_stale" | sortByLabel "instance" }}
            {{- if lt $i 5 }} {{ .Labels.instance }}{{ end }}{{ end }}

  # These read a day of every node's samples, so they run less often.
  - name: ko2iblnd-history
    interval: 2m
    rules:
      # A node that has yet to be moved to this driver does not count.
      - record: ko2iblnd:no_longer_loaded
        expr: ko2iblnd_loaded == 0 and max_over_time(ko2iblnd_loaded[1d]) == 1

      # Nodes that answer a scrape without metrics, though there is a reason to expect them.
      - record: ko2iblnd:metrics_missing
        expr: |
          group by (job, instance) (
            last_over_time(ko2iblnd_loaded[1d]) == 1
            or node_systemd_unit_state{name="o2ibctl-metrics.timer", state="active"} == 1
            or up{o2ibctl="expected"}
          )
          unless on (job, instance) ko2iblnd_loaded
          and on (job, instance) up == 1

      - alert: Ko2iblndNotLoaded
        expr: count(ko2iblnd:no_longer_loaded and ko2iblnd:no_longer_loaded offset 10m)
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} node(s) have stopped running this driver"
          description: >-
            Unless that was meant, run `o2ibctl doctor` on:
            {{- range $i, $_ := query "ko2iblnd:no_longer_loaded and ko2iblnd:no_longer_loaded offset 10m" | sortByLabel "instance" }}
            {{- if lt $i 5 }} {{ .Labels.instance }}{{ end }}{{ end }}

      # The value is 0 if no node at all has metrics.
      - alert: Ko2iblndMetricsMissing
        expr: count(ko2iblnd:metrics_missing) or 0 * absent(ko2iblnd_loaded)
        for: 4m
        labels: {severity: warning}
        annotations:
          summary: "{{ if $value }}{{ $value }} node(s) have no{{ else }}No node has{{ end }} ko2iblnd metrics"
          description: >-
            Check `systemctl status 'o2ibctl-metrics.*'` and node_exporter's textfile directory on:
            {{- range $i, $_ := query "ko2iblnd:metrics_missing" | sortByLabel "instance" }}
            {{- if lt $i 5 }} {{ .Labels.instance }}{{ end }}{{ else }} any node{{ end }}
