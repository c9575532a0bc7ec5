apiVersion: v2
name: draftline
description: Speculative decoding for language models, with an operator that profiles each GPU type and scales the lanes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, speculative-decoding]
