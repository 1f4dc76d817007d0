# One GPU, its MPS daemon, a service and two batch jobs. See docs/compose.md.
name: mps-tenants

x-on-gpu: &on-gpu
  ipc: host
  restart: unless-stopped
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["${GPU:-0}"]
            capabilities: [compute, utility]
  healthcheck:
    test: [CMD, mps-shim, health]
    interval: 2s
    start_period: 60s

x-tenant: &tenant
  <<: *on-gpu
  depends_on:
    daemon:
      condition: service_healthy
  # The parts of a duration add up, so this is always 1 s more than the shim takes.
  stop_grace_period: ${STOP_SECONDS:-20}s1s
  mem_limit: 4g
  # Read-only, so that a tenant cannot replace the sockets that its neighbours use.
  volumes:
    - pipes:/run/mps-shim:ro

x-tenant-environment: &tenant-environment
  # Here the daemon sees one GPU, so it is number 0 whichever it is on the host.
  CUDA_MPS_PIPE_DIRECTORY: /run/mps-shim/0
  MPS_SHIM_MPS: require
  MPS_SHIM_STOP_TIMEOUT: ${STOP_SECONDS:-20}s

services:
  daemon:
    <<: *on-gpu
    build: ../docker/daemon
    command: [--default-gpu-memory, 8G, --on-culprit, isolate, --evict-faulted-after, 30s, --listen, ":9400"]
    # These let it name each client, hold its memory past its death, and evict it after a fault.
    pid: host
    cgroup: host
    cap_add: [SYS_PTRACE]
    security_opt: [apparmor=unconfined]
    # The MPS server holds descriptors for every client, and some engines allow only 1024.
    ulimits:
      nofile: 16384
    # Its --stop-timeout is 7s, and it may take 2 s more to end the servers.
    stop_grace_period: 11s
    volumes:
      - pipes:/run/mps-shim

  # A batch job with the shim built in. After a fault or an evacuation it exits with 75, and Docker starts it again.
  trainer:
    <<: *tenant
    build: ../docker/tenant
    environment:
      <<: *tenant-environment
      MPS_SHIM_GPU_MEMORY: 4G
      MPS_SHIM_PRIORITY: low
      MPS_SHIM_GPU_SHARE: 40
      MPS_SHIM_EVACUATED_STATUS: 75
      MPS_SHIM_NAME: trainer
      # With a name here, it shares an MPS server only with tenants that give the same.
      MPS_SHIM_CELL: ${TRAINER_CELL:-}

  # A batch job that is locked down. After a fault the shim starts the workload again in place.
  worker:
    <<: *tenant
    build: ../docker/tenant
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    tmpfs: [/tmp]
    environment:
      <<: *tenant-environment
      MPS_SHIM_GPU_MEMORY: 2G
      MPS_SHIM_PRIORITY: low
      MPS_SHIM_GPU_SHARE: 40
      MPS_SHIM_EVACUATED_STATUS: 75
      MPS_SHIM_NAME: worker
      MPS_SHIM_ON_FAULT: restart

  # The service: a stock image, with the host's shim mounted into it. The jobs' shares leave it a
  # fifth of the GPU. Beside jobs that have no shares, set SERVICE_PRIORITY=high.
  stock:
    <<: *tenant
    image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
    entrypoint: [mps-shim, run, --]
    command: [python, /app/serve.py]
    environment:
      <<: *tenant-environment
      MPS_SHIM_GPU_MEMORY: 2G
      MPS_SHIM_PRIORITY: ${SERVICE_PRIORITY:-normal}
      MPS_SHIM_NAME: stock
    volumes:
      - pipes:/run/mps-shim:ro
      - ../docker/tenant:/app:ro
      - type: bind
        source: ${MPS_SHIM_BINARY:-/usr/bin/mps-shim}
        target: /usr/local/bin/mps-shim
        read_only: true

volumes:
  pipes:
