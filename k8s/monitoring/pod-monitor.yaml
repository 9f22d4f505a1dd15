# Every pod's /metrics covers its whole cluster, so only the head is scraped.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: omnistage
spec:
  jobLabel: app
  selector:
    matchLabels: {app: omnistage, ray.io/node-type: head}
  podMetricsEndpoints:
    - {port: serve, path: /metrics, interval: 15s}
