/* Takes the place of the demo's programs.c: one process that reads the TSC for WATCH ticks, in which
   SAMPLES samples fall due. Its exit code is the median of that many longest pauses between two
   readings, in units of 16 ticks. */
#include "demo.h"

enum { BUCKETS = 4096, BUCKET_TICKS = 512 };

__attribute__((section(".user"), noipa)) void init_main(void)
{
    volatile uint32_t pauses[BUCKETS];

    for (int bucket = 0; bucket < BUCKETS; bucket++)
        pauses[bucket] = 0;
    uint64_t start = __builtin_ia32_rdtsc(), last = start;
    while (last - start < WATCH) {
        uint64_t now = __builtin_ia32_rdtsc(), bucket = (now - last) / BUCKET_TICKS;
        pauses[bucket < BUCKETS ? bucket : BUCKETS - 1]++;
        last = now;
    }
    uint64_t median = BUCKETS, longer = 0;
    while (median > 0 && longer < SAMPLES / 2)
        longer += pauses[--median];
    __asm__ volatile("int3" : : "a"(CALL_EXIT), "D"(median * BUCKET_TICKS / 16));
}

#include "only_init.h"
