# A tenant straight on the host.

variable "command" {
  description = "The workload"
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

variable "env" {
  description = "Further variables"
  type        = map(string)
  default     = {}
}

job "tenant-exec" {
  type = "service"

  group "tenant-exec" {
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
      name     = "tenant-exec"
      provider = "nomad"
      port     = "shim"

      check {
        type     = "http"
        path     = "/readyz"
        interval = "2s"
        timeout  = "2s"
      }
    }

    task "tenant-exec" {
      driver = "raw_exec"

      # Always 1 s more than the shim takes.
      kill_signal  = "SIGTERM"
      kill_timeout = "${var.stop_seconds + 1}s"

      env = merge({
        CUDA_MPS_PIPE_DIRECTORY          = "${var.directory}/${var.gpu}"
        CUDA_MPS_PINNED_DEVICE_MEM_LIMIT = var.gpu_budget == "" ? "0=${var.gpu_memory}" : ""
        MPS_SHIM_GPU_MEMORY              = var.gpu_budget
        MPS_SHIM_PRIORITY                = var.gpu_priority
        MPS_SHIM_GPU_SHARE               = var.gpu_share
        MPS_SHIM_CELL                    = var.cell
        MPS_SHIM_LISTEN                  = "${NOMAD_ADDR_shim}"
        MPS_SHIM_STOP_TIMEOUT            = "${var.stop_seconds}s"
      }, var.env)

      config {
        command = var.binary
        args    = concat(["run", "--mps", "require", "--"], var.command)
      }

      resources {
        cpu    = 200
        memory = var.memory
      }
    }
  }
}
