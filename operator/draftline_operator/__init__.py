"""The Kubernetes operator. docs/kubernetes.md describes it; nothing here is a public Python API."""
