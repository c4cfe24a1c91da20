"""What a notebook shows for each kind of object."""

import json
import pickle
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import perfmodel as pm
from perfmodel.files import presets

HOSTILE = "<script>x</script> [/b] & $a$"
OBJECTS = {
    "8,030,261,248": lambda: pm.load_model("llama3-8b"),
    "512 x h100-sxm": lambda: pm.load_system("h100-512"),
    "lora_rank": lambda: pm.load_task("qlora"),
    "TTFT ms": lambda: pm.serve("gpt2", "h100", input_len=64, output_len=8),
    "does not fit": lambda: pm.serve("llama3-70b", "t4", input_len=64, output_len=8),
    "samples/s": lambda: pm.serve("vit-b16", "h100", latency_ms=10),
    "family": lambda: pm.validate("finetuning"),
    "MFU": lambda: pm.simulate("gpt2", "h100", {"global_batch": 8}),
}


def text_of(shown):
    return " ".join(ElementTree.fromstring(shown._repr_html_()).itertext())


@pytest.mark.parametrize("word", OBJECTS)
def test_an_object_shows_as_html_and_as_text(word):
    shown = OBJECTS[word]()
    plain = shown._repr_mimebundle_(include=None, exclude=None)["text/plain"]
    assert word.lower() in text_of(shown).lower() and word.lower() in plain.lower()
    assert plain == str(shown) and "\\n" not in plain and "\x1b" not in plain


@pytest.mark.parametrize("kind", ["model", "system", "task"])
def test_every_preset_shows_on_one_screen(kind):
    for name in presets(kind):
        lines = str(getattr(pm, f"load_{kind}")(name)).splitlines()
        assert 2 < len(lines) <= 30 and max(map(len, lines)) <= 80, name


def test_users_text_stays_text():
    model = pm.load_model({**pm.load_model("gpt2").config, "name": HOSTILE})
    system = pm.load_system({"gpu": "l4", "num_devices": 1, "note": HOSTILE})
    result = pm.simulate(model, system, {"global_batch": 1})
    for shown in model, system, pm.load_task({"name": HOSTILE}), result, result.explain():
        assert HOSTILE in text_of(shown) and HOSTILE in str(shown)


def test_an_explanation_is_still_a_str():
    text = pm.simulate("gpt2", "h100", {"global_batch": 8}).explain()
    printed = []
    text._repr_pretty_(SimpleNamespace(text=printed.append), cycle=False)
    assert isinstance(text, str) and printed == [text_of(text)] == [text]
    assert json.loads(json.dumps(text)) == pickle.loads(pickle.dumps(text)) == text
