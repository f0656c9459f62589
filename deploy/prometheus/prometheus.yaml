global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: pdray
    # If the engine has an API key, put it in a file beside this one:
    # authorization:
    #   credentials_file: api-key
    static_configs:
      - targets: ["127.0.0.1:30000"]  # one for each engine
