# What the device plugin needs of Nomad's Docker driver. A later docker block replaces an earlier one
# whole. So if the agent has one already, copy these two settings into it, and leave this file out.
plugin "docker" {
  config {
    # Nomad runs each task that has a GPU device under this runtime, which puts it under the shim.
    nvidia_runtime = "mps-shim"
    allow_runtimes = ["runc", "nvidia", "mps-shim"]
  }
}
