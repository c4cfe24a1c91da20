"""Run one checker over its jobs, in the framework's own environment, where perfmodel is not.

A checker has `check(given)`. It hands a job to the framework's parser and validators, lets what
they raise pass, and returns a dict of what they understood.
"""

import importlib
import io
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any


def reply(check: Callable[[Any], dict[str, Any]], given: Any) -> dict[str, Any]:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            return {"parsed": check(given)}
    except SystemExit:  # a parser prints its reason, and exits
        return {"refused": " ".join(printed.getvalue().splitlines()[-1:])}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"refused": f"{Path(place.filename).name}:{place.lineno}: {error!r:.300}"}


if __name__ == "__main__":
    checker, asked, replied = sys.argv[1:]
    check = importlib.import_module(checker).check
    replies = [reply(check, given) for given in json.loads(Path(asked).read_text())]
    Path(replied).write_text(json.dumps(replies, default=str))
