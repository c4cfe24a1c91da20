import random
import time

import pytest

from perfmodel.launch.reading import Unknown
from perfmodel.launch.shell import commands


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("N=${N:-4} # it's four\nrun \\\n --n $((N * 2)) > log 2>&1 &", ["run --n 8"]),
        ('A=(--a 1 # why\n"--b 2")\nA+=(--c)\nrun "${A[@]}"', ["run --a 1 --b 2 --c"]),
        ('a="--x"\na="$a 1"\nsrun sh -c "run $a"', ["srun sh -c", "run --x 1"]),
        ('if [ -z "$T" ]; then T=2; else T=3; fi; eval "run $T"', ["run 2"]),
        (
            "if [ -f x ]; then T=1; elif [ -f y ]; then T=2; else T=3; fi; run $T",
            ["run 1", "run 2", "run 3"],
        ),
        ("M=b; case $M in\n a) T=1;;\n c|b|d) T=2;;\n *) T=3;;\nesac; run $T", ["run 2"]),
        ("T=1; [ -f x ] && T=2; run $T", ["run 2", "run 1"]),
        ("#SBATCH -N 2\n#SBATCH --exclusive\nrun", ["sbatch -N 2 --exclusive", "run"]),
        ("it didn't start\nrun --a 1\nit won't", ["it didn't start", "run --a 1", "it won't"]),
    ],
)
def test_commands(script, wanted):
    assert [each.words for each in commands(script)] == [each.split() for each in wanted]


def test_what_is_computed_or_unset_stays_as_written():
    (command,) = commands('n=$(ls | wc -l)\nexport A=1\nc="run $n $TP"\nB=2 eval $c')
    assert command.words == ["run", "$(ls | wc -l)", "$TP"]
    assert [isinstance(word, Unknown) for word in command.words] == [False, True, True]
    assert command.env == {"A": "1", "B": "2"}


def test_here_documents_are_files():
    assert commands("N=2\ncat > a.yaml <<EOF\nn: $N\nEOF\nrun")[-1].files == {"a.yaml": "n: 2\n"}


@pytest.mark.parametrize(
    ("piece", "times"),
    [
        ('a="$a $a x"\n', 5000),
        ("a+=(${a[@]} x)\n", 5000),
        ("step 1 | it's (fine\n", 2_500_000),
        ("a --b\n", 8_000_000),
        ('"${', 80_000),
        ("$(", 100_000),
        ("a='eval $a;eval $a'; eval $a\n", 5000),
    ],
)
def test_any_text_is_quick(piece, times):
    start = time.process_time()
    assert commands("run --a 1\n" + piece * times)[0].words == ["run", "--a", "1"]
    assert time.process_time() - start < 10


def test_no_text_raises():
    pieces = [
        *"\"'`\\$(){}[];&|<>#=\n  ",
        "if ",
        "then ",
        "fi",
        "case x in ",
        "for ",
        "a=",
        "<<E",
        "$((",
        "eval ",
        "\0",
        "! ",
    ]
    choices = random.Random(0).choices
    for _ in range(3000):
        commands("".join(choices(pieces, k=20)))
