# A tenant that Nomad places by its GPU memory. The node needs the device plugin: see plugin.hcl.

variable "image" {
  description = "The tenant's image, which needs no change"
  type        = string
}

variable "args" {
  description = "Arguments in place of the image's CMD"
  type        = list(string)
  default     = []
}

variable "gpu_gib" {
  description = "The GPU memory of all its processes together, in GiB"
  type        = number
  default     = 8
}

variable "memory" {
  description = "Host memory in MB"
  type        = number
  default     = 4096
}

variable "network_mode" {
  description = "Docker's network for it"
  default     = "bridge"
}

job "share" {
  group "share" {
    # A neighbour's fault needs one restart. On a cordoned GPU every restart fails at once, and
    # Nomad then moves the task.
    restart {
      attempts = 3
      interval = "1m"
      delay    = "2s"
      mode     = "fail"
    }

    reschedule {
      delay          = "5s"
      delay_function = "exponential"
      max_delay      = "1m"
      unlimited      = true
    }

    task "share" {
      driver = "docker"

      config {
        image        = var.image
        args         = var.args
        network_mode = var.network_mode
      }

      resources {
        memory = var.memory

        device "mps-shim/gpu-memory" {
          count = var.gpu_gib
        }
      }
    }
  }
}
