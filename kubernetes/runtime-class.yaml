apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: mps-shim
# The name that `mps-shim runtime configure` gives it in containerd or CRI-O.
handler: mps-shim
scheduling:
  nodeSelector:
    mps-shim: "true"
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
