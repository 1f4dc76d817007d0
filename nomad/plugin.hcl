# Add this to the agent's configuration on each GPU node, and link mps-shim-nomad into its plugin_dir.
# Docker tasks also need the settings in plugin-docker.hcl.
plugin "mps-shim-nomad" {
  config {
    # The --directory of `mps-shim daemon`.
    directory = "/run/mps-shim"
  }
}
