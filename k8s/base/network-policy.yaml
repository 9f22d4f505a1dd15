# Whoever reaches Ray's own ports can run code, so only the API's port is open to all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: omnistage
spec:
  podSelector:
    matchLabels: {app: omnistage}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000, protocol: TCP}
    - from:
        - podSelector:
            matchLabels: {app: omnistage}
    # The operator submits the application through the dashboard.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265, protocol: TCP}
