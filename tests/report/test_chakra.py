"""Chakra exports, replayed by ASTRA-sim's rules, and read by Chakra's own reader if it is there."""

import heapq
import json
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from google.protobuf import proto

import perfmodel as pm
from perfmodel.report.chakra.encoding import _message

COMPUTE, SEND, RECEIVE, COLLECTIVE = 4, 5, 6, 7
KINDS = {0: "all_reduce", 2: "all_gather", 6: "all_to_all", 7: "reduce_scatter"}
DENSE = {"type": "LLM", "num_hidden_layers": 8, "hidden_size": 2048, "num_attention_heads": 16}
DENSE |= {"intermediate_size": 8192, "vocab_size": 32000, "tie_word_embeddings": True}
SPARSE = DENSE | {"type": "LLM_MoE", "n_routed_experts": 8, "num_experts_per_tok": 2}
STEP = {"type": "pretrain", "seq_len": 4096, "global_batch": 16}
PIPELINE = STEP | {"pp": 4, "zero": 1}
JOBS = {
    "ddp": (DENSE, STEP | {"framework": "pytorch", "global_batch": 8}),
    "fsdp": (DENSE, STEP | {"zero": 3}),
    "hsdp": (DENSE, STEP | {"zero": 3, "shard_degree": 4, "recompute": "full"}),
    "tp and ring": (DENSE, STEP | {"tp": 2, "cp": 4, "global_batch": 2, "seq_len": 32768}),
    "experts": (SPARSE, STEP | {"ep": 4, "global_batch": 8}),
    "tables": ("dlrm-criteo", {"type": "pretrain", "global_batch": 65536}),
    "1f1b": (DENSE, PIPELINE | {"tp": 2, "global_batch": 8}),
    "interleaved": (DENSE, PIPELINE | {"vpp": 2, "order": "pp-tp-cp-ep-dp"}),
    "zero bubble": (DENSE, PIPELINE | {"pp_schedule": "zbv", "framework": "other"}),
    "dualpipe": (SPARSE, PIPELINE | {"pp_schedule": "dualpipe", "ep": 2, "framework": "other"}),
    "forward": (DENSE, STEP | {"type": "inference", "pp": 2}),
}


def plain(node):
    values = {x.name: getattr(x, x.WhichOneof("value")) for x in node.attr}
    keys = {key: getattr(node, key) for key in ("id", "name", "type", "duration_micros")}
    return SimpleNamespace(**keys, deps=list(node.data_deps), **values)


def read(path):
    with path.open("rb") as file:
        assert proto.parse_length_prefixed(_message("GlobalMetadata"), file).version
        nodes = iter(lambda: proto.parse_length_prefixed(_message("Node"), file), None)
        return [plain(node) for node in nodes]


@pytest.fixture(scope="module", params=JOBS)
def export(request, tmp_path_factory):
    model, task = JOBS[request.param]
    result, folder = pm.simulate(model, "h100-8", task), tmp_path_factory.mktemp("chakra")
    assert pm.report.write_chakra(result, folder) == [folder / "step"]
    groups = json.loads((folder / "groups.json").read_text())
    ranks = [read(folder / f"step.{rank}.et") for rank in range(8)]
    return SimpleNamespace(result=result, folder=folder, groups=groups, ranks=ranks)


def test_chakras_own_reader_decodes_the_same(export):
    schema = pytest.importorskip("chakra.schema.protobuf.et_def_pb2")
    library = pytest.importorskip("chakra.src.third_party.utils.protolib")
    theirs = [schema.COMP_NODE, schema.COMM_SEND_NODE, schema.COMM_RECV_NODE, schema.COMM_COLL_NODE]
    assert theirs == [COMPUTE, SEND, RECEIVE, COLLECTIVE]
    assert {getattr(schema, name.upper()): name for name in KINDS.values()} == KINDS
    with library.openFileRd(str(export.folder / "step.7.et")) as file:
        assert library.decodeMessage(file, schema.GlobalMetadata())
        nodes = []
        while library.decodeMessage(file, node := schema.Node()):
            nodes.append(plain(node))
    assert nodes == export.ranks[7]


def test_no_dependency_dangles_and_every_send_has_its_receive(export):
    sends, receives = Counter(), Counter()
    for rank, nodes in enumerate(export.ranks):
        assert [node.id for node in nodes] == list(range(len(nodes)))
        for node in nodes:
            assert all(0 <= dep < node.id for dep in node.deps)
            assert node.type == COMPUTE or not node.is_cpu_op
            if node.type == SEND:
                assert node.comm_dst != rank
                sends[rank, node.comm_dst, node.comm_tag, node.comm_size] += 1
            elif node.type == RECEIVE:
                receives[node.comm_src, rank, node.comm_tag, node.comm_size] += 1
            elif node.type == COLLECTIVE:
                assert rank in export.groups[node.pg_name]
    assert sends == receives
    assert bool(sends) == any(export.result.operations.category == "send_recv")


def sums(nodes, groups):
    found = Counter()
    for node in nodes:
        if node.type == COLLECTIVE:
            kind = KINDS[node.comm_type]
            found[kind] += node.comm_size * (
                len(groups[node.pg_name]) if node.comm_type == 2 else 1
            )
        elif node.type == SEND:
            found["send_recv"] += node.comm_size
        elif node.type == COMPUTE and not node.is_cpu_op:
            found.update(flops=node.num_ops, moved=node.tensor_size, us=node.duration_micros)
    return found


def test_bytes_flops_and_times_sum_to_the_results(export):
    """A result lists the slowest stage's operations, and prices two boundaries on every stage."""
    ops, layout = export.result.operations, export.result.layout
    kernels = ops[ops.domain.isna() & (ops.category != "host")]
    sent = ops[ops.domain.notna()]
    wanted = dict((sent.bytes * sent["count"]).groupby(sent.category).sum())
    wanted |= {"flops": kernels.flops @ kernels["count"], "moved": kernels.bytes @ kernels["count"]}
    wanted["us"] = kernels.time_s.sum() * 1e6
    every = [sums(nodes, export.groups) for nodes in export.ranks]
    found = min(every, key=lambda each: abs(each["us"] - wanted["us"]))
    if layout["pp"] > 1:
        del wanted["send_recv"], found["send_recv"]
    assert found == pytest.approx(wanted, rel=1e-4, abs=1)  # sizes and times are whole


def test_a_pipeline_sends_each_micro_batch_over_each_boundary_and_back(export):
    layout, task = export.result.layout, export.result.details.task
    places = layout["pp"] * (1 if task.pp_schedule == "dualpipe" else layout["vpp"])
    boundaries = places - 1 - (task.pp_schedule == "zbv")  # a V turns within a stage
    tokens = task.global_batch * (task.seq_len or 0) * (2 if task.trains else 1)
    sends = (x for nodes in export.ranks for x in nodes if x.type == SEND and "stage" in x.name)
    assert sum(x.comm_size for x in sends) == boundaries * tokens * DENSE["hidden_size"] * 2


def replayed_s(ranks, groups):
    """A rank runs one kernel, one host operation and one send or collective at a time. A collective
    begins once all its members have issued it, and they must all issue the same."""
    waits = {(r, x.id): len(x.deps) for r, nodes in enumerate(ranks) for x in nodes}
    followers, ready, busy = defaultdict(list), defaultdict(list), set()
    issued, mail, ends, now = defaultdict(list), defaultdict(lambda: ([], [])), [], 0

    def slot(rank, node):
        return rank, node.is_cpu_op if node.type == COMPUTE else "network"

    def offer(rank, node):
        if node.type == RECEIVE:
            post((node.comm_src, rank, node.comm_tag, node.comm_size), 1, (rank, node.id))
        else:
            heapq.heappush(ready[slot(rank, node)], node.id)

    def post(key, side, value):
        mail[key][side].append(value)
        if all(mail[key]):
            heapq.heappush(ends, (max(now, mail[key][0].pop(0)), *mail[key][1].pop(0)))

    def issue(rank, node):
        end, started = now + node.duration_micros, [(rank, node)]
        if node.type == SEND:
            post((rank, node.comm_dst, node.comm_tag, node.comm_size), 0, end)
        elif node.type == COLLECTIVE:
            issued[node.pg_name].append((rank, node))
            if len(issued[node.pg_name]) < len(groups[node.pg_name]):
                return
            started = issued.pop(node.pg_name)
            assert len({(x.comm_type, x.comm_size) for _, x in started}) == 1
        for member, each in started:
            heapq.heappush(ends, (end, member, each.id))

    for rank, nodes in enumerate(ranks):
        for node in nodes:
            for dep in node.deps:
                followers[rank, dep].append(node)
            if not node.deps:
                offer(rank, node)
    while True:
        for key in [key for key, queue in ready.items() if queue and key not in busy]:
            busy.add(key)
            issue(key[0], ranks[key[0]][heapq.heappop(ready[key])])
        if not ends:
            assert not waits, "the traces wait for each other"
            return now / 1e6
        now, rank, number = heapq.heappop(ends)
        del waits[rank, number]
        if ranks[rank][number].type != RECEIVE:
            busy.remove(slot(rank, ranks[rank][number]))
        for node in followers[rank, number]:
            waits[rank, node.id] -= 1
            if not waits[rank, node.id]:
                offer(rank, node)


def test_a_replay_ends_and_takes_about_the_step(export):
    """It lacks the stalls of overlapped traffic, and overlaps no two collectives."""
    step_s = export.result.step_time_s
    assert replayed_s(export.ranks, export.groups) == pytest.approx(step_s, rel=0.1)


def test_a_serving_replica_has_traces_for_each_kind_of_step(tmp_path):
    task = {"mode": "static", "batch": 4, "input_len": 512, "output_len": 8, "tp": 2}
    result = pm.simulate(DENSE, {"gpu": "h100-sxm", "num_devices": 2}, task)
    prefixes = pm.report.write_chakra(result, tmp_path)
    assert [prefix.name for prefix in prefixes] == ["prefill", "decode"]
    prefill, decode = (read(tmp_path / f"{x.name}.1.et") for x in prefixes)
    sizes = [
        {x.comm_size for x in nodes if getattr(x, "comm_type", 1) == 0}
        for nodes in (prefill, decode)
    ]
    assert sizes == [{4 * 512 * 2048 * 2}, {4 * 2048 * 2}]


def test_a_reference_model_has_its_own_traces_and_separate_pools_are_refused(tmp_path):
    tuning = STEP | {"type": "finetune", "objective": "dpo", "global_batch": 8}
    prefixes = pm.report.write_chakra(pm.simulate(DENSE, "h100-8", tuning), tmp_path)
    assert {prefix.name for prefix in prefixes} == {"step", "reference"}
    pools = pm.simulate("llama3-70b", "h100-512", "llama3-70b-disaggregated")
    with pytest.raises(pm.ConfigError, match="separate pools"):
        pm.report.write_chakra(pools, tmp_path)


def run(cli, folder, gpus, batch=64):
    keys = f"system.num_devices={gpus}", f"task.global_batch={batch}"
    job = "-m", "resnet-50", "-s", "a100-8", "-t", "resnet-pretrain", "--no-figures"
    return cli("run", *job, "--set", keys[0], "--set", keys[1], "--chakra", str(folder))


def test_an_export_replaces_an_earlier_one_and_nothing_else(cli, tmp_path):
    (tmp_path / "network.yml").write_text("mine")
    assert run(cli, tmp_path, 4).code == run(cli, tmp_path, 2).code == 0
    names = {"network.yml", "groups.json", "step.0.et", "step.1.et"}
    assert {path.name for path in tmp_path.iterdir()} == names
    for name in ("groups.json", "step.1.et"):
        (tmp_path / name).write_text("mine")
        refused = run(cli, tmp_path, 2)
        assert refused.code == 2 and name in refused.err
        assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("gpus", "batch", "limit"),
    [(2**15, 2**15, "16,384"), (4096, 2**18, "30,000,000"), (1, 2**30, "30,000,000")],
)
def test_a_size_past_a_limit_is_refused_before_anything_is_written(tmp_path, gpus, batch, limit):
    system = {"gpu": "h100-sxm", "num_devices": gpus}
    result = pm.simulate(DENSE, system, STEP | {"global_batch": batch})
    with pytest.raises(pm.ConfigError, match=f"the limit is {limit}"):
        pm.report.write_chakra(result, tmp_path / "traces")
    assert not list(tmp_path.iterdir())
