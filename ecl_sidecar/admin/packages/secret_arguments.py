"""Giving a server a secret as an argument, and keeping it out of every command line.

Any account can read a process's command line, whatever namespace it is in. So the command keeps
`${VAR}`, and a prelude inside Node or Python fills in the interpreter's own copy of the arguments.
The prelude also refuses to start a child with the secret. No other kind of program has such a copy.
"""

import os
import re
from collections.abc import Sequence

from ecl_sidecar.claim.headers import REFERENCE
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_REFUSAL = "A secret may not go on a command line, which any account can read."
_PASSWORD = r":\/\/[^\/:@]*:([^\/]{8,})@"
_NODE = rf"""
const Module = require("module"), children = require("child_process");
const names = process.argv.splice(1, 1)[0].split(",");
const secrets = names.flatMap(n => [process.env[n], /{_PASSWORD}/.exec(process.env[n])?.[1]]);
process.argv = process.argv.map(word => word.replace(
  /\$\{{(\w+)\}}/g, (all, name) => names.includes(name) ? process.env[name] : all));
const guard = (owner, name, words) => {{
  const real = owner[name];
  if (real) owner[name] = function (...given) {{
    const line = words(given).flat().join(" ");
    if (secrets.some(each => each && line.includes(each))) throw new Error("{_REFUSAL}");
    return real.apply(this, given);
  }};
}};
guard(children.ChildProcess.prototype, "spawn", given => given[0].args);
for (const name of ["spawnSync", "execSync", "execFileSync"]) guard(children, name, all => all);
guard(process, "execve", all => all);
const title = process.title;
delete process.title;  // its setter would write to the command line
process.title = title;
Module.syncBuiltinESMExports();
process.execArgv.splice(process.execArgv.indexOf("-e"), 2);
for (const name of ["require", "module", "exports", "__dirname", "__filename"]) delete global[name];
process.nextTick(Module.runMain);
"""
_PYTHON = rf"""
import sys
searches_here = sys.path[0] == "" and not sys.path.pop(0)
import os, re, runpy
values = {{name: os.environ[name] for name in sys.argv[1].split(",")}}
secrets = [*values.values(), *re.findall(r"{_PASSWORD}", " ".join(values.values()))]
sys.argv = [re.sub(r"\$\{{(\w+)\}}", lambda m: values.get(m[1], m[0]), e) for e in sys.argv[2:]]
def guard(event, given):
    at = {{"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}}.get(event)
    if at is not None:
        words = given[at] if isinstance(given[at], (list, tuple)) else [given[at]]
        if any(each in " ".join(map(os.fsdecode, words)) for each in secrets):
            raise PermissionError("{_REFUSAL}")
sys.addaudithook(guard)
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[:0] = [os.path.dirname(os.path.realpath(sys.argv[0]))] * searches_here
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
_INTERPRETERS = {
    r"node(js)?": (r"--(?!eval|print)[\w-]+=.*|--(no|enable|experimental)-.*", ("-e", _NODE, "--")),
    r"python[\d.]*": (r"-[BEIOPSsu]+|-[WX].+", ("-c", _PYTHON)),
}
"""Each with the options of its own that may come before the script, and its prelude."""


def secrets_in(words: Sequence[str], secrets: Sequence[str]) -> list[str]:
    return [name for name in secrets if name in REFERENCE.findall(" ".join(words))]


def with_prelude(command: Sequence[str], secrets: Sequence[str], look: bool) -> tuple[str, ...]:
    """What to start in place of the command, or nothing if that takes no secret as an argument.

    With `look`, the program may be a script that names its interpreter.
    """
    if not (names := secrets_in(command, secrets)):
        return ()
    words = [*(_interpreter_of(command[0]) if look else ()), *command]
    for pattern, (option, prelude) in _INTERPRETERS.items():
        if re.fullmatch(pattern, os.path.basename(words[0])):
            at = next((n for n, e in enumerate(words) if n and not re.fullmatch(option, e)), 0)
            runs_file = words[at] == "-m" or not words[at].startswith("-")
            if at and runs_file and not secrets_in(words[: at + 1], names):
                return (*words[:at], *prelude, ",".join(names), *words[at:])
    raise Problem(
        f"{brief(os.path.basename(command[0]))} would get {names[0]} on its command line, which any"
        " account can read. That can be avoided only for a script of Node or Python.",
        "Have the server take it from a variable.",
    )


def _interpreter_of(program: str) -> list[str]:
    with open(program, "rb") as file:
        start = os.fsdecode(file.read(4096))
    # An installer goes through the shell if the path of its Python is too long for `#!`.
    if python := re.match(r"#!/bin/sh\n'''exec' ['\"]?(/[^'\"\n]+?)['\"]? \"\$0\"", start):
        return [python[1]]
    line = re.match(r"#! *(?:\S*/env +(?:-S +)?)?(.*)", start)
    return line[1].split() if line else []
