"""Writes the fuzzer's first bodies and its dictionary: seeds.py CORPUS DICTIONARY."""

import re
import sys
from pathlib import Path

import torch

HEAD = "crosslane.body 1\nslice $0 [2, ?]\narg $1 []\n"

OPERANDS = {
    "Tensor": ["$0", "1.5", 'tensor(float32, [1], "0000803f")', 'tensor(bool, [2, 0], "")'],
    "int": ["1", "add(size($0, 1), div(7, mul(2, -1)))"],
    "number": ["-2", "1e-3", "complex(0.5, nan)", "True", "size($0, 0)"],
    "float": ["0.5", "-inf"],
    "bool": ["False", "True"],
    "str": ['"a\\"b"'],
    "Device": ["device", '"cuda:1"'],
    "ScalarType": ["bfloat16"],
    "Layout": ["0"],
    "MemoryFormat": ["1"],
}

STRUCTURE = """\
under autocast("cpu", bfloat16)
%0, %1 = map 2 ($0, $1) {
  slice $0 [?]
  arg $1 []
  %0 = no_grad autocast("cuda", None) aten::dropout($0, 0.5, True)
  %1 = map None (%0) { slice $0 [] return ($0) }
  return (%0, %1)
}
return (%1, $1)
"""


def operand(kind, variant):
    if isinstance(kind, torch.OptionalType):
        return "None" if variant % 2 else operand(kind.getElementType(), variant // 2)
    if isinstance(kind, torch.ListType):
        return f"[{', '.join(operand(kind.getElementType(), variant + i) for i in range(2))}]"
    choices = OPERANDS.get(str(kind), ["None"])
    return choices[variant % len(choices)]


def ops_of_every_argument_type():
    """A few ops that between them have each type of argument, with each kind of default."""
    chosen = {}
    for schema in torch._C._jit_get_all_schemas():
        name = ".".join(filter(None, [schema.name, schema.overload_name]))
        if torch._C._dispatch_has_kernel(name):
            for argument in schema.arguments:
                key = repr(argument.real_type), argument.N, type(argument.default_value)
                chosen.setdefault(key, (name, schema.arguments))
    return dict(chosen.values())


def main(corpus, dictionary):
    ops = ops_of_every_argument_type()
    bodies = [HEAD + STRUCTURE]
    for name, arguments in ops.items():
        required = [argument for argument in arguments if not argument.has_default_value()]
        for variant, given in enumerate([arguments, arguments, arguments, required]):
            operands = ", ".join(operand(argument.real_type, variant) for argument in given)
            bodies.append(f"{HEAD}%0 = {name}({operands})\nreturn (%0)\n")
    corpus.mkdir(parents=True, exist_ok=True)
    for index, body in enumerate(bodies):
        (corpus / f"seed-{index}").write_text(body)

    dtypes = [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
    extremes = [str(2**63 - 1), str(-(2**63)), str(2**64), "1e999", "5e-324", "meta", "xla"]
    words = {*re.findall(r"[a-zA-Z][\w:.]+", "".join(bodies)), *dtypes, *extremes}
    dictionary.write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
