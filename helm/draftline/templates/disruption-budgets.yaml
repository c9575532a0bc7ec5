{{- if .Values.podDisruptionBudget.enabled }}
{{- range $component := list "gateway" "lane" "drafter" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "draftline.metadata" (list $ (printf "draftline-%ss" $component)) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "draftline.selector" $component | nindent 6 }}
{{- end }}
{{- end }}
