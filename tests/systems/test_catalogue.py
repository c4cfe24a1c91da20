import csv

import pytest

import perfmodel as pm
from perfmodel.errors import ConfigError
from perfmodel.systems.accelerators import Accelerator, catalogue

SPELLINGS = {
    "NVIDIA H100 80GB HBM3": "h100-sxm",
    "nvidia geforce rtx 4090": "rtx-4090",
    "RTX 4090": "rtx-4090",
    "rtx4090": "rtx-4090",
    "Tesla V100-SXM3-32GB": "v100-sxm-32gb",
    "NVIDIA A10G": "a10g",
    "Gaudi 3": "gaudi3",
    "TPU v6 lite": "tpu-v6e",
    "TPU7x": "tpu-v7",
}


def rows(shared, name):
    with (shared / "field/kernels" / name).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("spelling", "name"), SPELLINGS.items())
def test_a_gpu_is_named_as_people_and_drivers_write_it(spelling, name):
    for system in (
        spelling,
        *({"gpu": x, "num_devices": 1} for x in (spelling, {"base": spelling})),
    ):
        assert pm.load_system(system).gpu == Accelerator(base=name)


def test_no_two_gpus_share_a_name():
    for name, sheet in catalogue().items():
        for alias in (name, *sheet.get("device_name", name).split(";")):
            assert Accelerator(base=alias).name == name


def test_a_sweep_takes_drivers_names():
    over = {"system.gpu": ["NVIDIA H200", "h200-sxm"]}
    first, second = pm.sweep("llama3-8b", "h100-8", {"global_batch": 8}, over=over)["step_time_s"]
    assert first == second


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("tpu-v6", "tpu-v6e"),
        ("NVIDIA GeForce RTX 4080", "rtx-4090"),
        ("4090", "rtx-4090"),
        ("NVIDIA A100", "a100-"),
    ],
)
def test_an_unknown_gpu_gets_a_way_out(name, hint):
    with pytest.raises(ConfigError, match=hint):
        pm.load_system({"gpu": name, "num_devices": 1})
    if name in ("4090", "NVIDIA A100"):  # as a whole system, it means the usual part
        assert hint in pm.load_system(name).gpu.name
        return
    with pytest.raises(ConfigError, match=hint):
        pm.load_system(name)


def test_rtx_blackwell_takes_nothing_from_the_data_centre_part():
    assert "blackwell" not in Accelerator(base="rtx-5090").curve_keys
    system = {"gpu": "rtx-pro-6000", "num_devices": 8}
    result = pm.simulate("mixtral-8x7b", system, {"global_batch": 8, "ep": 8})
    assert result.details.task.dispatcher == "nccl"


def test_the_catalogue_agrees_with_the_published_tables(shared):
    for row in rows(shared, "gpus.csv"):
        inline, listed = Accelerator.model_validate(row), Accelerator(base=row["gpu"])
        for key, value in listed:
            if key == "hbm_gib":  # the tables have nvidia-smi's total, and a job gets CUDA's
                assert 0 <= inline.hbm_gib - value < 0.7, row["gpu"]
                continue
            assert isinstance(value, str) or getattr(inline, key) == value, (row["gpu"], key)
        assert Accelerator.model_validate({**row, "gpu": "new"}).base is None
    for row in rows(shared, "host_links.csv"):
        if sheet := catalogue().get(row["gpu"]):
            rate = row["gbytes_per_s_one_way"]
            assert sheet["host_gbytes_per_s"] == int(rate) if rate else "unknown" in sheet["source"]
