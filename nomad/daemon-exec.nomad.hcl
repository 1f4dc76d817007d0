# The MPS control daemons of every node, straight on the host.

variable "binary" {
  description = "The shim on the host"
  default     = "/usr/bin/mps-shim"
}

variable "directory" {
  description = "The daemon's directory on the host"
  default     = "/run/mps-shim"
}

variable "stop_seconds" {
  description = "How long a stop waits for clients to leave"
  type        = number
  default     = 8
}

variable "memory" {
  description = "Host memory in MB for the daemons and their MPS servers"
  type        = number
  default     = 2048
}

variable "env" {
  description = "Further variables"
  type        = map(string)
  default     = {}
}

job "mps-daemon" {
  type = "system"

  group "mps-daemon" {
    # No tenant on this node can start without it, so never give up.
    restart {
      attempts = 10
      interval = "1m"
      delay    = "2s"
      mode     = "delay"
    }

    network {
      port "shim" {}
    }

    service {
      name     = "mps-daemon"
      provider = "nomad"
      port     = "shim"

      check {
        type     = "http"
        path     = "/readyz"
        interval = "2s"
        timeout  = "2s"
      }
    }

    task "mps-daemon" {
      driver = "raw_exec"

      # It may take 2 s more than its timeout to end the servers.
      kill_signal  = "SIGTERM"
      kill_timeout = "${var.stop_seconds + 3}s"

      env = merge({
        MPS_SHIM_LISTEN       = "${NOMAD_ADDR_shim}"
        MPS_SHIM_STOP_TIMEOUT = "${var.stop_seconds}s"
      }, var.env)

      config {
        command = var.binary
        args    = ["daemon", "--directory", var.directory, "--on-culprit", "isolate", "--evict-faulted-after", "30s"]
      }

      resources {
        cpu    = 200
        memory = var.memory
      }
    }
  }
}
