# A Ray cluster for pdray, whose two pools grow from zero. The image is that of deploy/Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: pdray
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # keeps CPU nodes away from the gateway
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: &image registry.example.com/pdray:0.1.0
            env:
              - name: PDRAY_API_KEY
                valueFrom:
                  secretKeyRef: {name: pdray-keys, key: api-key}
              - name: PDRAY_ADMIN_KEY  # for pausing and for replacing the weights
                valueFrom:
                  secretKeyRef: {name: pdray-keys, key: admin-key}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {memory: 16Gi}
            volumeMounts:
              - {name: settings, mountPath: /etc/pdray, readOnly: true}
            startupProbe: &startup
              httpGet: &health {path: /api/healthz, port: 52365}  # Ray's agent in this pod
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 60
            readinessProbe: &readiness
              httpGet: *health
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 6
            livenessProbe: &liveness
              httpGet: *health
              periodSeconds: 10
              timeoutSeconds: 10
              failureThreshold: 12
        volumes:
          - name: settings
            configMap: {name: pdray-settings}
  workerGroupSpecs:
    - groupName: prefill
      labels: {pool: prefill}
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template: &worker
        spec:
          restartPolicy: Never
          containers:
            - name: ray-worker
              image: *image
              resources:
                requests: {cpu: "8", memory: 64Gi}
                limits:
                  memory: 64Gi
                  nvidia.com/gpu: "1"  # at least as many GPUs as a node has ranks
                  # As your device plugin names it; on EKS, vpc.amazonaws.com/efa. Without one, KV goes over TCP.
                  rdma/hca_shared_devices_a: "1"
              securityContext:
                capabilities: {add: [IPC_LOCK]}  # RDMA locks the memory that it writes to
                runAsUser: 0  # an added capability reaches no other user
              startupProbe: *startup
              readinessProbe: *readiness
              livenessProbe: *liveness
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - groupName: decode
      labels: {pool: decode}
      replicas: 0
      minReplicas: 0
      maxReplicas: 12
      rayStartParams: {}
      template: *worker
