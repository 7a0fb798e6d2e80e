"""Disassembles the GPU kernels: each must use the instruction that it is meant to, and not spill.

This is the only evidence for architectures that the tests have no card of. CTest runs it with
QUANTD_KERNEL_LIBRARY and QUANTD_CUOBJDUMP set, in a build for every architecture.
"""

import os
import re
import subprocess

import pytest

LIBRARY = os.environ["QUANTD_KERNEL_LIBRARY"]
CUOBJDUMP = os.environ["QUANTD_CUOBJDUMP"]
COMMON = ["sm_80", "sm_90", "sm_100", "sm_120"]

# Parts of mangled names: DType and Sparsity appear by their numbers.
FLOAT16, BFLOAT16, E4M3, INT8 = (f"DTypeE{number}E" for number in (1, 2, 3, 4))
TWO_OF_FOUR = "SparsityE1E"
LEAVES_PRODUCTS_RUNNING = "WARPGROUP.DEPBAR.LE gsb0, 0x1"


@pytest.fixture(scope="module")
def kernels():
    """Maps architecture to kernel name to the set of its opcodes."""
    found, of_arch, opcodes = {}, {}, set()
    opcode = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)")
    with subprocess.Popen([CUOBJDUMP, "-sass", LIBRARY], stdout=subprocess.PIPE, text=True) as dump:
        for line in dump.stdout:
            if match := opcode.match(line):
                opcodes.add(
                    LEAVES_PRODUCTS_RUNNING if LEAVES_PRODUCTS_RUNNING in line else match[1]
                )
            elif line.startswith("arch = "):  # Only this line has the "f" of a family.
                of_arch = found.setdefault(line.split()[-1], {})
            elif "Function : " in line:
                opcodes = of_arch[line.split()[-1]] = set()
    assert dump.returncode == 0
    return found


def uses(opcodes, pattern):
    return any(re.fullmatch(pattern, opcode) for opcode in opcodes)


def tile_kernels(kernels, arch):
    return {name: opcodes for name, opcodes in kernels[arch].items() if "WarpGemm" in name}


def is_fp8(name):
    return E4M3 in name or "E2m1Table" in name


def instruction_of(name):
    sparse = TWO_OF_FOUR in name
    if INT8 in name or "Int4Shifted" in name or "Int4Rescaled" in name:
        return r"IMMA\.SP\.16864\.S8\.S8" if sparse else r"IMMA\.16832\.S8\.S8"
    shape = r"HMMA\.SP\.16832\.F32" if sparse else r"HMMA\.16816\.F32"
    if "Int4Fused" in name:
        name += BFLOAT16
    if "E2m1Unscaled" in name:
        name += FLOAT16
    assert FLOAT16 in name or BFLOAT16 in name
    return shape + (r"\.BF16" if BFLOAT16 in name else "")


@pytest.mark.parametrize("arch", COMMON)
def test_portable_kernels_multiply_on_tensor_cores_and_copy_asynchronously(kernels, arch):
    portable = {
        name: code for name, code in tile_kernels(kernels, arch).items() if E4M3 not in name
    }
    assert len(portable) == len(tile_kernels(kernels, "sm_80")) > 0
    for name, opcodes in portable.items():
        assert uses(opcodes, instruction_of(name)), name
        assert uses(opcodes, r"LDGSTS\..*128.*"), name


def test_hopper_kernels_use_wgmma_and_the_copy_engine(kernels):
    assert kernels["sm_90a"]
    for name, opcodes in kernels["sm_90a"].items():
        unit = "QGMMA" if is_fp8(name) else instruction_of(name)[0] + "GMMA"
        assert uses(opcodes, unit + (r"\.SP\.64x.*" if TWO_OF_FOUR in name else r"\.64x.*")), name
        assert uses(opcodes, r"UBLKCP.*"), name
        has_lone_token = "ELi8EEEv" in name
        assert uses(opcodes, r"LDGSTS.*" if has_lone_token else r"UTMALDG.*MULTICAST.*"), name


def test_hopper_kernels_decode_while_they_multiply(kernels):
    """Short of registers, the assembler waits after each wgmma, and says so only in a note."""
    for name, opcodes in kernels["sm_90a"].items():
        # These have one batch, and always wait.
        if not re.search("LowRegisters|SharedWeights", name):
            assert LEAVES_PRODUCTS_RUNNING in opcodes, name


@pytest.mark.parametrize("arch", ["sm_89", "sm_120"])
def test_fp8_kernel_uses_fp8_tensor_cores(kernels, arch):
    fp8 = [code for name, code in tile_kernels(kernels, arch).items() if E4M3 in name]
    assert fp8
    for opcodes in fp8:
        assert uses(opcodes, r"QMMA\.16832\.F32\.E4M3\.E4M3")
        assert not uses(opcodes, r"HMMA.*")


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("sm_100f", r"UTCOMMA.*\.(4X|BLOCK16).*"),
        ("sm_120f", r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X"),
    ],
)
def test_nvfp4_kernel_uses_block_scaled_fp4_tensor_cores(kernels, arch, instruction):
    variants = [code for name, code in kernels[arch].items() if "GemmUniversal" in name]
    assert len(variants) == 3
    for opcodes in variants:
        assert uses(opcodes, instruction), sorted(opcode for opcode in opcodes if "MMA" in opcode)
        # The epilogue scales, adds the bias, rectifies so that a NaN stays one, and stores.
        for step in (r"FMUL", r"FADD", r"FMNMX\.NAN", r"UTMASTG.*"):
            assert uses(opcodes, step), step
    for narrowing in (r"F2FP\.F16\.F32.*", r"F2FP\.BF16\.F32.*"):
        assert sum(uses(opcodes, narrowing) for opcodes in variants) == 2, narrowing
    paired = sum(uses(opcodes, r"UTCOMMA\.2CTA.*") for opcodes in variants)
    assert paired == (1 if arch == "sm_100f" else 0)


def test_no_kernel_spills(kernels):
    def only_for_testing(arch, name):  # These emulate FP8 mma.sync, so the table never picks it.
        return arch in ("sm_90", "sm_100") and "WarpGemm" in name and E4M3 in name

    assert [
        (arch, name)
        for arch, of_arch in kernels.items()
        for name, opcodes in of_arch.items()
        if uses(opcodes, r"(STL|LDL)(\..*)?") and not only_for_testing(arch, name)
    ] == []
