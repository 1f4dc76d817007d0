rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a fault that passes is quiet, and one that stays is not
    interval: 1m
    input_series:
      - {series: 'mps_shim_state{instance="a",state="faulted"}', values: 0 1 0 1x5}
    alert_rule_test:
      - {alertname: MpsTenantHoldsFault, eval_time: 2m, exp_alerts: []}
      - alertname: MpsTenantHoldsFault
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, state: faulted}
            exp_annotations:
              summary: a stays on a faulted GPU, which can keep it down for everyone. Stop it.

  - name: a stall has to last
    interval: 1m
    input_series:
      - {series: 'mps_shim_state{instance="a",state="stalled"}', values: 1x3 0 1x10}
    alert_rule_test:
      - {alertname: MpsTenantStalled, eval_time: 9m, exp_alerts: []}
      - alertname: MpsTenantStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, state: stalled}
            exp_annotations:
              summary: a finishes no heartbeat. Look for a neighbour that fills the GPU.

  - name: a slow start is quiet for five minutes
    interval: 1m
    input_series:
      - {series: 'mps_shim_state{instance="a",state="starting"}', values: 1x10}
    alert_rule_test:
      - {alertname: MpsTenantNotStarting, eval_time: 4m, exp_alerts: []}
      - alertname: MpsTenantNotStarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, state: starting}
            exp_annotations:
              summary: a is waiting for MPS. Run mps-shim doctor in its container.

  - name: one restart is no loop
    interval: 1m
    input_series:
      - {series: 'mps_shim_restarts_total{instance="a"}', values: 0x15 1x15 2+1x5}
    alert_rule_test:
      - {alertname: MpsTenantRestartLoop, eval_time: 30m, exp_alerts: []}
      - alertname: MpsTenantRestartLoop
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a keeps restarting after GPU faults. It may not be their cause.

  - name: an unprotected client
    interval: 1m
    input_series:
      - {series: 'mps_shim_clients_unprotected{instance="a"}', values: 0x4 1x5}
    alert_rule_test:
      - {alertname: MpsClientUnprotected, eval_time: 4m, exp_alerts: []}
      - alertname: MpsClientUnprotected
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a has a client whose death can hurt neighbours. Its log says why.

  - name: a client outside MPS
    interval: 1m
    input_series:
      - {series: 'mps_shim_clients_outside_mps{instance="a"}', values: 0x4 2x5}
    alert_rule_test:
      - {alertname: MpsClientOutsideMps, eval_time: 4m, exp_alerts: []}
      - alertname: MpsClientOutsideMps
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a uses a GPU outside MPS, where no limit applies. Run it with --mps require.

  - name: a busy GPU is up, and one that moves between bad states is down
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_state{gpu="GPU-1",state="busy"}', values: 1 1 1 0 0}
      - {series: 'mps_shim_daemon_state{gpu="GPU-1",state="wedged"}', values: 0 0 0 1 0}
      - {series: 'mps_shim_daemon_state{gpu="GPU-1",state="dead"}', values: 0 0 0 0 1}
    alert_rule_test:
      - {alertname: MpsGpuDown, eval_time: 2m, exp_alerts: []}
      - alertname: MpsGpuDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, gpu: GPU-1}
            exp_annotations:
              summary: GPU-1 takes no new clients. Run mps-shim status beside its daemon.

  - name: a lost card and a log that stays silent
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_unlisted_gpus{instance="a"}', values: 1 1 1 1}
      - {series: 'mps_shim_daemon_blind{gpu="GPU-1",to="log"}', values: 0 1 1 1}
    alert_rule_test:
      - {alertname: MpsDaemonBlind, eval_time: 2m, exp_alerts: []}
      - alertname: MpsDaemonBlind
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: GPU-1, to: log}
            exp_annotations:
              summary: The daemon is blind to the log of GPU-1. mps-shim ps says why.
      - alertname: MpsGpuMissing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: A GPU of a has been lost since before its daemon started. See mps-shim ps.

  - name: a GPU that stays full
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_state{gpu="GPU-1",state="full"}', values: 1x20}
    alert_rule_test:
      - {alertname: MpsGpuFull, eval_time: 14m, exp_alerts: []}
      - alertname: MpsGpuFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: GPU-1, state: full}
            exp_annotations:
              summary: GPU-1 is at its client limit. Move a tenant to another GPU.

  - name: the first fault is seen, and then forgotten
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_faults_total{gpu="GPU-1"}', values: 0x4 1x30}
    alert_rule_test:
      - {alertname: MpsGpuFaulted, eval_time: 25m, exp_alerts: []}
      - alertname: MpsGpuFaulted
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: GPU-1}
            exp_annotations:
              summary: GPU-1 faulted under its tenants. See the daemon's log.

  - name: a replacement names its reason
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_replacements_total{gpu="GPU-1",reason="dead"}', values: 0x10}
      - {series: 'mps_shim_daemon_replacements_total{gpu="GPU-1",reason="wedged"}', values: 0x4 1x5}
    alert_rule_test:
      - {alertname: MpsDaemonReplaced, eval_time: 4m, exp_alerts: []}
      - alertname: MpsDaemonReplaced
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: GPU-1, reason: wedged}
            exp_annotations:
              summary: The control daemon of GPU-1 was wedged and has been replaced.

  - name: a daemon that vanishes alerts, and a tenant that ends does not
    interval: 1m
    input_series:
      - {series: 'up{job="mps",instance="host"}', values: 1x4 0x20}
      - {series: 'up{job="mps",instance="a"}', values: 1x4 0x20}
      - {series: 'mps_shim_daemon_clients{job="mps",instance="host",gpu="GPU-1"}', values: 0x4 stale}
    alert_rule_test:
      - {alertname: MpsDaemonUnreachable, eval_time: 6m, exp_alerts: []}
      - alertname: MpsDaemonUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: mps, instance: host}
            exp_annotations:
              summary: mps-shim daemon on host does not answer, so nothing watches its GPUs.

  - name: a culprit is named from its first fault, for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_tenant_last_fault_timestamp_seconds{gpu="g",tenant="trainer"}', values: _ _ 110x30}
    alert_rule_test:
      - {alertname: MpsTenantFaultedGpu, eval_time: 18m, exp_alerts: []}
      - alertname: MpsTenantFaultedGpu
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: g, tenant: trainer}
            exp_annotations:
              summary: Tenant trainer faulted g. See mps-shim history.

  - name: a culprit that is kept apart is named
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_tenant_restricted{tenant="trainer",how="isolated"}', values: 0 1x5}
    alert_rule_test:
      - {alertname: MpsTenantRestricted, eval_time: 0m, exp_alerts: []}
      - alertname: MpsTenantRestricted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: trainer, how: isolated}
            exp_annotations:
              summary: Tenant trainer is isolated. Mend it, then run mps-shim tenant release.

  - name: a client that stays uncovered is reported
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_uncovered_clients{gpu="g"}', values: 1 0 1x5}
    alert_rule_test:
      - {alertname: MpsClientUncovered, eval_time: 3m, exp_alerts: []}
      - alertname: MpsClientUncovered
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: g}
            exp_annotations:
              summary: The daemon holds no descriptors of a client of g. See mps-shim ps.

  - name: a split has to last
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_split_seconds{gpu="g"}', values: 0+60x70}
    alert_rule_test:
      - {alertname: MpsGpuSplit, eval_time: 60m, exp_alerts: []}
      - alertname: MpsGpuSplit
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: info, gpu: g}
            exp_annotations:
              summary: g has had clients on two servers for an hour, which slows them all. See mps-shim ps.

  - name: a stuck client is reported, even if its hold was over before the next scrape
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_stuck_clients{gpu="held"}', values: 0 1x5}
      - {series: 'mps_shim_daemon_stuck_clients{gpu="over"}', values: 0x6}
      - {series: 'mps_shim_daemon_replacements_total{gpu="over",reason="stuck"}', values: 0 1x5}
    alert_rule_test:
      - {alertname: MpsClientStuck, eval_time: 0m, exp_alerts: []}
      - {alertname: MpsDaemonReplaced, eval_time: 2m, exp_alerts: []}
      - alertname: MpsClientStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: held}
            exp_annotations:
              summary: A client of held ended with work that may never finish. mps-shim ps shows what is held.
          - exp_labels: {severity: warning, gpu: over}
            exp_annotations:
              summary: A client of over ended with work that may never finish. mps-shim ps shows what is held.

  - name: a starved tenant is named, unless it has low priority or is alone
    interval: 1m
    input_series:
      # The wait of web is the lower of the two that a starved service had in docs/figures.md.
      - {series: 'mps_shim_daemon_tenant_wait_seconds{gpu="g",tenant="web",priority="normal"}', values: 0.00084x15}
      - {series: 'mps_shim_daemon_tenant_wait_seconds{gpu="g",tenant="calm",priority="normal"}', values: 0.0003x15}
      - {series: 'mps_shim_daemon_tenant_wait_seconds{gpu="g",tenant="job",priority="low"}', values: 0.002x15}
      - {series: 'mps_shim_daemon_clients{gpu="g"}', values: 3x15}
      - {series: 'mps_shim_daemon_tenant_wait_seconds{gpu="h",tenant="alone",priority="normal"}', values: 0.002x15}
      - {series: 'mps_shim_daemon_clients{gpu="h"}', values: 1x15}
    alert_rule_test:
      - {alertname: MpsTenantStarved, eval_time: 9m, exp_alerts: []}
      - alertname: MpsTenantStarved
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: g, tenant: web, priority: normal}
            exp_annotations:
              summary: Kernels of web wait long for g. Give it --priority high, or give its neighbours --priority low and a --gpu-share.

  - name: a long wait is reported until the tenant starts
    interval: 1m
    input_series:
      - {series: 'mps_shim_daemon_longest_waiting_seconds{gpu="g"}', values: 0+60x17 0}
    alert_rule_test:
      - {alertname: MpsTenantWaitingLong, eval_time: 14m, exp_alerts: []}
      - alertname: MpsTenantWaitingLong
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: g}
            exp_annotations:
              summary: A tenant has waited over 15 minutes to start on g. mps-shim ps says who, and for what.
      - {alertname: MpsTenantWaitingLong, eval_time: 18m, exp_alerts: []}
