services:
  llm:
    image: lmsysorg/sglang:latest
    ipc: host
    environment:
      - HF_TOKEN=${HF_TOKEN}
    command: >
      python3 -m sglang.launch_server --model-path llama3-8b
      --tp ${TP:-2} --mem-fraction-static 0.85 --host 0.0.0.0 --port 30000
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["0", "1"]
              capabilities: [gpu]
