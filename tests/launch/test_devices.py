"""How many GPUs a job has, by its launchers, Slurm and manifests."""

import pytest

import perfmodel as pm

JOB = "pretrain_gpt.py --bf16 --seq-length 8192 --micro-batch-size 1 --global-batch-size 128"
ONE_TASK = "#SBATCH --nodes=8\n#SBATCH --ntasks-per-node=1\n#SBATCH --gres=gpu:h100:4\n"


@pytest.fixture
def imported(tmp_path):
    def read(text, name="job.sh"):
        (tmp_path / name).write_text(text)
        return pm.import_job(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("start", "gpus"),
    [
        (f"{ONE_TASK}srun accelerate launch --num_processes 32 --num_machines 8", 32),
        (f"{ONE_TASK}deepspeed --hostfile hosts", 32),
        (f"{ONE_TASK}srun torchrun --nnodes $SLURM_NNODES --nproc_per_node gpu", 32),
        (f"{ONE_TASK}srun torchrun --nnodes 2 --nproc-per-node=$SLURM_GPUS_ON_NODE", 8),
        (f"{ONE_TASK}srun python", None),  # a task for four GPUs
        (f"{ONE_TASK}srun torchrun --nproc_per_node 4", None),
        (f"{ONE_TASK}srun $LAUNCHER", None),
        ("#SBATCH -N2 -n 16\n#SBATCH --gpus-per-task=1\nsrun -l python -u", 16),
        ("#SBATCH -N 4 # hosts\n##SBATCH -N 9\nsrun --ntasks-per-node=8 python", 32),
        ("#SBATCH -N 4\n#SBATCH --gpus-per-node=a100:8\nsrun -N1 --ntasks-per-node 8 python", 8),
        ("#SBATCH -N 4 -n 32 --gres=gpu:8\nsrun -N1 -n8 python", 8),
        ("#SBATCH -N 2-4\nsrun --ntasks-per-node=8 python", None),
        ("torchrun --nnodes 1:4 --nproc_per_node 8", None),
        ("torchrun --nnodes 2 $MORE", None),
        ("python -m torch.distributed.launch --nproc_per_node=4 --use_env", 4),
        ("deepspeed --include a:0,1,2@b:0,1,2", 6),
        ("CUDA_VISIBLE_DEVICES=2,3 deepspeed", 2),
        ("mpirun -np 16 -N 8 --bind-to none -x PATH python", 16),
        ("mpirun -np 16 -mca pml ob1 -mca btl ^openib python", 16),
        ("docker run --rm --gpus all pytorch:25.01 torchrun --nproc_per_node 8", 8),
    ],
)
def test_launchers_and_slurm(imported, start, gpus):
    job = imported(f"{start} {JOB}\n")
    assert job.system.get("num_devices") == gpus
    assert ("system.num_devices" in job.missing) == (gpus is None)


def test_a_host_does_not_cut_a_rack(imported, cli):
    job = imported(f"torchrun --nnodes 16 --nproc_per_node 4 {JOB} --tensor-model-parallel-size 8")
    assert job.configs("llama3-70b", "gb200-nvl72")[1].node_size == 72
    assert job.configs("llama3-70b", "h100-sxm")[1].node_size == 4
    assert cli("import", "job.sh", "--save", "job").code == 0
    for gpu, link in ("gb200", True), ("h100-sxm", False):
        flags = "-s", "job/system.json", "-t", "job/task.json", "--set", f"system.gpu={gpu}"
        result = cli("run", "-m", "llama3-8b", *flags, "--json", "--no-figures").json
        assert result["domains"]["tp"]["crosses_nodes"] != link


DEPLOYMENT = """\
apiVersion: v1
kind: Service
metadata: {name: chat}
---
apiVersion: apps/v1
kind: Deployment
spec:
  replicas: 3
  template:
    spec:
      initContainers: [{name: fetch, image: tools, command: [vllm, serve, other]}]
      containers:
        - {name: proxy, image: envoy, args: [--max-model-len, "1"]}
        - name: engine
          image: vllm/vllm-openai:v0.9.0
          resources: {limits: {nvidia.com/gpu: "2"}}
          env:
            - {name: TP, value: "2"}
            - {name: SEQS, valueFrom: {configMapKeyRef: {name: c, key: k}}}
"""


@pytest.mark.parametrize(
    "start",
    [
        "args: [--model, org/chat, -tp, $(TP), --max-model-len, 9000, --max-num-seqs=$(SEQS)]",
        "command: [/bin/sh, -c]\n          args:\n            - |\n              set -e\n"
        "              exec vllm serve org/chat -tp $TP \\\n"
        "                --max-model-len 9000 --max-num-seqs $SEQS",
    ],
)
def test_a_deployment(imported, start):
    job = imported(f"{DEPLOYMENT}          {start}\n---\n", "chat.yaml")
    assert (job.model["name"], job.task["tp"], job.task["max_model_len"]) == ("org/chat", 2, 9000)
    assert "task.max_num_seqs" in job.missing
    assert any("3 pods" in note for note in job.notes)


def test_a_training_operators_pods_are_one_job(imported):
    pod = (
        "template: {spec: {containers: [{image: pytorch, resources: {limits: {nvidia.com/gpu: 8}}, "
        f"command: [bash, -c, 'torchrun --nproc_per_node 8 {JOB}']}}]}}}}"
    )
    specs = f"{{Master: {{replicas: 1, {pod}}}, Worker: {{replicas: 3, {pod}}}}}"
    text = f"apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nspec: {{pytorchReplicaSpecs: {specs}}}"
    assert imported(text, "job.yaml").system == {"num_devices": 32, "gpus_per_node": 8}


def test_a_compose_file_and_its_env_file(imported, tmp_path):
    text = """\
services:
  cache: {image: redis}
  llm:
    image: lmsysorg/sglang:latest
    environment: {HF_TOKEN: abc}
    entrypoint: python3 -m sglang.launch_server
    command: >
      --model-path org/chat
      --tp ${TP:-2} --mem-fraction-static 0.8
"""
    assert imported(text, "compose.yml").task["tp"] == 2
    (tmp_path / ".env").write_text("TP=4\n")
    assert imported(text, "compose.yml").task["tp"] == 4
