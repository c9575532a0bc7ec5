# Two H100s, then up to six L4s, drafted by a small model on an L4 of its own. It expects these in the namespace:
#   kubectl create secret generic hub --from-literal=token=...
#   kubectl create secret generic api --from-literal=key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  # Nodes share it, so name a storageClassName that allows this: Filestore, EFS, Azure Files or NFS.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: draftline.dev/v1alpha1
kind: SpeculativeModel
metadata:
  name: qwen
spec:
  target: Qwen/Qwen3-8B
  drafts: [Qwen/Qwen3-0.6B, suffix]
  maxModelLen: 8192
  modelVolume: {claimName: models}
  hubTokenSecret: {name: hub}
  apiKeySecret: {name: api}
  gateway:
    replicas: 2
  lanes:
    - name: h100
      gpus: 1
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      resources:
        requests: {cpu: 4, memory: 32Gi}
      minReplicas: 1
      maxReplicas: 2
      maxNumSeqs: 128
      targetRequests: 64
    - name: l4
      gpus: 1
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
      resources:
        requests: {cpu: 2, memory: 24Gi}
      minReplicas: 0
      maxReplicas: 6
      maxNumSeqs: 16
      targetRequests: 8
  drafters:
    gpus: 1
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
    resources:
      requests: {cpu: 2, memory: 8Gi}
    lanesPerDrafter: 4
