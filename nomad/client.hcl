# What a Nomad client needs for these jobs. Add it to the agent's configuration.
client {
  # Any longer kill_timeout is cut to this without a word, and the shim would be killed in mid-stop.
  max_kill_timeout = "10m"
}

plugin "docker" {
  config {
    # From Nomad 2.0.4 any ipc_mode or pid_mode needs this, or else the narrower block
    # `allowed_modes`, with ipc = ["host"] and pid = ["host"].
    allow_privileged = true

    # Nomad's own list, and sys_ptrace for the daemon to take its clients' descriptors.
    allow_caps = [
      "audit_write", "chown", "dac_override", "fowner", "fsetid", "kill", "mknod",
      "net_bind_service", "setfcap", "setgid", "setpcap", "setuid", "sys_chroot", "sys_ptrace",
    ]

    allow_runtimes = ["runc", "nvidia", "mps-shim"]

    # The pipe directory and the shim are mounted from the host.
    volumes {
      enabled = true
    }

    # Nomad would delete the local images once their jobs have stopped.
    gc {
      image = false

      dangling_containers {
        enabled = false
      }
    }
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
