# The engine's settings, and the Service in front of its gateway. docs/deploy.md has the command that launches it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pdray-settings
data:
  pdray.yaml: |
    model: Qwen/Qwen3-8B
    name: rollouts
    host: 0.0.0.0
    port: 30000
    device: cuda
    prefill: 1
    decode: 2
    prefill_labels: pool=prefill
    decode_labels: pool=decode
---
apiVersion: v1
kind: Service
metadata:
  name: pdray
spec:
  selector:
    ray.io/cluster: pdray
    ray.io/node-type: head
  ports:
    - name: http
      port: 30000
      targetPort: 30000
