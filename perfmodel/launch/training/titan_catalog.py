"""The models and recipes that torchtitan ships, from data/frameworks/torchtitan.toml."""

from typing import Any, NamedTuple

from perfmodel.files import read_data
from perfmodel.models.structure import Model
from perfmodel.parallel.stages import total_layers


class Flavor(NamedTuple):
    family: str
    name: str
    layers: int
    hidden: int
    vocab: int
    longest: int  # context, in tokens
    preset: str = ""  # ours, where the two names together do not find it


def flavors() -> list[Flavor]:
    return [Flavor(**row) for row in read_data("frameworks/torchtitan.toml")["flavors"]]


def flavor_named(family: str, name: object) -> Flavor | None:
    return next((x for x in flavors() if (x.family, x.name) == (family, name)), None)


def flavor_of(model: Model) -> Flavor | None:
    """Return the flavor that has a model's depth, width and vocabulary."""
    shape = (
        total_layers(model.deployed),
        model.main_layers[-1].inputs,
        model.main_layers[-1].outputs,
    )
    return next((x for x in flavors() if (x.layers, x.hidden, x.vocab) == shape), None)


def model_name(family: str, name: str) -> str:
    flavor = flavor_named(family, name)
    return flavor.preset if flavor and flavor.preset else f"{family} {name}"


def stock_recipe(module: str, function: str) -> dict[str, Any] | None:
    """Return the settings of a recipe that ships with it, by their dotted names."""
    recipes: dict[str, dict[str, Any]] = read_data("frameworks/torchtitan.toml")["recipes"]
    return recipes.get(f"{module}.{function}")
