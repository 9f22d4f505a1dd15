# Qwen3-Omni, its five stages sharing one GPU of 141 GB.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayService}
    path: patch.yaml
