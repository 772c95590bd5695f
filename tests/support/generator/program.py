"""A generated program. It prints as Python source that can be read, and run by `Program.function`."""

import math
import re
from dataclasses import dataclass, field

from support.generator import prelude


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple
    dtype: str

    def __repr__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def is_float(self):
        return "float" in self.dtype

    @property
    def is_integer(self):
        return "int" in self.dtype

    @property
    def type(self):
        return self.shape, self.dtype


@dataclass
class Assignment:
    """With `unpacks`, the text gives a list."""

    targets: list
    text: str
    unpacks: bool = False

    def defined(self):
        return {x.name for x in self.targets}

    def used(self):
        return set(re.findall(r"\b[vf]\d+\b", self.text))

    def lines(self):
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.targets)
        return [f"{self.targets if self.unpacks else self.targets[0]} = {self.text}  # {types}"]


@dataclass
class Function:
    name: str
    parameters: list
    body: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def defined(self):
        return {self.name}

    def used(self):
        return {x.name for x in self.results}.union(*[statement.used() for statement in self.body])

    def lines(self):
        inner = [line for statement in self.body for line in statement.lines()] + [f"return {self.results}"]
        return [f"def {self.name}({', '.join(map(str, self.parameters))}):", *[f"    {line}" for line in inner]]

    def functions(self):
        """This one and all inside it."""
        return [self, *[inner for x in self.body if isinstance(x, Function) for inner in x.functions()]]

    def drop_dead_code(self):
        needed, kept = {x.name for x in self.results}, []
        for statement in reversed(self.body):
            if statement.defined() & needed:
                if isinstance(statement, Function):
                    statement.drop_dead_code()
                needed |= statement.used()
                kept.append(statement)
        self.body = kept[::-1]


@dataclass
class Program:
    """`inputs` has the text that makes each parameter. `budget` is a share of the scratch that it would use."""

    main: Function
    inputs: dict
    donated: set
    x64: bool
    budget: float | None
    thresholds: dict

    def __repr__(self):
        settings = dict(x64=self.x64, donated=self.donated_positions(), budget=self.budget, **self.thresholds)
        comments = [f"# {name}: {value}" for name, value in settings.items() if value or name in self.thresholds]
        arguments = [f"    {self.inputs[x]},  # {x}" for x in self.main.parameters]
        return "\n".join([*comments, *self.main.lines(), "arguments = [", *arguments, "]"])

    def drop_dead_code(self):
        self.main.drop_dead_code()
        used = self.main.used()
        self.main.parameters = [x for x in self.inputs if x.name in used]

    def donated_positions(self):
        return tuple(position for position, x in enumerate(self.main.parameters) if x in self.donated)

    def function(self):
        """With its arguments."""
        namespace = dict(vars(prelude))
        exec(repr(self), namespace)
        return namespace[self.main.name], namespace["arguments"]
