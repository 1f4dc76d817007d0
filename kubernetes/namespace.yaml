apiVersion: v1
kind: Namespace
metadata:
  name: mps-shim
  labels:
    pod-security.kubernetes.io/enforce: privileged
