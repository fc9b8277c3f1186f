# SPDX-License-Identifier: GPL-2.0
# What commit 693f883 released. The release_* tests fail if any of it goes or changes.
# Take nothing out, and add nothing that the release lacks.

# Type, mode and default. Only builds for testing have fail_nth.
parameters:
  busy_poll: uint 644 0
  cksum: int 644 0
  concurrent_sends: int 444 0
  conns_per_peer: uint 444 1
  credits: int 444 256
  dev_failover: int 444 0
  direct_get: int 644 -1
  echo_timeout: uint 644 10
  fail_nth: uint 644 0
  features: uint 644 239
  fmr_cache: int 444 1
  fmr_flush_trigger: int 444 384
  fmr_pool_size: int 444 512
  ib_mtu: int 444 0
  ipif_name: charp 444 ib0
  keepalive: int 644 100
  map_on_demand: int 444 1
  max_connections: uint 644 1048576
  max_eager: uint 644 36864
  max_handshakes: uint 644 131072
  max_peer_connections: uint 644 1024
  max_peer_handshakes: uint 644 512
  nscheds: int 444 0
  ntx: int 444 512
  peer_buffer_credits: int 444 0
  peer_credits: int 444 8
  peer_credits_hiw: int 444 0
  peer_timeout: int 444 180
  persistent_peers: charp 444
  pmr_pool_size: int 444 512
  require_privileged_port: int 644 0
  retry_count: int 644 5
  rnr_retry_count: int 644 6
  service: int 444 987
  timeout: int 644 50
  tos: int 444 -1
  use_fastreg_gaps: int 444 0
  use_privileged_port: int 644 1
  use_srq: int 444 -1
  wrq_sge: uint 444 2

# Fields and their types. "each" stands for the items of a list, and "number" for numeric keys.
debugfs:
  adapters:
    each:
      name: str
      transport: str
      failed: bool
      numa_node: int
      ports:
        each: {port: int, state: str, mtu: int}
      max_work_requests: int
      max_completions: int
      max_gather_entries: int
      max_shared_receives: int
      max_region_pages: int
      completion_vectors: int
      gap_support: bool
      protection_domains: int
      queue_pairs: int
      completion_queues: int
      shared_receive_queues: int
      regions: int
      pinned_bytes: int
  connections:
    each: {id: int, peer: str, local: str, side: str, state: str, state_seconds: float, version: int,
      cpt: int, mtu: int, queue_depth: int, credits_held: int, credits_reserved: int, credits_owed: int,
      sends_queued: int, sends_active: int, oldest_seconds: float, oldest_kind: str, oldest_waits_for: str,
      credit_wait_seconds: float, features: str, max_inbound: int, max_outbound: int, silence_seconds: float,
      rtt_seconds: float, latency_local_seconds: float, latency_fabric_seconds: float, latency_fabric_min_seconds: float,
      latency_fabric_max_seconds: float, late_sends: int, its_late_sends: int, latency_age_seconds: float,
      sequence_sent: int, sequence_received: int, messages_sent: int, messages_received: int, bytes_sent: int,
      bytes_received: int, messages_failed: int}
  history:
    each: {time: float, count: int, first_time: float, peer: str, local: str, id: int, side: str,
      stage: str, stage_seconds: float, cause: str, reason: str, remedy: str}
  interfaces:
    each: {nid: str, interface: str, state: str, adapter: str, port: int, queue_depth: int, timeout: int,
      port_mtu: int, completion_queues: int, shared_receives: int, peers: int, connections: int, handshakes: int,
      sends_unconnected: int, reconnects: int, credits_held: int, credits_reserved: int, credits_owed: int,
      sends_queued: int, sends_active: int, oldest_seconds: float, oldest_kind: str, oldest_waits_for: str,
      credit_wait_seconds: float, messages_sent: int, messages_received: int, bytes_sent: int, bytes_received: int,
      messages_failed: int, noops_sent: int, eager_sent: int, pulls_sent: int, echoes_sent: int, work_requests: int,
      doorbells: int, completions: int, wakeups: int, credit_stalls: int, connects: int, broken_invariants: int}
  latency:
    each:
      nid: str
      kind: str
      count: int
      sum_seconds: float
      up_to_microseconds: {number: int}
  peers:
    each: {nid: str, local: str, state: str, down: bool, persistent: bool, connections: int, attempts: int,
      sends_unconnected: int, unconnected_seconds: float, reconnects: int, recent_failures: int, errors: int,
      last_cause: str, last_reason: str, last_remedy: str, queue_depth: int, credits_held: int, credits_reserved: int,
      credits_owed: int, sends_queued: int, sends_active: int, oldest_seconds: float, oldest_kind: str,
      oldest_waits_for: str, credit_wait_seconds: float, mtu: int, features: str, max_inbound: int,
      max_outbound: int, silence_seconds: float, rtt_seconds: float, latency_local_seconds: float,
      latency_fabric_seconds: float, latency_fabric_min_seconds: float, latency_fabric_max_seconds: float,
      late_sends: int, its_late_sends: int, latency_age_seconds: float, messages_sent: int, messages_received: int,
      bytes_sent: int, bytes_received: int, messages_failed: int}
  resources: {protection_domains: int, queue_pairs: int, completion_queues: int, shared_receive_queues: int,
    regions: int, pinned_bytes: int, cm_ids: int, connections: int, peers: int, transfers: int}

metrics:
  ko2iblnd_build_info: [gauge, commit, version]
  ko2iblnd_up: [gauge, interface, nid]
  ko2iblnd_connections: [gauge, interface, nid]
  ko2iblnd_handshakes: [gauge, interface, nid]
  ko2iblnd_starved_connections: [gauge, interface, nid]
  ko2iblnd_peers: [gauge, interface, nid, state]
  ko2iblnd_peers_down: [gauge, interface, nid]
  ko2iblnd_messages_sent_total: [counter, interface, nid]
  ko2iblnd_messages_received_total: [counter, interface, nid]
  ko2iblnd_bytes_sent_total: [counter, interface, nid]
  ko2iblnd_bytes_received_total: [counter, interface, nid]
  ko2iblnd_messages_failed_total: [counter, interface, nid]
  ko2iblnd_noops_sent_total: [counter, interface, nid]
  ko2iblnd_eager_sent_total: [counter, interface, nid]
  ko2iblnd_pulls_sent_total: [counter, interface, nid]
  ko2iblnd_echoes_sent_total: [counter, interface, nid]
  ko2iblnd_work_requests_total: [counter, interface, nid]
  ko2iblnd_doorbells_total: [counter, interface, nid]
  ko2iblnd_completions_total: [counter, interface, nid]
  ko2iblnd_wakeups_total: [counter, interface, nid]
  ko2iblnd_credit_stalls_total: [counter, interface, nid]
  ko2iblnd_connects_total: [counter, interface, nid]
  ko2iblnd_broken_invariants_total: [counter, interface, nid]
  ko2iblnd_closes_total: [counter, cause=answer_timeout, cause=credit_timeout, cause=device_gone,
    cause=echo_timeout, cause=handshake_timeout, cause=local_error, cause=mtu_mismatch, cause=negotiation,
    cause=no_listener, cause=peer_closed, cause=peer_frozen, cause=peer_restarted, cause=protocol_error,
    cause=refused, cause=rejected, cause=requested, cause=send_timeout, cause=shutdown, cause=transport_error,
    cause=unreachable, cause=unresolved, interface, nid]
  ko2iblnd_latency_seconds: [histogram, _bucket, _count, _sum, interface, kind=bulk, kind=send, le,
    nid]
  ko2iblnd_held_protection_domains: [gauge]
  ko2iblnd_held_queue_pairs: [gauge]
  ko2iblnd_held_completion_queues: [gauge]
  ko2iblnd_held_shared_receive_queues: [gauge]
  ko2iblnd_held_regions: [gauge]
  ko2iblnd_held_pinned_bytes: [gauge]
  ko2iblnd_held_cm_ids: [gauge]
  ko2iblnd_held_connections: [gauge]
  ko2iblnd_held_peers: [gauge]
  ko2iblnd_held_transfers: [gauge]

tracepoints:
  ko2iblnd_conn:
    fields: {local: u64, peer: u64, conn: u64, event: '__data_loc char[]'}
    prints: [local, peer, conn, event]
  ko2iblnd_credit_stall:
    fields: {local: u64, peer: u64, conn: u64, waited_ns: u64, event: '__data_loc char[]'}
    prints: [local, peer, conn, event, waited_ns]
  ko2iblnd_message:
    fields: {local: u64, peer: u64, conn: u64, size: u32, sent: u8, type: u8, credits: u8}
    prints: [local, peer, conn, dir, type, credits, size]
  ko2iblnd_timeout:
    fields: {local: u64, peer: u64, conn: u64, waited_ns: u64, event: '__data_loc char[]'}
    prints: [local, peer, conn, event, waited_ns]

# Make's targets, each with the variables that change its commands.
targets:
  modules: [KDIR, OFED, FAULTS, CLIPPY, LLVM, RUSTC, BINDGEN]
  check-inputs: [KDIR]
  clean: []
  help: []
  install: [LUSTRE]
  uninstall: [KDIR]
  deb: [DIST]
  rpm: [DIST]
  kmod-deb: [KDIR, DIST]
  kmod-rpm: [KDIR, DIST]
  o2ibctl: [DIST]
  o2ibctl-deb: [DIST]
  o2ibctl-rpm: [DIST]
  demo: []
  shell: []
  lint: []
  test: [T]
  soak: []
  bench: []
  sanity-lnet: [LUSTRE, ONLY, KERNEL]
  lustre-suites: [LUSTRE, ONLY, KERNEL, SUITE]
  test-install: []
  test-backports: [T]
  cross-arm64: []

# Variables that pass through the environment.
script_variables:
  [LUSTRE, KO2IBLND_CACHE, BIND, DEBIAN_KEYRING, DESTDIR, INSTALL_MOD_STRIP, SIGN_KEY, SIGN_CERT,
   SIGN_FILE]
bed_variables:
  [KERNEL, ADAPTER, LUSTRE, PEER_KERNEL, PEER_LUSTRE, FABRIC, ACCEL, MINUTES, CPUS, SEED, DURATION, PAIRS,
   ONLY, NODES, ROWS, WORKLOADS, FOOTPRINT, ROUNDS, SAMPLE_MS, PROFILE, OPTIONS, RUST_OPTIONS,
   C_TUNED, VARIANT]

# Scripts, with their flags and verbs.
scripts:
  scripts/buildroot: [prepare, run, online, install]
  scripts/cargo: []
  scripts/check-inputs: [--no-metadata]
  scripts/check-layers: []
  scripts/cross-arm64: []
  scripts/fetch-tools: [crates, lint, plot]
  scripts/guest-kernel: [plain, debug, source]
  scripts/hardware-check:
    [--peer-interface, --net, --options, --rounds, --seconds, --rust, --c, --ssh, --json]
  scripts/install-module: [install, uninstall, link, unlink]
  scripts/lint: [--list, --fix]
  scripts/rust-metadata: []
  scripts/stock-kernel: [--update, --rust]
  packaging/build: [deb, rpm]
  fuzz/run: []
  .ci/run: []
bed_commands: [test, list, clippy, demo, shell, soak, bench]
linters: [spdx, layers, shellcheck, ruff, mypy, rustfmt, clippy, kernel_clippy]
