# Add this to the agent's configuration on each GPU node, and link mps-shim-nomad into its plugin_dir.
plugin "mps-shim-nomad" {
  config {
    # The --directory of `mps-shim daemon`.
    directory = "/run/mps-shim"
  }
}

# Nomad keeps only one docker block. If the agent has one already, add these settings to it.
plugin "docker" {
  config {
    # Nomad runs each task that has a GPU device under this runtime, which puts it under the shim.
    nvidia_runtime = "mps-shim"
    allow_runtimes = ["runc", "nvidia", "mps-shim"]
  }
}
