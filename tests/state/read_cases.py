"""Each way to read a setting. A case returns a function that reads it, and one that changes it."""

import abc
import argparse
import array
import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import importlib
import logging
import operator
import os
import threading
import types
import typing
import weakref

import numpy as np
import torch
from torch import nn

import functrace as ft

CASES = {}
RATE = 1


def case(build):
    CASES[build.__name__] = build


class Box:
    def __init__(self, rate=1):
        self.rate = rate


def setter(owner, name="rate"):
    return functools.partial(setattr, owner, name)


def through(method, body):
    """An object whose class has `body` for a special method."""
    return type("Special", (Box,), {method: body})()


@case
def special_methods():
    sized = through("__len__", lambda self: self.rate)
    listed = through("__iter__", lambda self: iter([self.rate]))
    added = through("__radd__", lambda self, other: self.rate + other)
    return lambda: len(sized) + sum(listed) + (0 + added), lambda k: setattr(
        [sized, listed, added][k % 3], "rate", k
    )


@case
def a_special_method_that_is_added():
    kind = type("Flag", (), {})
    flag = kind()
    return lambda: 5 if flag else 7, lambda k: setattr(kind, "__bool__", lambda self: k % 2 == 0)


@case
def a_context_manager():
    box = Box()

    @contextlib.contextmanager
    def scaled():
        yield box.rate

    def read():
        with scaled() as rate:
            return rate

    return read, setter(box)


@case
def a_descriptor():
    class Doubled:
        def __get__(self, instance, owner):
            return 2 * instance._value

    holder = type("Holder", (), {"rate": Doubled()})()
    holder._value = 1
    return lambda: holder.rate, setter(holder, "_value")


@case
def a_weak_proxy():
    box = Box()
    proxy = weakref.proxy(box)
    return lambda: proxy.rate, setter(box)


@case
def a_weak_reference():
    box = Box()
    reference = weakref.ref(box)
    return lambda: reference().rate, setter(box)


@case
def an_attribute_that_did_not_exist():
    box = Box()
    return lambda: sum(getattr(x, "extra", 0) for x in [box]), setter(box, "extra")


@case
def one_attribute_in_the_place_of_another():
    boxes = [Box() for _ in range(100)]

    def change(k):
        vars(boxes[50])["rate" if k % 2 else "other"] = vars(boxes[50]).popitem()[1]

    return lambda: sum(hasattr(box, "rate") for box in boxes), change


@case
def a_computed_name():
    box, part = Box(), "ra"
    return lambda: getattr(box, part + "te"), setter(box)


@case
def a_computed_name_on_a_local_variable():
    boxes = [Box()]

    def read():
        for box in boxes:
            for name in ("rate",):
                return getattr(box, name)

    return read, setter(boxes[0])


@case
def a_computed_name_on_the_result_of_a_call():
    box, part = Box(), "ra"
    find = lambda: box
    return lambda: getattr(find(), f"{part}te"), setter(box)


@case
def attrgetter():
    outer = Box(Box())
    return lambda: operator.attrgetter("rate.rate")(outer), setter(outer.rate)


@case
def a_copy():
    box = Box()
    return lambda: copy.copy(box).rate + copy.deepcopy(box).rate, setter(box)


@case
def asdict():
    settings = dataclasses.make_dataclass("Settings", ["rate"], slots=True)(1)
    return lambda: sum(dataclasses.asdict(settings).values()), setter(settings)


@case
def a_parsed_argument():
    arguments = argparse.Namespace(rate=1)
    return lambda: sum(vars(arguments).values()), setter(arguments)


@case
def an_enum_member():
    level = enum.Enum("Level", "LOW").LOW
    level.rate = 1
    return lambda: level.rate, setter(level)


@case
def globals_by_name():
    return lambda: globals()["RA" + "TE".upper()], functools.partial(globals().__setitem__, "RATE")


@case
def a_mutable_default():
    def read(rates=[1], *, more={"k": 1}):  # noqa: B006
        return rates[0] + more["k"]

    return (
        read,
        lambda k: (
            read.__defaults__[0].__setitem__(0, k) if k % 2 else read.__kwdefaults__["more"].update(k=k)
        ),
    )


@case
def a_keyword_default():
    def read(*, rate=1):
        return rate

    return read, lambda k: read.__kwdefaults__.update(rate=k)


@case
def a_partial():
    box = Box()
    return functools.partial(lambda box, k: box.rate * k, box, k=2), setter(box)


@case
def the_keywords_of_a_partial():
    read = functools.partial(lambda k: k, k=2)
    return read, lambda k: read.keywords.update(k=k)


@case
def an_object_from_an_lru_cache():
    settings = functools.cache(Box)
    settings()
    return lambda: settings().rate, lambda k: setattr(settings(), "rate", k)


@case
def a_cleared_lru_cache():
    box = Box()
    rate = functools.lru_cache(4)(lambda: box.rate * 1.5)
    rate()
    return lambda: rate(), lambda k: (setattr(box, "rate", k), rate.cache_clear())


@case
def a_context_variable():
    variable = contextvars.ContextVar("rate", default=1)
    return variable.get, variable.set


@case
def the_environment():
    return lambda: int(os.environ.get("A_RATE", 1)), lambda k: os.environ.update(A_RATE=str(k))


@case
def a_log_level():
    logger = logging.getLogger("a test")
    return lambda: sum(logger.isEnabledFor(level) for level in (2, 3, 4)), logger.setLevel


@case
def buffers():
    raw, numbers = bytearray([1]), array.array("i", [1])
    return lambda: raw[0] + numbers[0], lambda k: [raw, numbers][k % 2].__setitem__(0, k)


@case
def the_order_of_a_dict():
    rates = collections.OrderedDict(a=1, b=2)
    return lambda: next(iter(rates.values())), lambda k: rates.move_to_end(next(iter(rates)))


@case
def the_end_of_a_long_list():
    rates = [1] * 10_000
    return lambda: sum(rates), functools.partial(rates.__setitem__, -1)


@case
def the_end_of_a_long_array():
    rates = np.ones(10_000)
    return lambda: float(rates.sum()), functools.partial(rates.__setitem__, -1)


@case
def the_end_of_a_long_chain():
    first = last = Box()
    for _ in range(25_000):
        last.next = Box()
        last = last.next

    def read():
        box = first
        while hasattr(box, "next"):
            box = box.next
        return box.rate

    return read, setter(last)


@case
def a_swap_that_is_undone():
    holder, other = Box(Box()), Box()

    def read():
        kept, holder.rate = holder.rate, other
        rate = holder.rate.rate
        holder.rate = kept
        return rate

    return read, setter(other)


@case
def an_equal_list_that_then_changes():
    boxes = [Box([1]) for _ in range(100)]

    def change(k):
        boxes[50].rate.append(k)
        boxes[60].rate = [1]
        boxes[50], boxes[60] = boxes[60], boxes[50]

    return lambda: sum(sum(box.rate) for box in boxes), change


@case
def an_assignment_that_python_has_specialized():
    boxes = [Box() for _ in range(100)]

    def assign(box, k):
        box.rate = k

    for box in boxes * 10:
        assign(box, 1)
    return lambda: sum(box.rate for box in boxes), functools.partial(assign, boxes[50])


@case
def a_new_class():
    box = Box()
    kinds = [type("Kind", (Box,), {"power": k}) for k in range(5)]
    box.__class__ = kinds[1]
    return lambda: box.power, lambda k: setattr(box, "__class__", kinds[k])


@case
def an_attribute_of_a_function():
    rate = lambda: None
    return lambda: getattr(rate, "value", 1), setter(rate, "value")


@case
def requires_grad_of_the_hundredth_tensor():
    weights = [torch.ones(1) for _ in range(120)]
    return lambda: sum(w.requires_grad for w in weights), lambda k: weights[100 + k].requires_grad_()


@case
def a_scheduler():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda: scheduler.get_last_lr()[0], lambda k: (optimizer.step(), scheduler.step())


@case
def a_function_of_torch_that_is_replaced():
    space = torch.nn.functional
    return lambda: space.a_rate() if hasattr(space, "a_rate") else 1, lambda k: setattr(
        space, "a_rate", lambda: k
    )


@case
def a_custom_rule():
    box = Box()
    scaled = ft.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, ct: (ct * box.rate,))
    return lambda: ft.grad(lambda x: scaled(x))(torch.ones(())), setter(box)


@case
def a_format_field():
    first, second, template = Box(), types.SimpleNamespace(size=1), "{box.size}"
    read = lambda: int("{0.rate}".format(first) + template.format(box=second))  # noqa: UP030, UP032
    return read, lambda k: setattr(first, "rate", k) if k % 2 else setattr(second, "size", k)


@case
def a_namespace_as_text():
    inner = types.SimpleNamespace(rate=1)
    outer = types.SimpleNamespace(inner=inner)
    return lambda: sum(f"{outer}".encode()), setter(inner)


@case
def a_class_pattern():
    kind = dataclasses.make_dataclass("Pair", ["first", "second"])
    pair = kind(1, 1)

    def read():
        match pair:
            case kind(a, second=b):
                return a + b

    return read, lambda k: setattr(pair, "first" if k % 2 else "second", k)


@case
def a_class_body():
    box = Box()

    def read():
        class Local:
            kept = box
            value = kept.rate

        return Local.value

    return read, setter(box)


@case
def executed_source():
    box = Box()

    def read():
        exec("found = given.rate", scope := {"given": box})
        return scope["found"]

    return read, setter(box)


@case
def the_value_of_an_enum_member():
    size = enum.Enum("Size", {"SMALL": {"rate": 1}})
    return lambda: size["SMALL"].value["rate"], lambda k: size.SMALL.value.update(rate=k)


@case
def attributes_that_c_computes():
    error, number = ValueError(1), ctypes.c_double(1)
    change = lambda k: setattr(error, "args", (k,)) if k % 2 else setattr(number, "value", k)
    return lambda: error.args[0] + sum(x.value for x in [number]), change


@case
def an_attribute_of_an_ordered_dict():
    table = collections.OrderedDict()
    table.rate = 1
    return lambda: table.rate, setter(table)


@case
def the_variables_of_a_class():
    kinds = [type("Kind", (), {"rate": 1})]
    return lambda: sum(vars(kind)["rate"] for kind in kinds), setter(kinds[0])


@case
def a_lookup_that_skips_the_class():
    boxes, name = [Box()], "rate"
    return lambda: sum(object.__getattribute__(box, name) for box in boxes), setter(boxes[0])


@case
def an_event():
    event = threading.Event()
    return lambda: 1 + event.is_set(), lambda k: event.clear() if k % 2 else event.set()


@case
def a_record_of_an_array():
    table = np.ones(2, [("rate", "f4")])
    record = table[0]
    return lambda: float(record["rate"]), table["rate"].fill


@case
def a_member_of_a_protocol():
    @typing.runtime_checkable
    class Sized(typing.Protocol):
        size: int

    box = Box()
    return lambda: 1 + isinstance(box, Sized), setter(box, "size")


@case
def a_virtual_subclass():
    interface = type("Interface", (abc.ABC,), {"__module__": __name__})
    return lambda: 1 + issubclass(Box, interface), lambda k: interface.register(Box)


@case
def a_module_that_is_imported_by_name():
    return lambda: importlib.import_module(__name__).RATE, functools.partial(globals().__setitem__, "RATE")


@case
def the_subclasses_of_a_class():
    base, plugins = type("Base", (), {}), []
    return lambda: len(base.__subclasses__()), lambda k: plugins.append(type("Plugin", (base,), {}))


@case
def the_subclasses_of_a_class_in_a_list():
    bases, plugins = [type("Base", (), {})], []
    count = lambda: sum(len(base.__subclasses__()) for base in bases)
    return count, lambda k: plugins.append(type("Plugin", (bases[0],), {}))


@case
def the_version_of_a_tensor():
    weight = torch.ones(1)
    return lambda: weight._version, weight.fill_


@case
def a_flag_of_torch():
    flags = torch.backends.cudnn
    return lambda: 1 + flags.benchmark, lambda k: setattr(flags, "benchmark", k == 3)
