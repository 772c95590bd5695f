"""Checks our declarations of the PJRT ABI against the official header, which jaxlib does not ship.

`make pjrt-abi` gets it, and runs this with its folder in KEEL_PJRT_INCLUDE.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
# Ours are several consecutive fields of the official structs.
GROUPS = ("List<", "Text ", "OwnedText ", "Statistic ")


def struct_checks(name, body):
    official = f"PJRT_{name}" if "Args" not in body.partition("{")[0] else f"PJRT_{name}_Args"
    fields = re.sub(r"//.*|union \{|\};", "", body.partition("{")[2]).split(";")[:-1]
    for field in map(str.strip, fields):
        member = re.search(r"\(\*(\w+)\)|(\w+)(?:\[\d+\])?$", field)
        member = member[1] or member[2]
        if member != "unused":
            skip = " + sizeof(size_t)" if field.startswith("Texts ") else ""
            yield f"offsetof(ours::{name}, {member}){skip} == offsetof({official}, {member})"
            if not skip and not field.startswith(GROUPS):
                yield f"sizeof(ours::{name}::{member}) == sizeof({official}::{member})"
    if "Args" in official or name in ("NamedValue", "Program", "Buffer_MemoryLayout"):
        yield f"sizeof(ours::{name}) <= sizeof({official})"


def checks():
    calls, types = ((ROOT / "plugin" / f"pjrt_{name}.h").read_text() for name in ("calls", "types"))
    for name, slot, body in re.findall(r"struct (\w+) : Args<(\d+)> (\{.*?)\};", calls, re.DOTALL):
        table = f"PJRT_{name.partition('_')[0]}_Extension" if name.startswith(("Layouts", "Shardings")) else "PJRT_Api"
        start = "offsetof(PJRT_Api, PJRT_Error_Destroy)" if table == "PJRT_Api" else "sizeof(PJRT_Extension_Base)"
        yield f"offsetof({table}, PJRT_{name}) == {start} + {slot} * sizeof(void*)"
        yield from struct_checks(name, f"Args {body}")
    for name in "Extension_Base Api_Version NamedValue Error_FunctionTable Program ExecuteOptions".split() + [
        "LogicalDeviceIds",
        "Buffer_MemoryLayout",
        "Buffer_MemoryLayout_Tiled",
    ]:
        yield from struct_checks(name, re.search(rf"struct {name} (.*?)\n\}};", types, re.DOTALL)[1])
    yield "offsetof(PJRT_Api, PJRT_Error_Destroy) + ours::kSlots * sizeof(void*) <= sizeof(PJRT_Api)"
    for kind in ("Profiler", "Layouts", "Shardings"):
        yield f"+ours::k{kind}Extension == +PJRT_Extension_Type_{kind}"
    for kind in ("String", "Int64", "Int64List", "Float", "Bool"):
        yield f"+ours::k{kind} == +PJRT_NamedValue_k{kind}"
    yield "+ours::kImmutableZeroCopy == +PJRT_HostBufferSemantics_kImmutableZeroCopy"


@pytest.mark.skipif("KEEL_PJRT_INCLUDE" not in os.environ, reason="KEEL_PJRT_INCLUDE names no folder of XLA's headers")
def test_slots_offsets_and_sizes_are_the_official_ones():
    headers = [f"xla/pjrt/c/pjrt_c_api{part}.h" for part in ("", "_layouts_extension", "_shardings_extension")]
    lines = [f'#include "{header}"' for header in (*headers, "plugin/pjrt_calls.h")] + ["namespace ours = keel::pjrt;"]
    lines += [f"static_assert({check});" for check in checks()]
    assert len(lines) > 500
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-w", "-fpermissive", "-fsyntax-only", "-xc++", "-"]
    includes = [f"-I{ROOT}", f"-I{os.environ['KEEL_PJRT_INCLUDE']}"]
    process = subprocess.run(command + includes, input="\n".join(lines), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
