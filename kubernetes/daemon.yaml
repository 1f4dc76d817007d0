apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mps-shim-daemon
  namespace: mps-shim
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mps-shim-daemon
  # Its MPS servers end with it, so drain a node before you delete its pod.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mps-shim-daemon
    spec:
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      nodeSelector:
        mps-shim: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      hostPID: true
      # Its --stop-timeout is 7s, and it may take 2 s more to end the servers.
      terminationGracePeriodSeconds: 11
      containers:
        - name: daemon
          image: mps-shim-daemon
          args: [--on-culprit, isolate, --evict-faulted-after, 30s, --listen, ":9400"]
          env:
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
          # To take clients' descriptors. A pod has no other way to see the host's cgroups.
          securityContext:
            privileged: true
          ports:
            - name: metrics
              containerPort: 9400
          # No liveness probe: it mends its servers itself, and a restart would end every tenant.
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 512Mi
          volumeMounts:
            - name: pipes
              mountPath: /run/mps-shim
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: pipes
          hostPath:
            path: /run/mps-shim
            type: DirectoryOrCreate
        - name: shared-memory
          hostPath:
            path: /dev/shm
