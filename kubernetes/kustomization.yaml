# The daemon on each node labelled mps-shim=true, and the RuntimeClass. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - daemon.yaml
  - runtime-class.yaml
images:
  # Built from docker/daemon. Name your registry's copy here.
  - name: mps-shim-daemon
    newName: mps-shim-daemon
    newTag: local
