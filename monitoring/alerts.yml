# Prometheus alert rules. After a change, run: promtool test rules monitoring/alerts.test.yml
groups:
  - name: mps-shim-tenants
    rules:
      - alert: MpsTenantHoldsFault
        expr: mps_shim_state{state="faulted"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} stays on a faulted GPU, which can keep it down for everyone. Stop it."

      - alert: MpsTenantStalled
        expr: mps_shim_state{state="stalled"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} finishes no heartbeat. Look for a neighbour that fills the GPU."

      - alert: MpsTenantNotStarting
        expr: mps_shim_state{state="starting"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is waiting for MPS. Run mps-shim doctor in its container."

      - alert: MpsTenantRestartLoop
        expr: increase(mps_shim_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting after GPU faults. It may not be their cause."

      - alert: MpsClientUnprotected
        expr: mps_shim_clients_unprotected > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a client whose death can hurt neighbours. Its log says why."

      - alert: MpsClientOutsideMps
        expr: mps_shim_clients_outside_mps > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses a GPU outside MPS, where no limit applies. Run it with --mps require."

  - name: mps-shim-daemon
    rules:
      - alert: MpsGpuDown
        # Summed, so that moving between these states does not restart the clock.
        expr: sum without (state) (mps_shim_daemon_state{state=~"starting|faulted|unattachable|wedged|dead|lost|needs_reset"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu }} takes no new clients. Run mps-shim status beside its daemon."

      - alert: MpsGpuMissing
        expr: mps_shim_daemon_unlisted_gpus > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A GPU of {{ $labels.instance }} has been lost since before its daemon started. See mps-shim ps."

      - alert: MpsDaemonBlind
        expr: mps_shim_daemon_blind == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The daemon is blind to the {{ $labels.to }} of {{ $labels.gpu }}. mps-shim ps says why."

      - alert: MpsGpuFull
        expr: mps_shim_daemon_state{state="full"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} is at its client limit. Move a tenant to another GPU."

      - alert: MpsGpuFaulted
        expr: increase(mps_shim_daemon_faults_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} faulted under its tenants. See the daemon's log."

      - alert: MpsTenantFaultedGpu
        expr: time() - mps_shim_daemon_tenant_last_fault_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} faulted {{ $labels.gpu }}. See mps-shim history."

      - alert: MpsTenantRestricted
        expr: mps_shim_daemon_tenant_restricted == 1
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} is {{ $labels.how }}. Mend it, then run mps-shim tenant release."

      - alert: MpsClientUncovered
        expr: mps_shim_daemon_uncovered_clients > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The daemon holds no descriptors of a client of {{ $labels.gpu }}. See mps-shim ps."

      - alert: MpsClientStuck
        # The second part catches a hold that began and ended between two scrapes.
        expr: mps_shim_daemon_stuck_clients > 0 or sum without (reason) (increase(mps_shim_daemon_replacements_total{reason="stuck"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A client of {{ $labels.gpu }} ended with work that may never finish. mps-shim ps shows what is held."

      - alert: MpsTenantStarved
        # A tenant of low priority has agreed to wait, and one of high priority waits for its time slice.
        # The only process on a GPU can wait only for its own kernels.
        expr: >-
          mps_shim_daemon_tenant_wait_seconds{priority="normal"} > 0.0004
          and on (gpu) mps_shim_daemon_clients > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Kernels of {{ $labels.tenant }} wait long for {{ $labels.gpu }}. Give it --priority high, or give its neighbours --priority low and a --gpu-share."

      - alert: MpsTenantWaitingLong
        expr: mps_shim_daemon_longest_waiting_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "A tenant has waited over 15 minutes to start on {{ $labels.gpu }}. mps-shim ps says who, and for what."

      - alert: MpsGpuSplit
        expr: mps_shim_daemon_split_seconds > 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.gpu }} has had clients on two servers for an hour, which slows them all. See mps-shim ps."

      - alert: MpsDaemonReplaced
        expr: increase(mps_shim_daemon_replacements_total{reason!="stuck"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The control daemon of {{ $labels.gpu }} was {{ $labels.reason }} and has been replaced."

      - alert: MpsDaemonUnreachable
        # Any target that served the daemon's metrics in the last hour, whatever its job is called.
        expr: up == 0 and on (job, instance) last_over_time(mps_shim_daemon_clients[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "mps-shim daemon on {{ $labels.instance }} does not answer, so nothing watches its GPUs."
