"""Fails if an inner loop of a compiled register tile stores a vector on the stack.

python -m tests.cpu.inspect_tiles BUILD_FOLDER
"""

import re
import subprocess
import sys
from pathlib import Path

TIERS = {"avx2": "ymm", "avxvnni": "ymm", "avx512": "zmm", "avx512vnni": "zmm"}
TILES = re.compile(r"(multiply_(rows|patches)<|slide_run<|finish_(tiles<4|\w+_tiles<))[^>]*>")
MULTIPLY = re.compile(r"vpmadd|vpdp|vfmadd")


def tile_functions(path):
    """Each one's name, and its (address, instruction) pairs."""
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", path], text=True)
    for function in listing.split("\n\n"):
        if name := TILES.search(function.partition("\n")[0]):
            lines = re.findall(r"^ *([0-9a-f]+):\t(.*)$", function, re.MULTILINE)
            yield name[0], [(int(address, 16), text) for address, text in lines]


def inner_loops(code):
    jumps = ((at, re.match(r"j(?!mp)\w+ +([0-9a-f]+)", text)) for at, text in code)
    spans = [(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
    for start, end in spans:
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in spans):
            body = [text for at, text in code if start <= at <= end]
            if any(map(MULTIPLY.search, body)):
                yield body


def main(build):
    spilling = 0
    for tier, register in TIERS.items():
        (path,) = Path(build).glob(f"cpu/CMakeFiles/multipliers_{tier}.dir/multipliers/*.o")
        loops = [(name, body) for name, code in tile_functions(path) for body in inner_loops(code)]
        assert len(loops) >= 24, f"found only {len(loops)} inner loops in {path}"
        spill = re.compile(rf"%{register}\d+,(\S*\(%rsp\)|-0x\w+\(%rbp\))")
        for name, body in loops:
            spills = list(filter(spill.search, body))
            if spills:
                spilling += 1
                print(f"{tier} {name}: {len(spills)} spills, as in {spills[0]}")
        print(f"{tier}: {len(loops)} inner loops")
    return spilling


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) > 0)
