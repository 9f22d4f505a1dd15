- op: replace
  path: /spec/serveConfigV2
  value: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: omnistage
        import_path: omnistage.cluster.application:build
        args:
          model: Qwen/Qwen3-Omni-30B-A3B-Instruct
          device: cuda
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "12", memory: 96Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "12", memory: 96Gi, nvidia.com/gpu: "1"}
