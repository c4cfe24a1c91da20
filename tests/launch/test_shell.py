"""What is read from a script is what bash runs, or is unknown with a reason."""

import random
import shutil
import subprocess

import pytest

from perfmodel.errors import ConfigError
from perfmodel.launch.reading import Unknown, Unset
from perfmodel.launch.shell import commands, syntax


def runs(script, **options):
    return [x.words for x in commands(script, **options) if "run" in x.words]


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("N=${N:-4} # it's four\nrun \\\n --n $((N * 2)) > log 2>&1 &", ["run --n 8"]),
        ('A=(--a 1 # why\n"--b 2")\nA+=(--c)\nrun "${A[@]}"', ["run --a 1 --b 2 --c"]),
        ('a="--x"\na="$a 1"\nsrun sh -c "run $a"', ["srun sh run --x 1"]),
        ('if [ -z "$T" ]; then T=2; else T=3; fi; eval "run $T"', ["run 2"]),
        (
            "if [ -f x ]; then T=1; elif [ -f y ]; then T=2; else T=3; fi; run $T",
            ["run 1", "run 2", "run 3"],
        ),
        ("M=b; case $M in\n a) T=1;;\n c|b|d) T=2;;\n *) T=3;;\nesac; run $T", ["run 2"]),
        ("T=1; [ -f x ] && T=2; run $T", ["run 1", "run 2"]),
        ("it didn't start\nrun --a 1\nit won't stop", ["run --a 1"]),
        ("a() { T=2; }\nb() { T=8; }\na\nrun $T", ["run 2"]),
        ('go() { local T=$1; run $T "$2"; }\nT=1; go 4 x; run $T', ["run 4 x", "run 1"]),
        ("T=1; (T=2); T=3 | cat; T=4 true; x=$(T=5); T=6 &\nrun $T", ["run 1"]),
        ("A=a; B=b; run $A/$B.py --x=\\\n1", ["run a/b.py --x=1"]),
        ("run --a 1 \\\n `# why` \\\n --b 2 \\ \n --c > log --d", ["run --a 1 --b 2 --c --d"]),
        (': "${T:=4}"; run $T\nexit 0\nrun 5', ["run 4"]),
        ("[ $# -lt 1 ] && exit 1\nT=2\nwhile [ $# -gt 0 ]; do T=$1; done; run $T", ["run 2"]),
        ('T=2\nsource venv/bin/activate\neval "$(conda shell.bash hook)"\nrun $T', ["run 2"]),
        ("Start it so:\n```bash\n$ run --a 1\n```\nand run --a 2 is (wrong", ["run --a 1"]),
        ("export A=1; B=2; bash -c 'run $A ${B:-3}'", ["bash run 1 3"]),
        ("A=1 B=2\nrun $A $B", ["run 1 2"]),
    ],
)
def test_what_is_certain_is_followed(script, wanted):
    assert runs(script) == [line.split() for line in wanted]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("T=$(nproc)", "another program"),
        ("((T *= 2))", "arithmetic"),
        (": $((T++))", "arithmetic"),
        ("let T=T*2", "`let`"),
        ("T=$((T > 1 ? 2 : 4))", "arithmetic"),
        ("read T < file", "`read`"),
        ("source /site/settings.sh", "unread /site/settings.sh"),
        ("export $(cat .env)", "`export`"),
        ('eval "$(make_settings)"', "`eval`"),
        ("for T in 2 4; do :; done", "loop"),
        ("for x in a b; do if [ $x = b ]; then T=8; fi; done", "loop"),
        ("declare -i T=2*4", "computes"),
        ("T=${T%x}", "computes"),
        ("T=<DEGREE>", "placeholder"),
        ("T=${SLURM_NNODES:-1}", "scheduler"),
    ],
)
def test_what_may_have_changed_is_unknown_and_says_why(change, reason):
    ((_, word),) = runs(f"T=1\n{change}\nrun ${{T:-1}}")
    assert isinstance(word, Unknown)
    assert not isinstance(word, Unset)
    assert reason in word.why


def test_a_sourced_file_is_read_where_it_is_found():
    script = 'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n. "$HERE/env.sh"\nrun $T'
    assert runs(script, sourcing={"./env.sh": "T=8"}.get) == [["run", "8"]]


def test_flags_that_a_comment_cuts_off_are_a_doubt():
    ((*kept, rest),) = runs("run --a 1 \\\n # --b 2 \\\n --c 3\n")
    assert (kept, "cuts from the command" in rest.why) == (["run", "--a", "1"], True)


def test_the_environment_and_unset_variables():
    (command,) = commands("export A=1\nC=3\nB=2 env D=4 run $TP")
    assert isinstance(command.words[-1], Unset)
    assert command.env == {"A": "1", "B": "2", "D": "4"}


@pytest.mark.parametrize(
    "script",
    [
        "N=2\ncat > a.yaml <<EOF\n  n: $N\n  m: 1\nEOF\nrun",
        "cat <<'EOF' > a.yaml\n  n: 2\n  m: 1\nEOF\nrun",
        "run $(cat > a.yaml <<'EOF'\n  n: 2\n  m: 1\nEOF\n)",
    ],
)
def test_here_documents_are_files(script):
    command = commands(script)[-1]
    assert (command.words, command.files) == (["run"], {"a.yaml": "  n: 2\n  m: 1\n"})


def test_a_long_log_gives_its_echoed_command():
    log = "[12:00:01] + run --a 1\n" + "step 1 | it's (fine\n" * 200_000
    assert runs(log, is_script=False) == [["run", "--a", "1"]]


@pytest.mark.parametrize(
    "script",
    [
        'a="$a $a $a x"\n' * 2000,
        "f() {" + " f;" * 40 + " }; f",
        "{ " * 3000 + "x" + "; }" * 3000,
    ],
    ids=["doubling", "recursion", "nesting"],
)
def test_a_script_that_expands_is_refused(script):
    with pytest.raises(ConfigError, match="give the"):
        commands(script)


def statement(rng, depth=0):
    a, b = rng.choices("ABC", k=2)
    n = rng.randint(1, 4)
    plain = [
        *(f"{a}={n}", f"{a}=${b}", f'{a}="${{{b}:-{n}}}"', f"{a}=$(( ${{{b}:-1}} * {n} ))"),
        *(f"export {a}={n}", f"unset {a}", f"(({a}++))", f"{a}+={n}", f": ${{{a}:={n}}}"),
        *(f"{a}=$(echo {n})", f"{a}=${{{b}:+{n}}}", f"eval {a}={n}", f"{a}={n} true", f"{a}="),
        f"{a}={n} {b}=5",
        f"{a}={n} f" if depth == 0 else "false",
        "f" if depth == 0 else "true",
    ]
    if depth > 1 or rng.random() < 0.5:
        return rng.choice(plain)
    test = rng.choice(
        [
            *(f'[ -z "${a}" ]', f'[ ! -z "${a}" ]', f"[[ ${a} == {n} ]]", f"[ -n ${a} ]"),
            "[ -d / ]",
            *(f'[ "${{{a}:-0}}" -gt {n} ]', f"[[ -n ${a} && ${b} != {n} ]]", f"(( {a} > {n} ))"),
            *(f'test "${a}" = "${b}"', f"[ ${a} = {n} ]", f"! [ ${a} != {n} ]"),
        ]
    )
    x, y = statement(rng, depth + 1), statement(rng, depth + 1)
    return rng.choice(
        [
            *(f"if {test}; then {x}; else {y}; fi", f"{test} && {{ {x}; }} || {{ {y}; }}"),
            *(f"( {x} )", f"for i in 1 2; do {x}; {y}; done", f"{{ {x}; }} | cat"),
            *(f'case "${a}" in {n}) {x};; *) {y};; esac', f"{{ {x}; }} &\nwait"),
        ]
    )


def random_script(seed):
    rng = random.Random(seed)
    body = "\n".join(statement(rng) for _ in range(6))
    function = f"f() {{ {rng.choice(['local A', ':'])}; {statement(rng, 1)}; }}"
    return f'{function}\n{body}\nrun "a$A" "b$B" "c$C"\n'


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_random_scripts_agree_with_bash(seeds=range(60)):
    scripts = [random_script(seed) for seed in seeds]
    program = 'run() { echo "$@"; }\n' + "".join(f"(\n{script})\n" for script in scripts)
    done = subprocess.run(["bash"], input=program, capture_output=True, text=True, env={})
    known = 0
    for script, line in zip(scripts, done.stdout.splitlines(), strict=True):
        ways = runs(script)
        pairs = (zip(way[1:], line.split(), strict=True) for way in ways)
        agrees = any(all(isinstance(x, Unknown) or x == y for x, y in way) for way in pairs)
        assert agrees, (script, line, ways)
        known += sum(not isinstance(word, Unknown) for word in ways[0][1:])
    assert known > len(scripts)


def test_a_tree_keeps_its_text_after_the_time_for_parsing_is_up(monkeypatch):
    tree = syntax.syntax_tree("run --tp 8")
    monkeypatch.setattr(syntax.time, "process_time", lambda: float("inf"))
    assert syntax.text_of(tree).strip() == "run --tp 8"
