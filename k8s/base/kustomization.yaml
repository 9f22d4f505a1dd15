apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ray-service.yaml
  - model-cache.yaml
  - network-policy.yaml
