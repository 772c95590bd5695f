"""Makes a failing program smaller for as long as it fails in the same stage."""

import copy
import dataclasses
import re
import time

from support.evaluator.control import Endless
from support.generator.check import Fault, Untraceable, check
from support.generator.program import Assignment


def _set(name, value):
    return lambda program: setattr(program, name, value)


def _forget(names):
    return lambda program: [program.thresholds.pop(name, None) for name in names]


def _return_only(x):
    return lambda program: setattr(program.main, "results", [x])


def _new_data(x):
    return f"data{('whole', *x.type, int(x.name[1:]))}"


def _replace(target, stand_in):
    """By another variable, or with None by new arguments."""

    def edit(program):
        for function in program.main.functions():
            for position, statement in enumerate(function.body):
                if isinstance(statement, Assignment) and target in statement.targets:
                    if stand_in:
                        function.body[position] = Assignment([target], str(stand_in))
                    else:
                        del function.body[position]
                        program.inputs |= {x: _new_data(x) for x in statement.targets}
                    return

    return edit


def _isolate(statement, operands):
    """The statement alone, on new arguments."""

    def edit(program):
        program.main.body, program.main.results = [copy.deepcopy(statement)], list(statement.targets)
        program.inputs = {x: program.inputs.get(x) or _new_data(x) for x in operands}

    return edit


def _inline_aliases(program):
    for function in program.main.functions():
        for alias in [x for x in function.body if isinstance(x, Assignment) and x.used() == {x.text}]:
            function.body.remove(alias)
            old, new = alias.targets[0], dataclasses.replace(alias.targets[0], name=alias.text)
            for inner in function.functions():
                inner.results = [new if x == old else x for x in inner.results]
                for statement in [x for x in inner.body if isinstance(x, Assignment)]:
                    statement.text = re.sub(rf"\b{old}\b", new.name, statement.text)


def _edits(program):
    """Those that would remove the most come first."""
    yield from (_set("thresholds", {}), _set("donated", set()), _set("budget", None))
    names = list(program.thresholds)
    yield from (_forget(names[at : at + 6]) for at in range(0, len(names), 6))
    yield from [_return_only(x) for line in program.main.body for x in getattr(line, "targets", ()) if x.size][:40]
    yield from map(_return_only, program.main.results)
    assignments = [x for function in program.main.functions() for x in function.body if isinstance(x, Assignment)]
    variables = [x for function in program.main.functions() for x in function.parameters]
    variables += [x for statement in assignments for x in statement.targets]
    for statement in assignments:
        if len(operands := [x for x in variables if x.name in statement.used()]) == len(statement.used()) > 0:
            yield _isolate(statement, operands)
    for statement in reversed(assignments):
        yield _replace(target := statement.targets[0], None)
        if not statement.unpacks:
            yield from (_replace(target, x) for x in variables if x.name in statement.used() and x.type == target.type)
    yield from (_forget([name]) for name in program.thresholds)


def shrink(program, fault, seconds=30):
    """Gives the smaller program and its fault."""
    deadline, size = time.process_time() + seconds, lambda each: (len(each.main.lines()), len(repr(each)))
    before = None
    while before != size(program):
        before = size(program)
        for edit in _edits(program):
            edit(candidate := copy.deepcopy(program))
            _inline_aliases(candidate)
            candidate.drop_dead_code()
            if size(candidate) < size(program) and time.process_time() < deadline:
                try:
                    check(candidate)
                except Fault as other:
                    if other.stage == fault.stage:
                        program, fault = candidate, other
                except (Untraceable, Endless):
                    continue
    return program, fault
