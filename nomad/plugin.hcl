# Add this to the agent's configuration on each GPU node, and link mps-shim-nomad into its plugin_dir.
# Docker tasks also need the settings in plugin-docker.hcl.
plugin "mps-shim-nomad" {
  config {
    # The --directory of `mps-shim daemon`.
    directory = "/run/mps-shim"

    # Set this on a node that runs GPU tasks under the `exec` driver. Nomad then drops the
    # volume_mount blocks of all tasks that have GPU memory there, under Docker too.
    exec_tasks = false
  }
}
