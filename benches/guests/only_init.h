/* For a guest whose only program is init_main. It goes after that function. */
#define UNUSED(name) void name(void) __attribute__((alias("init_main")))
UNUSED(primes_main);
UNUSED(collatz_main);
UNUSED(pages_main);
UNUSED(rally_main);
UNUSED(segfault_main);
UNUSED(reuse_main);
