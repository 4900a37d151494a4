"""Target c on an emulated Cortex-M: what it costs, and that those costs are measured rightly."""

import numpy as np
import pytest

import compiler
from benchmarks.cortex_m import digits
from benchmarks.cortex_m.firmware import TOOLS, Firmware
from tests.targets.c_program import needs

pytestmark = needs(*TOOLS)

KNOWN_COSTS = """
#include <stdint.h>
#include "probe.h"

static const char table[30000] = {1};
static char room[20000];

static __attribute__((noinline)) void spin(uint32_t turns) {
    volatile char deep[5000];
    deep[0] = table[turns % sizeof table];
    probe_start();
    __asm__ volatile("1: subs %0, #1\\n bne 1b" : "+r"(turns) : : "cc");
    probe_stop();
    probe_write(room, deep[0]);
}

int main(void) {
    for (uint32_t turns; probe_read(&turns, sizeof turns); spin(turns)) probe_require(7 * !turns);
    probe_write("done", 4);
    return 0;
}
"""


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m7"])
def test_a_program_of_known_costs_is_measured(core, tmp_path):
    artifact = compiler.build("model m { input x: f32[1]; relu }", tmp_path / "m", target="c")
    firmware = Firmware(artifact, KNOWN_COSTS, tmp_path, core)
    turns = np.uint32([1, 2, 3, 1001, 1_000_003])
    run = firmware.run(turns.tobytes())
    assert run.output == b"done"
    assert set(run.instructions - 2 * turns) in ({0}, {1})  # 1 if the count is moved to a register
    assert 30000 < run.flash < 31500 and 20000 < run.static < 20100 and 5000 < run.stack < 5100
    with pytest.raises(RuntimeError, match="status 7"):
        firmware.run(bytes(4))


def test_a_training_step_takes_under_two_instructions_for_each_product(tmp_path):
    run = digits.train(digits.build(tmp_path), tmp_path, "cortex-m4", steps=2)
    # Forward, backward and for the weights. The images themselves need no gradient.
    products = digits.BATCH * (2 * 64 * 9 * 16 + 3 * 64 * 9 * 16 * 32 + 3 * 512 * 10)
    assert max(run.instructions) < 1.8 * products


def test_a_long_sum_is_accurate_with_few_emulated_additions(tmp_path):
    count = 100_000
    text = f"model m {{ input x: f32[{count}]; total = sum(x, 0) }}; train {{ batch = 1 }}"
    program = """
        #include "model.h"
        #include "probe.h"
        static float x[TVMNET_M_SIZE_input_x], total;
        int main(void) {
            const tvmnet_m_batch batch = {1, x};
            probe_read(x, sizeof x), tvmnet_m_init(), probe_start();
            probe_require(tvmnet_m_predict(&batch, &total, 1));
            probe_stop(), probe_write(&total, sizeof total);
            return 0;
        }\n"""
    x = np.full(count, 0.1, np.float32)
    artifact = compiler.build(text, tmp_path / "m", target="c")
    run = Firmware(artifact, program, tmp_path).run(x.tobytes())
    # One chain of float32 additions is off by 1.4e-4. One in float64 takes 60 instructions a term.
    assert np.frombuffer(run.output, "<f4") == pytest.approx(x.sum(dtype=float), rel=5e-6)
    assert run.instructions[0] < 10 * count
