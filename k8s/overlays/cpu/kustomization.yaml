# The default pipeline on CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayService}
    path: patch.yaml
