/* Takes the place of the demo's programs.c: one process that only computes, four calls deep.
   It times itself, and its exit code is the median of its rounds, in units of 16 TSC ticks. */
#include "demo.h"

#define USER __attribute__((section(".user"), noipa))

enum { ROUNDS = 41, TURNS = 12000000 };

USER static uint64_t leaf(uint64_t x)
{
    for (uint32_t turn = 0; turn < TURNS; turn++)
        x = x * 6364136223846793005 + (x >> 29);
    return x;
}

USER static uint64_t middle(uint64_t x)
{
    /* Makes the stack as deep as the part that a DWARF sample copies. */
    volatile uint64_t frame[2048];

    for (int word = 0; word < 2048; word += 256)
        frame[word] = x;
    return leaf(frame[0]) + 1;
}

USER static uint64_t outer(uint64_t x)
{
    uint64_t start = __builtin_ia32_rdtsc();

    middle(x);
    return __builtin_ia32_rdtsc() - start;
}

USER void init_main(void)
{
    volatile uint64_t sorted[ROUNDS];

    for (int round = 0; round < ROUNDS; round++) {
        uint64_t ticks = outer(round + 1);
        int at = round;
        for (; at > 0 && sorted[at - 1] > ticks; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = ticks;
    }
    __asm__ volatile("int3" : : "a"(CALL_EXIT), "D"(sorted[ROUNDS / 2] / 16));
}

#include "only_init.h"
