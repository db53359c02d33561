"""Takes the place of ptxas: turns Triton's PTX into the flat list of instructions that driver/kernel.cpp reads.

Every operand becomes a register. Numbers and labels are registers that never change, and a call is a few moves and a
branch.
"""

import re
from typing import NamedTuple

SPECIAL_REGISTERS = ["%tid.x", "%laneid", "%ctaid.x", "%ntid.x", "%nctaid.x"]

_HEADING = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^;{]*\{")
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):|(?:@(!?)(%?\w+)\s+)?([\w.:]+)([^;]*);)")
_JUMP_TABLE = re.compile(r"([\w$]+):\s*\.branchtargets([^;]*);")
_OPERAND = re.compile(r"\[[^\]]*\]|[^\s,{}()|]+")


class Function(NamedTuple):
    name: str
    is_entry: bool
    results: dict[str, int]  # sizes in bytes, by name
    parameters: dict[str, int]
    body: str


def assemble(ptx: str) -> bytes:
    return Assembler(ptx).image().encode()


def functions_in(ptx: str) -> dict[str, Function]:
    def variables(declarations):
        return {
            name: int(bits) // 8 for bits, name in re.findall(r"\.[bfsu](\d+)[^,]*?([\w$]+)\s*(?:,|$)", declarations)
        }

    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.MULTILINE).partition(".section")[0]
    tables = dict(_JUMP_TABLE.findall(ptx))  # their labels become the operands of the branch
    ptx = re.sub(r"(brx\.idx[^,]*,)\s*([\w$]+)", lambda jump: jump[1] + tables[jump[2]], _JUMP_TABLE.sub("", ptx))
    functions = {}
    for heading in _HEADING.finditer(ptx):
        kind, results, name, parameters = heading.groups("")
        depth = 1
        for brace in re.compile("[{}]").finditer(ptx, heading.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                break
        body = ptx[heading.end() : brace.start()]
        functions[name] = Function(name, kind == "entry", variables(results), variables(parameters), body)
    return functions


class Assembler:
    def __init__(self, ptx: str):
        self.functions = functions_in(ptx)
        (self.entry,) = (function for function in self.functions.values() if function.is_entry)
        self.registers = {name: index for index, name in enumerate(SPECIAL_REGISTERS)}
        for name in self.entry.parameters:
            self.register(self.entry, name)
        self.constants: dict[int, int] = {}
        self.code: list[str] = []
        self.guard = "-1 0"
        for function in sorted(self.functions.values(), key=lambda function: not function.is_entry):
            self.add_function(function)

    def image(self) -> str:
        sizes = self.entry.parameters.values()
        constants = [f"{index} {value}" for index, value in self.constants.items()]
        heading = " ".join(map(str, [self.entry.name, len(self.registers), len(sizes), *sizes]))
        return "\n".join([heading, str(len(constants)), *constants, str(len(self.code)), *self.code, ""])

    def register(self, function: Function, name: str) -> int:
        return self.registers.setdefault(f"{function.name} {name}", len(self.registers))

    def constant(self, value: int) -> int:
        index = self.registers.setdefault(str(value), len(self.registers))
        self.constants[index] = value % 2**64
        return index

    def emit(self, opcode: str, *operands: int) -> None:
        self.code.append(" ".join(map(str, [opcode, self.guard, len(operands), *operands])))

    def add_function(self, function: Function) -> None:
        self.constants[self.register(function, "(start)")] = len(self.code)
        self.declared = {"_", *function.parameters, *function.results, *re.findall(r"([\w$]+):\s", function.body)}
        for label, negation, guard, opcode, rest in _STATEMENT.findall(function.body):
            self.guard = f"{self.register(function, guard)} {int(not negation)}" if guard else "-1 0"
            if label:
                self.constants[self.register(function, label)] = len(self.code)
            elif opcode in (".reg", ".param"):
                self.declared.update(re.findall(r"[\s,](%?\w+)", rest))
            elif opcode.startswith("call"):
                self.add_call(function, rest)
            elif opcode != ".pragma":
                self.add_instruction(function, opcode, rest.strip())

    def add_instruction(self, function: Function, opcode: str, text: str) -> None:
        if opcode.startswith(("ld.param", "st.param")):
            kind = opcode.rpartition(".")[2].replace("f", "b")
            opcode, text = f"cvt.{kind}.{kind}", re.sub(r"\[([\w$]+)(\+0)?\]", r"\1", text)
        elif opcode.startswith("mov") and "{" in text:
            opcode = opcode.replace("mov", "unpack" if text.startswith("{") else "pack")
        elif opcode == "ret" and not function.is_entry:
            return self.emit("bra", self.register(function, "(return)"))
        operands = [index for word in _OPERAND.findall(text) for index in self.operand(function, word)]
        return self.emit("exit" if opcode == "ret" else opcode, *operands)

    def add_call(self, caller: Function, text: str) -> None:
        results, name, arguments = re.fullmatch(
            r"\s*(?:\((.*?)\),)?\s*([\w$]+),\s*\((.*)\)\s*", text, re.DOTALL
        ).groups("")
        if name not in self.functions or self.guard != "-1 0":
            raise NotImplementedError(f"the simulator cannot call {name}")
        callee = self.functions[name]
        for parameter, argument in zip(callee.parameters, _OPERAND.findall(arguments), strict=True):
            self.emit("mov.b64", self.register(callee, parameter), self.register(caller, argument))
        self.emit("mov.b64", self.register(callee, "(return)"), self.constant(len(self.code) + 2))
        self.emit("bra", self.register(callee, "(start)"))
        for target, result in zip(_OPERAND.findall(results), callee.results, strict=True):
            self.emit("mov.b64", self.register(caller, target), self.register(callee, result))

    def operand(self, function: Function, word: str) -> list[int]:
        """Returns an operand's register, or an address's two."""
        if word.startswith("["):
            base, _, offset = word.strip("[]").replace(" ", "").partition("+")
            return [*self.operand(function, base), self.constant(int(offset or "0", 0))]
        if word in self.declared or word.rstrip("0123456789") in self.declared:  # ".reg %r<9>" declares %r0 to %r8
            return [self.register(function, word)]
        if word in SPECIAL_REGISTERS:
            return [self.registers[word]]
        if word == "global_smem":
            return [self.constant(0)]
        if re.fullmatch("0[fFdD][0-9a-fA-F]+", word):
            return [self.constant(int(word[2:], 16))]
        if re.fullmatch(r"-?\d\w*", word):
            return [self.constant(int(word.rstrip("U"), 0))]
        raise NotImplementedError(f"the simulator lacks the operand {word}")
