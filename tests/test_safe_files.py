"""Nothing of a user's is lost or leaked, and a small file is never a large job."""

import json

import pytest
from matplotlib.figure import Figure

from perfmodel.cli.output import remove_figure, write_figure
from perfmodel.errors import ConfigError
from perfmodel.files import read_keys
from perfmodel.hub import hub_config
from perfmodel.redaction import redacted

SECRET = "s3cr3tvalue"
RUN = "run", "-m", "llama3-8b", "-s", "h100-8", "--set", "task.global_batch=8"
AXOLOTL = "base_model: m\nsequence_len: 2048\nmicro_batch_size: 2\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", f"""vllm serve m --kv-transfer-config '{{"url":"redis://:{SECRET}@cache"}}'"""),
        ("a.sh", f'vllm serve m --new-api-key {SECRET} --new-store \'{{"pw": "{SECRET}"}}\''),
        ("a.sh", f"vllm serve https://me:{SECRET}@host/m?sig={SECRET}"),
        ("a.sh", f"vllm serve m -tp $(curl -u me:{SECRET} host) $(get {SECRET})"),
        ("a.sh", f"export HF_TOKEN={SECRET}\nvllm serve m --new $HF_TOKEN -tp $HF_TOKEN"),
        ("a.sh", f"vllm serve m --config https://host/c.yaml?key={SECRET}"),
        ("a.sh", f"WANDB_API_KEY={SECRET} unknown --token {SECRET}"),
        ("a.yaml", f"{AXOLOTL}new_token: {SECRET}\nnew: [postgres://u:{SECRET}@db]"),
        ("a.yaml", f"{AXOLOTL}hub_token: {SECRET}: x"),
        ("a.yaml", f"{AXOLOTL}password: *{SECRET}"),
        ("a.yaml", f"{AXOLOTL}password: !{SECRET}"),
        ("a.yaml", f"{AXOLOTL}password: !!int {SECRET}"),
        ("a.yaml", f"{AXOLOTL}login: {SECRET}\nlogin: other"),
        ("a.json", f'{{"env": {{"A": "{SECRET}"}}, "env": {{}}}}'),
        ("a.json", f'{{"seq_len": "s3://key:{SECRET}@a-bucket-with-a-long-name/x"}}'),
        ("a.toml", f"token = {SECRET}"),
    ],
)
def test_no_output_repeats_a_secret(cli, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    outcomes = [
        cli("import", name, "--json", "--save", "job"),
        cli("run", "--from", name, "-s", "h100-8", "--no-figures"),
        cli(*RUN, "-t", name, "--no-figures"),
    ]
    saved = [path.read_text() for path in tmp_path.glob("job/*")]
    assert SECRET[:6] not in repr((outcomes, saved))
    assert SECRET[-6:] not in repr((outcomes, saved))


def test_our_own_words_are_no_secrets():
    text = (
        "max_num_tokens = 8, kv_bytes_per_token = 2, --moe-token-dispatcher-type alltoall, key 'a'"
    )
    assert redacted(text) == text


def aliases(template):
    levels = (template.format(n=n, old=f"*a{n - 1}") for n in range(1, 40))
    return "a0: &a0 {x: 1}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", aliases("a{n}: &a{n} [{old}, {old}]")),
        ("a.yaml", aliases("a{n}: &a{n} {{<<: [{old}, {old}]}}")),
        ("a.yaml", "a: &a [*a]"),
        ("a.yaml", "a: " + "[" * 50_000),
        ("a.toml", "a" + ".a" * 50_000 + " = 1"),
        ("a.json", "[" * 50_000),
    ],
    ids=["aliases", "merges", "circle", "brackets", "dots", "nesting"],
)
def test_a_small_file_that_expands_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match="limit"):
        read_keys(tmp_path / name)


def test_ordinary_aliases_and_merges_are_read(tmp_path):
    (tmp_path / "a.yaml").write_text("---\na: &a {x: 1, y: 2}\nb: &b {<<: *a, x: 3}\nc: {<<: *b}\n")
    assert read_keys(tmp_path / "a.yaml")["c"] == {"x": 3, "y": 2}


def test_an_output_replaces_its_own_kind_alone(cli, tmp_path):
    config = json.dumps({"gpu": "h100-sxm", "num_devices": 8})
    (tmp_path / "mine.json").write_text(config)
    codes = [
        cli(*RUN, "--no-figures", "--trace", x).code for x in ("t.json", "t.json", "mine.json")
    ]
    assert (codes, (tmp_path / "mine.json").read_text()) == ([0, 0, 2], config)


def test_figures_replace_and_remove_only_figures_of_ours(tmp_path):
    ours, theirs = tmp_path / "latency.svg", tmp_path / "tables.svg"
    theirs.write_text("<svg>mine</svg>")
    for _ in range(2):
        write_figure(Figure().add_subplot(), ours)
    with pytest.raises(ConfigError, match="not a figure that perfmodel drew"):
        write_figure(Figure().add_subplot(), theirs)
    for path in ours, theirs:
        remove_figure(path)
    assert (ours.exists(), theirs.read_text()) == (False, "<svg>mine</svg>")


def test_offline_a_cached_pipeline_is_found(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def cached(name, file):
        if (name, file) != ("org/pipeline", "transformer/config.json"):
            raise hub.errors.LocalEntryNotFoundError(file)
        return file

    monkeypatch.setattr(hub, "hf_hub_download", cached)
    assert hub_config.__wrapped__("org/pipeline").parent.name == "transformer"
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        hub_config.__wrapped__("org/absent")
