# For a cluster where NVIDIA's device plugin, its DRA driver or GKE runs MPS. The node needs no change.
apiVersion: v1
kind: Pod
metadata:
  name: with-init-container
spec:
  # GKE also needs hostIPC: true.
  terminationGracePeriodSeconds: 30
  initContainers:
    - name: copy-mps-shim
      # Built from docker/daemon.
      image: mps-shim-daemon:local
      command: [cp, /usr/local/bin/mps-shim, /mps-shim]
      volumeMounts:
        - name: mps-shim
          mountPath: /mps-shim
  containers:
    - name: model
      image: my-image:1
      # This replaces the image's ENTRYPOINT and CMD, so `args` repeats both.
      command: [/mps-shim/mps-shim, run, --]
      args: [python, serve.py]
      env:
        - name: MPS_SHIM_MPS
          value: require
        # Keep it 1 s below the grace period, which a container cannot read.
        - name: MPS_SHIM_STOP_TIMEOUT
          value: 29s
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: MPS_SHIM_NAME
          value: $(POD_NAME)/model
      # With the DRA driver, name your claim here instead.
      resources:
        limits:
          nvidia.com/gpu: 1
      readinessProbe:
        exec:
          command: [/mps-shim/mps-shim, health]
        periodSeconds: 5
        timeoutSeconds: 5
      volumeMounts:
        - name: mps-shim
          mountPath: /mps-shim
          readOnly: true
  volumes:
    - name: mps-shim
      emptyDir: {}
