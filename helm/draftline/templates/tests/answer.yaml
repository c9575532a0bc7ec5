apiVersion: v1
kind: Pod
metadata:
  {{- include "draftline.metadata" (list . "draftline-test") | nindent 2 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "draftline.pod" (list . .Values.operator) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "draftline.image" . | quote }}
      {{- include "draftline.container" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/check.py" | toJson }}]
      env:
        - name: REDIS_URL
          valueFrom:
            secretKeyRef: {name: {{ include "draftline.redisSecret" . | quote }}, key: url}
        {{- if .Values.model.target }}
        - name: MODEL_URL
          value: http{{ if dig "gateway" "tlsSecretName" "" .Values.model }}s{{ end }}://{{ include "draftline.modelName" . }}:8000
        {{- with .Values.model.apiKeySecret }}
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote .name }}, key: {{ .key | default "key" | quote }}}
        {{- end }}
        {{- end }}
      resources: {{- toYaml .Values.operator.resources | nindent 8 }}
