# A tenant in a stock image, with the host's shim mounted into it.

variable "image" {
  description = "The tenant's image"
  type        = string
}

variable "command" {
  description = "The workload, with any ENTRYPOINT of its image"
  type        = list(string)
}

variable "gpu" {
  description = "The GPU's index on the host, or its UUID"
  default     = "0"
}

variable "gpu_memory" {
  description = "The limit for each of its processes, where it has no budget"
  default     = "4G"
}

variable "gpu_budget" {
  description = "The GPU memory of all its processes together, which is reserved before it starts"
  default     = ""
}

variable "gpu_priority" {
  description = "high, normal or low"
  default     = "normal"
}

variable "gpu_share" {
  description = "The percentage of the GPU's multiprocessors that each of its processes may use"
  default     = ""
}

variable "cell" {
  description = "With a name here, it shares an MPS server only with tenants that give the same"
  default     = ""
}

variable "memory" {
  description = "Host memory in MB"
  type        = number
  default     = 4096
}

variable "stop_seconds" {
  description = "When the shim ends what is left of the workload"
  type        = number
  default     = 20
}

variable "binary" {
  description = "The shim on the host"
  default     = "/usr/bin/mps-shim"
}

variable "directory" {
  description = "The daemon's directory on the host"
  default     = "/run/mps-shim"
}

variable "runtime" {
  description = "The Docker runtime that hands over the GPU"
  default     = "nvidia"
}

variable "env" {
  description = "Further variables"
  type        = map(string)
  default     = {}
}

job "tenant-docker" {
  type = "service"

  group "tenant-docker" {
    # A neighbour's fault ends this task too, with status 75, so restarts must not run out.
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
      name     = "tenant-docker"
      provider = "nomad"
      port     = "shim"

      check {
        type     = "http"
        path     = "/readyz"
        interval = "2s"
        timeout  = "2s"
      }
    }

    task "tenant-docker" {
      driver = "docker"

      # Always 1 s more than the shim takes.
      kill_signal  = "SIGTERM"
      kill_timeout = "${var.stop_seconds + 1}s"

      env = merge({
        NVIDIA_VISIBLE_DEVICES           = var.gpu
        CUDA_MPS_PIPE_DIRECTORY          = "/run/mps"
        CUDA_MPS_PINNED_DEVICE_MEM_LIMIT = var.gpu_budget == "" ? "0=${var.gpu_memory}" : ""
        MPS_SHIM_GPU_MEMORY              = var.gpu_budget
        MPS_SHIM_PRIORITY                = var.gpu_priority
        MPS_SHIM_GPU_SHARE               = var.gpu_share
        MPS_SHIM_CELL                    = var.cell
        MPS_SHIM_LISTEN                  = ":${NOMAD_PORT_shim}"
        MPS_SHIM_STOP_TIMEOUT            = "${var.stop_seconds}s"
      }, var.env)

      config {
        image      = var.image
        entrypoint = ["mps-shim", "run", "--mps", "require", "--"]
        args       = var.command
        runtime    = var.runtime
        ports      = ["shim"]
        ipc_mode   = "host"

        # Read-only, so that the tenant cannot replace the sockets that its neighbours use.
        volumes = ["${var.directory}/${var.gpu}:/run/mps:ro"]

        mount {
          type     = "bind"
          source   = var.binary
          target   = "/usr/local/bin/mps-shim"
          readonly = true
        }
      }

      resources {
        cpu    = 200
        memory = var.memory
      }
    }
  }
}
