"""However a job's file is mangled, importing it gives a job or a ConfigError."""

import json
import random
import re
from pathlib import Path

import pytest

import perfmodel as pm

SAMPLES = Path(__file__).parent / "samples"
ODD_VALUES = [
    *("", "0", "-1", "1.5", "1e999", "nan", "9" * 30, "9" * 5000, "auto", "null", "None", "true"),
    *("[]", "{}", "[[1]]", '{"a": {}}', "[1, 2]", '""', "$X", "$(x)", "é", "\u0663", "\0", "a b"),
    "2024-01-01",
]
ODD_TEXT = [
    *"\"'`\\$(){}[];&|<>#=:,*!\n\t \r",
    "if ",
    "<<E",
    "$((",
    "eval ",
    "--",
    "---\n",
    "\ue000",
]
SETTINGS = {"task.input_len": 100, "task.output_len": 10}


def mangled(text, rng):
    for _ in range(rng.randint(1, 3)):
        lines, at = text.split("\n"), rng.randrange(len(text) + 1)
        row = rng.randrange(len(lines))
        values = list(re.finditer(r"(?<=[ =])[\w.\"/]+(?=[\s,]|$)", text))
        match rng.randrange(10):
            case 0:
                text = rng.choice([text[:at], text[at:]])
            case 1:
                text = text[:at] + rng.choice(ODD_TEXT) + text[at:]
            case 2:
                text = "\n".join(lines[:row] + lines[row + 1 :])
            case 3:
                text = "\n".join([*lines[:row], rng.choice(lines), *lines[row:]])
            case 4:
                text = text[:at] + text[at : at + rng.randint(1, 4)] * 2000 + text[at:]
            case _ if values:
                value = rng.choice(values)
                text = text[: value.start()] + rng.choice(ODD_VALUES) + text[value.end() :]
    return text


def try_mangled(file, seed, folder):
    path = folder / file.name
    path.write_text(mangled(file.read_text(), random.Random(f"{file.name} {seed}")))
    try:
        job = pm.import_job(path)
        json.dumps(job.to_dict(), allow_nan=False)
        assert all(any(note.startswith(key) for note in job.notes) for key in job.missing)
        job.configs("llama3-8b", "h100-8", SETTINGS if job.task.get("engine") else {})
    except pm.ConfigError:
        pass


@pytest.mark.parametrize("file", sorted(SAMPLES.iterdir()), ids=lambda file: file.name)
def test_our_samples(file, tmp_path):
    assert pm.import_job(file).task
    for seed in range(10):
        try_mangled(file, seed, tmp_path)


def test_the_reference_files(shared, tmp_path):
    files = sorted((shared / "reference" / "jobs").glob("*/*.*"))
    assert len(files) > 40
    for file in files:
        for seed in range(3):
            try_mangled(file, seed, tmp_path)
