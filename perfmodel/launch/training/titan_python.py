"""Work out what a torchtitan recipe returns, without running it.

A recipe is a Python function that builds a tree of configs. This follows its syntax tree through
constants, arithmetic, assignments and calls of the file's other functions. A call of an imported
class is recorded as a `Built` node. A value that cannot be followed is `Unknown`, and a statement
that could have changed any value makes the recipe `Unreadable`.
"""

import ast
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from perfmodel.launch.reading import Unknown
from perfmodel.launch.training.titan_catalog import flavor_named, stock_recipe

Scope = dict[str, Any]

MODEL_BUILDERS = ("build_model_config", "model_registry")
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else None,
}
_LARGEST = 2**63
_MOST_STEPS = 20_000  # of one recipe; functions that call each other might never end


class Unreadable(Exception):
    """Its message ends the sentence "the recipe ..."."""


class NoRecipe(Unreadable):
    """A function returns something else, as a helper does."""


class Symbol(str):
    """The full name of something that the file imports."""


@dataclass(eq=False)
class Built:
    """An instance of an imported class, with the fields that the recipe gave it."""

    maker: str = "Config"
    fields: dict[str, Any] = field(default_factory=dict)

    def part(self, name: str) -> Any:
        """Return a field that is about to be changed; one that was left out has its defaults."""
        return self.fields.setdefault(name, Built())


def short_name(maker: str) -> str:
    return maker.removesuffix(".Config").rpartition(".")[2]


def from_settings(settings: Mapping[str, Any]) -> Built:
    """Return the config that has these dotted settings."""
    config = Built("Trainer.Config")
    for name, value in deepcopy(settings).items():
        *path, last = name.split(".")
        node = config
        for step in path:
            node = node.part(step)
        node.fields[last] = value
    return config


class Recipes:
    """One file of recipes. `package` stands for the dot of a relative import."""

    def __init__(self, text: str, package: str) -> None:
        self.package, self.steps = package, 0
        self.names: Scope = {}
        try:
            self._run(ast.parse(text).body, self.names)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise Unreadable("is not valid Python") from None

    @property
    def functions(self) -> list[str]:
        return [name for name, x in self.names.items() if isinstance(x, ast.FunctionDef)]

    def config(self, function: str) -> Built:
        if function not in self.functions:
            raise Unreadable("is not in its file")
        if len((spec := self.names[function].args).args) > len(spec.defaults):
            raise NoRecipe("takes arguments")
        self.steps = 0
        try:
            config = self._call_function(self.names[function], [], {})
        except RecursionError:
            raise Unreadable("calls itself") from None
        if not (isinstance(config, Built) and config.maker.endswith("Trainer.Config")):
            raise NoRecipe("does not plainly return a Trainer.Config")
        return config

    def _run(self, body: Iterable[ast.stmt], scope: Scope) -> Any:
        """Follow statements up to a `return`, and give its value."""
        for statement in body:
            match statement:
                case ast.Return(value=ast.expr() as value):
                    return self._value(value, scope)
                case ast.Assign(targets=targets, value=value):
                    result = self._value(value, scope)
                    for target in targets:
                        self._assign(target, result, scope)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, self._value(value, scope), scope)
                case ast.FunctionDef(name=name, decorator_list=[]):
                    scope[name] = statement
                case ast.Import(names=aliases):
                    scope |= {x.asname: Symbol(x.name) for x in aliases if x.asname}
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    source = ".".join(filter(None, (self.package if level else "", module)))
                    scope |= {x.asname or x.name: Symbol(f"{source}.{x.name}") for x in aliases}
                case ast.Expr(value=ast.Call(func=ast.Name(id=name)) as call) if (
                    name in self.functions
                ):
                    self._value(call, scope)
                case ast.Assert() | ast.ClassDef() | ast.FunctionDef():
                    pass
                case _:
                    self._forget(statement, scope)
        return None

    def _forget(self, statement: ast.stmt, scope: Scope) -> None:
        """Make unknown whatever a branch, a loop or a bare call may change."""
        for node in ast.walk(statement):
            changed: list[ast.expr] = []
            if isinstance(node, ast.Return):
                raise Unreadable(f"may return at line {node.lineno}")
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
                changed = [] if isinstance(node.ctx, ast.Load) else [node]
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                handed = [*call.args, *(keyword.value for keyword in call.keywords)]
                is_print = isinstance(call.func, ast.Name) and call.func.id == "print"
                if not is_print and any(isinstance(self._value(x, scope), Built) for x in handed):
                    raise Unreadable(f"hands its config to other code at line {node.lineno}")
                if isinstance(call.func, ast.Attribute):  # such as a list's `append`
                    changed = (
                        [call.func.value] if isinstance(call.func.value, ast.Attribute) else []
                    )
            for target in changed:
                self._assign(target, _unknown(target), scope)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                scope[name] = value
            case ast.Attribute(value=owner, attr=name):
                if isinstance(node := self._owner(owner, scope), Built):
                    node.fields[name] = value
                elif scope is not self.names and not isinstance(node, Symbol):
                    raise Unreadable(f"changes something unknown at line {target.lineno}")
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._assign(part, _unknown(part), scope)
            case ast.Subscript(value=ast.Attribute() as whole):
                self._assign(whole, _unknown(target), scope)

    def _owner(self, node: ast.expr, scope: Scope) -> Any:
        if not isinstance(node, ast.Attribute):
            return self._value(node, scope)
        parent = self._owner(node.value, scope)
        return parent.part(node.attr) if isinstance(parent, Built) else parent

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise Unreadable("is too long to follow")
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return scope.get(name, self.names.get(name, _unknown(node)))
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                return [self._value(item, scope) for item in items]
            case ast.Attribute(value=owner, attr=name):
                parent = self._value(owner, scope)
                if isinstance(parent, Symbol):
                    return Symbol(f"{parent}.{name}")
                if isinstance(parent, Built) and name in parent.fields:
                    return parent.fields[name]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as number)):
                return -number
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                sides = self._value(left, scope), self._value(right, scope)
                if all(isinstance(x, int) and abs(x) < _LARGEST for x in sides):
                    with suppress(ZeroDivisionError):
                        return _ARITHMETIC[type(op)](*sides) or _unknown(node)
            case ast.Subscript(value=ast.Attribute() | ast.Name() as whole, slice=ast.Constant()):
                items = self._value(whole, scope)
                if isinstance(items, list) and len(items) == 1:
                    return items[0]
            case ast.Call():
                return self._call(node, scope)
        return _unknown(node)

    def _call(self, call: ast.Call, scope: Scope) -> Any:
        function = self._value(call.func, scope)
        if any(isinstance(x, ast.Starred) for x in call.args) or any(
            keyword.arg is None for keyword in call.keywords
        ):
            return _unknown(call)
        args = [self._value(x, scope) for x in call.args]
        keywords = {str(x.arg): self._value(x.value, scope) for x in call.keywords}
        if isinstance(function, ast.FunctionDef):
            return self._call_function(function, args, keywords)
        return _made(function, args, keywords) if isinstance(function, Symbol) else _unknown(call)

    def _call_function(self, function: ast.FunctionDef, args: list[Any], keywords: Scope) -> Any:
        spec = function.args
        positional = [*spec.posonlyargs, *spec.args]
        defaults = [
            *zip(reversed(positional), reversed(spec.defaults), strict=False),
            *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
        ]
        scope: Scope = {x.arg: _unknown(x) for x in (*positional, *spec.kwonlyargs)}
        scope |= {x.arg: self._value(default, {}) for x, default in defaults if default}
        scope |= {x.arg: value for x, value in zip(positional, args, strict=False)}
        return self._run(function.body, scope | keywords)


def _made(maker: Symbol, args: list[Any], keywords: Scope) -> Any:
    """Return what an imported function gives."""
    module, _, name = maker.rpartition(".")
    first = args[0] if args else None
    if name == "cast" and len(args) == 2:
        return args[1]
    if isinstance(first, Built) and name in ("replace", "deepcopy"):
        copied = deepcopy(first.fields) if name == "deepcopy" else first.fields
        return Built(first.maker, copied | keywords)
    if isinstance(first, Built) and name in ("apply_transforms", "transform_model_config_"):
        model = first.part("model") if name == "apply_transforms" else first
        added = args[1] if len(args) > 1 else keywords.get("transforms")
        if not (isinstance(model, Built) and isinstance(added, list)):
            raise Unreadable("applies transforms that it computes")
        model.fields["transforms"] = [model.fields.get("transforms", []), added]
        return first
    if settings := stock_recipe(module, name):
        return _at_length(settings, first or keywords.get("seq_len"))
    if name in MODEL_BUILDERS:
        family = module.removesuffix(".flavors").rpartition(".")[2]
        fields = {"name": family, "flavor": first, **keywords}
        flavor = flavor_named(family, fields["flavor"])
        longest = flavor.longest if flavor else Unknown("the model's longest context")
        fields["max_context_length"] = fields.pop("seq_len", None) or longest
        return Built(maker, fields)
    if name[0].isupper() or name == "default_adamw":
        return Built(maker, keywords)
    return Unknown.because(f"what {name} returns", "only running the recipe would tell")


def _at_length(settings: Mapping[str, Any], length: Any) -> Built:
    """Return a stock recipe for another length. It keeps its samples in each micro-batch."""
    usual, tokens = "training.max_context_length", "training.num_tokens_per_microbatch_per_dp_rank"
    if length is None or usual not in settings:
        return from_settings(settings)
    total = settings[tokens] // settings[usual] * length if isinstance(length, int) else length
    lengths = {usual: length, "model.max_context_length": length, tokens: total}
    return from_settings({**settings, **lengths})


def _unknown(node: ast.expr | ast.arg) -> Unknown:
    return Unknown.because(f"set at line {node.lineno} of the recipe", "only running it would tell")
