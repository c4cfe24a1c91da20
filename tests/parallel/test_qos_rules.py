import pytest

from perfmodel.errors import ConfigError
from perfmodel.parallel import ParallelCommDomain, Qos, RankGenerator


def test_reference_cases(cases):
    for case in cases("qos_auto"):
        grid = RankGenerator(**case["degrees"])
        domains = [
            ParallelCommDomain(
                name, grid.get_ranks(name, name == "ep"), case["degrees"][name], *sent
            )
            for name, sent in case["amounts"].items()
        ]
        qos = Qos.auto(domains, case["dp_overlap"])
        for link, value_of in (("sdma", qos.sdma_qos), ("roce", qos.roce_qos)):
            assert {name: value_of(name) for name in case["amounts"]} == case["expected"][link], (
                case
            )


def test_manual():
    qos = Qos.manual("{TP: low, pp:High,dp-cp:high,ep:high,cp:middle, pos-embd : middle}")
    names = ("tp", "pp", "dp-cp", "ep", "cp", "pos-embd", "embd")
    assert [qos.sdma_qos(name) for name in names] == [2, 6, 6, 6, 4, 4, 4]
    assert [qos.roce_qos(name) for name in names] == [3, 5, 5, 5, 4, 4, 4]
    expected = {"hccl_sdma_qos": 6, "qos_service_level": 5, "qos_traffic_class": 160}
    assert qos.hccl_config("pp") == expected


def test_without_roce():
    qos = Qos.manual("{pp:high}", enable_roce=False)
    assert (qos.roce_qos("pp"), qos.hccl_config("pp")) == (4, {"hccl_sdma_qos": 6})


def test_derived_groups_follow_their_domains():
    qos = Qos.from_priorities({"tp": "high", "dp": "low", "pp": "middle"}, {})
    derived = ("dp-cp", "ep-dp", "mp", "tp-ep-pp", "tp-ep-mp")
    assert [qos.sdma_qos(name) for name in derived] == [2, 2, 4, 4, 6]


def test_idle_domains_keep_the_default():
    idle = [ParallelCommDomain(name, [[0], [1]], 1, 0, 0) for name in ("dp", "pp")]
    assert set(Qos.auto(idle).sdma.values()) == {4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{tp:lwo}", "did you mean 'low'"),
        ("{tpp:low}", "'tpp' is not a group"),
        ("{tp}", "group:priority pairs"),
        ("{tp:low,tp:high}", "two priorities"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(ConfigError, match=message):
        Qos.manual(text)


def test_values_lie_in_0_to_7():
    with pytest.raises(ConfigError, match="from 0 to 7"):
        Qos({"tp": 8})
