# An unchanged image, on a node that has the runtime and the daemon.
apiVersion: v1
kind: Pod
metadata:
  name: with-runtime
spec:
  runtimeClassName: mps-shim
  # The shim's stop timeout is 1 s less.
  terminationGracePeriodSeconds: 30
  containers:
    - name: model
      image: my-image:1
      env:
        # The node's open GPU with the most free memory.
        - name: NVIDIA_VISIBLE_DEVICES
          value: auto
        # For all of the container's processes together. It waits until that much is free.
        - name: MPS_SHIM_GPU_MEMORY
          value: 4G
      readinessProbe:
        exec:
          command: [mps-shim, health]
        periodSeconds: 5
        timeoutSeconds: 5
