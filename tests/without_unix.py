"""Runs every command on the model in argv, while shoestring's code sees the standard library as Windows has it.

Other libraries see the real one, since each has builds of its own for Windows.
"""

import builtins
import importlib
import json
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType

import psutil

UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
UNIX_NAMES = {
    "ctypes": r"CDLL",  # it exists, but has no libc to open
    "mmap": r"(MAP|MADV|PROT)_.*",
    "os": r"fork.*|posix_.*|sched_.*|p(read|write)v?|(get|set)(e?[ug]id|pgid|pgrp|sid|priority|loadavg)|killpg|nice"
    r"|f?statvfs|sysconf|uname|sync|fdatasync|fch(mod|own)|chown|mkfifo|wait[34]?|register_at_fork|memfd_create"
    r"|O_(DIRECT|DIRECTORY|NOFOLLOW|NONBLOCK|CLOEXEC|TMPFILE|D?SYNC)|WNOHANG",
    "signal": r"SIG(?!(INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN)$).*|alarm|pause|setitimer|pthread_.*|siginterrupt",
    "socket": r"AF_UNIX",
    "time": r"clock_.*|tzset",
}


class Process(psutil.Process):
    def memory_info(self):
        real = super().memory_info()
        return type("Memory", (), {"rss": real.rss, "peak_wset": real.rss})


WINDOWS_VALUES = {
    "platform": {"libc_ver": lambda: ("", ""), "system": lambda: "Windows"},
    "psutil": {"Process": Process},
    "sys": {"platform": "win32"},
}


class AsOnWindows(ModuleType):
    def __getattr__(self, name):
        if re.fullmatch(UNIX_NAMES.get(self.__name__, ""), name):
            raise AttributeError(f"Windows has no {self.__name__}.{name}")
        return WINDOWS_VALUES.get(self.__name__, {}).get(name) or getattr(sys.modules[self.__name__], name)


def import_as_on_windows(name, globals=None, *args, real_import=builtins.__import__, **more):
    module = real_import(name, globals, *args, **more)
    if not (globals or {}).get("__name__", "").startswith("shoestring"):
        return module
    if name in UNIX_MODULES:
        raise ModuleNotFoundError(f"Windows has no {name}")
    return AsOnWindows(name) if name in UNIX_NAMES | WINDOWS_VALUES else module


def run(*words):
    try:
        importlib.import_module("shoestring.cli").main(words)
    except SystemExit as exit:
        assert exit.code == 0, words


if __name__ == "__main__":
    builtins.__import__ = import_as_on_windows
    for found in pkgutil.walk_packages(importlib.import_module("shoestring").__path__, "shoestring."):
        if found.name != "shoestring.__main__":
            importlib.import_module(found.name)
    pairs = ({"question": f"{number} 茶?", "answer": f"{number} €"} for number in range(20))
    Path("tea.jsonl").write_text("\n".join(json.dumps(pair, ensure_ascii=False) for pair in pairs), "utf-8")
    model, cpu = sys.argv[1], ("--device", "cpu")
    run("preview", model, "tea.jsonl")
    run("plan", model, *cpu)
    run("train", model, "tea.jsonl", "--out", "run", "--steps", "2", "--offload", "disk", "--add-tokens", "茶", *cpu)
    run("resume", "run", "--steps", "3", "--offload", "host")
    run("eval", "run", "tea.jsonl", *cpu)
    run("generate", "run", "茶?", "--max-tokens", "20", *cpu)
    run("export", "run", "exported")
