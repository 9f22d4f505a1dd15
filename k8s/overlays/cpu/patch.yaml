- op: replace
  path: /spec/serveConfigV2
  value: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: omnistage
        import_path: omnistage.cluster.application:build
        args:
          model: HuggingFaceTB/SmolVLM-256M-Instruct
          device: cpu
          stages:
            vision:
              replicas: {min: 1, max: 2, target: 2}
