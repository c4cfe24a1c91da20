apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  template:
    spec:
      containers:
        - name: engine
          image: vllm/vllm-openai:latest
          args: ["--model", "llama3-8b", "--tensor-parallel-size", "2", "--max-model-len", "8192"]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: hub, key: token}}
          resources:
            limits:
              nvidia.com/gpu: 2
