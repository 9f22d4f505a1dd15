# Every pod mounts it, and during an upgrade so do two clusters.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: omnistage-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
