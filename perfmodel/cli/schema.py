"""`perfmodel schema`: the JSON Schema of a kind of config."""

from typing import Annotated

from typer import Argument

from perfmodel.cli.output import print_json
from perfmodel.files import Kind


def schema(kind: Annotated[Kind, Argument(case_sensitive=False)]) -> None:
    """Print the JSON Schema of model, system or task files."""
    from perfmodel.report.schemas import json_schema

    print_json(json_schema(kind))
