/* Starts a program on QEMU's MPS2 boards, and measures it. Files are the host's, by semihosting. */
#include "probe.h"

#include <stdint.h>
#include <string.h>

extern char data_in_flash[], data_start[], data_end[], end[], stack_top[]; /* from board.ld */
int main(void);

enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x20, TO_READ = 1, TO_WRITE = 5 };
enum { PROGRAM_ENDED = 0x20026, FAULT = 99, UNTOUCHED = 0x7FC5A5A5 };

/* Two counters of the board's FPGA. The fine one wraps round, and the coarse one says how often. */
#define COARSE (*(volatile uint32_t *)0x40028014)
#define FINE (*(volatile uint32_t *)0x40028018)

static uint32_t input, output, clocks, started[2];

static uint32_t ask_host(uint32_t what, uint32_t first, uint32_t second, uint32_t third) {
    const uint32_t arguments[] = {first, second, third};
    register uint32_t result __asm__("r0") = what;
    register const uint32_t *address __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(address) : "memory");
    return result;
}

static uint32_t open_file(const char *name, uint32_t mode) {
    return ask_host(OPEN, (uintptr_t)name, mode, strlen(name));
}

int probe_read(void *bytes, size_t size) { return !ask_host(READ, input, (uintptr_t)bytes, size); }
void probe_write(const void *bytes, size_t size) { ask_host(WRITE, output, (uintptr_t)bytes, size); }

__attribute__((noipa)) void probe_start(void) { started[0] = COARSE, started[1] = FINE; }

__attribute__((noipa)) void probe_stop(void) {
    const uint32_t fine = FINE, passed[] = {COARSE - started[0], fine - started[1]};
    ask_host(WRITE, clocks, (uintptr_t)passed, sizeof passed);
}

void probe_require(int status) {
    if (status) ask_host(EXIT, PROGRAM_ENDED, status, 0);
}

static __attribute__((noinline)) void run(void) {
    input = open_file("input", TO_READ), output = open_file("output", TO_WRITE);
    clocks = open_file("clocks", TO_WRITE);
    probe_start(), probe_stop(); /* what measuring itself takes */
    probe_require(main());
    const volatile uint32_t *deepest = (uint32_t *)end;
    while (*deepest == UNTOUCHED) deepest++;
    const uint32_t stack = (uintptr_t)stack_top - (uintptr_t)deepest;
    ask_host(WRITE, open_file("stack", TO_WRITE), (uintptr_t)&stack, sizeof stack);
    ask_host(EXIT, PROGRAM_ENDED, 0, 0);
}

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: turn the FPU on */
    __asm__ volatile("dsb\n isb");
    memcpy(data_start, data_in_flash, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(data_end, 0, (uintptr_t)end - (uintptr_t)data_end);
    volatile uint32_t *unused;
    __asm__ volatile("mov %0, sp" : "=r"(unused));
    while (unused > (uint32_t *)end) *--unused = UNTOUCHED;
    run();
}

static void fault(void) { probe_require(FAULT); }

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*non_maskable)(void), (*hard_fault)(void);
} vectors = {stack_top, reset, fault, fault};
