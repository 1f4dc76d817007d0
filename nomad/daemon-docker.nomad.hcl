# The MPS control daemons of every node, in a container.

variable "image" {
  description = "Built from docker/daemon"
  default     = "mps-shim-daemon:local"
}

variable "directory" {
  description = "The daemon's directory on the host"
  default     = "/run/mps-shim"
}

variable "runtime" {
  description = "The Docker runtime that hands over the GPU"
  default     = "nvidia"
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
      driver = "docker"

      # It may take 2 s more than its timeout to end the servers.
      kill_signal  = "SIGTERM"
      kill_timeout = "${var.stop_seconds + 3}s"

      env = merge({
        NVIDIA_VISIBLE_DEVICES = "all"
        MPS_SHIM_LISTEN        = ":${NOMAD_PORT_shim}"
        MPS_SHIM_STOP_TIMEOUT  = "${var.stop_seconds}s"
      }, var.env)

      config {
        image    = var.image
        args     = ["--on-culprit", "isolate", "--evict-faulted-after", "30s"]
        runtime  = var.runtime
        ports    = ["shim"]
        ipc_mode = "host"
        volumes  = ["${var.directory}:/run/mps-shim"]

        # These let it name each client, hold its memory past its death, and evict it after a fault.
        pid_mode     = "host"
        cgroupns     = "host"
        cap_add      = ["sys_ptrace"]
        security_opt = ["apparmor=unconfined"]

        # The MPS server holds descriptors for every client, and some engines allow only 1024.
        ulimit {
          nofile = "16384:16384"
        }
      }

      resources {
        cpu    = 200
        memory = var.memory
      }
    }
  }
}
