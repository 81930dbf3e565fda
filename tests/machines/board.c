/* A whole firmware for QEMU's mps2-an386, a Cortex-M4F. Its files are the host's, by Arm's semihosting. */
#include "rows.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define UNTOUCHED 0xC0DEFACEu

extern uint32_t data_source[], data_start[], data_end[], bss_end[], stack_top[];
int shield_self_test(void);
static uint32_t input, output;

static uint32_t ask_host(uint32_t operation, uint32_t first, uint32_t second, uint32_t third)
{
    uint32_t block[] = {first, second, third};
    register uint32_t r0 __asm__("r0") = operation;
    register uint32_t *r1 __asm__("r1") = block;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

int get(void *data, uint32_t n_bytes) { return ask_host(0x06, input, (uint32_t)data, n_bytes) == 0; }

void put(const void *data, uint32_t n_bytes) { ask_host(0x05, output, (uint32_t)data, n_bytes); }

static void stop(uint32_t status) { ask_host(0x20, 0x20026, status, 0); }

static void fault(void) { stop(99); }

/* SysTick counts down at 25 MHz, in 24 bits. */
uint32_t since_last_call(void)
{
    static uint32_t last;
    const uint32_t before = last;
    last = REGISTER(0xE000E018);
    return 40 * ((before - last) & 0xFFFFFF);
}

/* After the rows it writes two numbers: the bytes of RAM that were used, and the clock's count for 200,000 instructions. */
void begin(void)
{
    REGISTER(0xE000ED88) |= 0xFu << 20; /* The FPU. */
    __asm__ volatile("dsb; isb");
    volatile uint32_t *word = data_start;
    for (; word < bss_end; ++word) *word = word < data_end ? data_source[word - data_start] : 0;
    for (; (uintptr_t)word < (uintptr_t)stack_top - 256; ++word) *word = UNTOUCHED;
    REGISTER(0xE000E014) = 0xFFFFFF;
    REGISTER(0xE000E010) = 5;
#ifdef SHIELD_NO_MAIN
    stop((uint32_t)shield_self_test());
#endif
    input = ask_host(0x01, (uint32_t) "in.bin", 1, 6);
    output = ask_host(0x01, (uint32_t) "out.bin", 5, 7);
    play();

    uint32_t last[2], turns = 100000;
    for (word = bss_end; *word == UNTOUCHED;) ++word;
    last[0] = (uintptr_t)stack_top - (uintptr_t)word + (uintptr_t)bss_end - (uintptr_t)data_start;
    since_last_call();
    __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(turns) : : "cc");
    last[1] = since_last_call();
    put(last, sizeof last);
    stop(0);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {begin, fault, fault}};
