# KEDA sets the number of lanes, from the same load that the operator would read. For the namespace `draftline`.
apiVersion: draftline.dev/v1alpha1
kind: SpeculativeModel
metadata:
  name: smol
spec:
  target: HuggingFaceTB/SmolLM2-135M-Instruct
  autoscaling: {enabled: false}
  lanes:
    - minReplicas: 0
      resources:
        limits: {cpu: 2, memory: 4Gi}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: draftline-redis
spec:
  secretTargetRef:
    - {parameter: password, name: draftline-redis, key: password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: smol
spec:
  scaleTargetRef: {apiVersion: draftline.dev/v1alpha1, kind: SpeculativeModel, name: smol}
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  triggers:
    - type: redis
      authenticationRef: {name: draftline-redis}
      metadata:
        address: draftline-redis.draftline:6379
        listName: "draftline:v1:{draftline/smol}:load" # namespace/model
        listLength: "16" # requests for each lane
