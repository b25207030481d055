/* Work for inline probes. The first argument names it, and the second is a count. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(done) do { if (!(done)) { perror(#done); exit(99); } } while (0)

/* Each call has its own number as a first argument. */
static void calls(long count)
{
    for (long index = 0; index < count; index++)
        syscall(SYS_getpgid, 1000000 + index);
}

/* Calls that a stub records whole, in part and not at all, with page faults between them. */
static void mixed(long count)
{
    int ends[2], pair[2], file = open("/tmp/mixed", O_RDWR | O_CREAT, 0600);
    static char byte = 'x';
    CHECK(pipe(ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    for (long round = 0; round < count; round++) {
        volatile char *page = mmap((void *)0x70000000, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        page[round] = 1;
        CHECK(write(ends[1], &byte, 1) == 1 && read(ends[0], &byte, 1) == 1);
        CHECK(write(pair[1], &byte, 1) == 1 && read(pair[0], &byte, 1) == 1);
        CHECK(pwrite(file, &byte, 1, round) == 1 && read(99, &byte, 1) < 0);
        CHECK(close(dup(ends[0])) == 0 && syscall(600, 1L, 2L, 3L, 4L, 5L, 6L) < 0 && sched_yield() == 0);
    }
    char link[2][64] = {0}, path[64];
    for (int index = 0; index < 2; index++) {
        sprintf(path, "/proc/self/fd/%d", index ? pair[0] : ends[0]);
        CHECK(readlink(path, link[index], 63) > 0);
    }
    printf("files pipe=%s socket=%s\n", link[0], link[1]);
}

/* Two processes pass numbers through pipes until they are told to stop, and check each. */
static void load(long unused)
{
    int there[2], back[2];
    long number = unused, answer;
    CHECK(pipe(there) == 0 && pipe(back) == 0);
    if (fork() == 0) {
        close(there[1]);
        while (read(there[0], &number, sizeof number) == sizeof number) {
            number = ~number;
            CHECK(write(back[1], &number, sizeof number) == sizeof number);
        }
        _exit(0);
    }
    for (; number % 64 || access("/tmp/stop", F_OK); number++) {
        CHECK(write(there[1], &number, sizeof number) == sizeof number);
        CHECK(read(back[0], &answer, sizeof answer) == sizeof answer && answer == ~number);
        CHECK(syscall(SYS_getpgid, 0) > 0);
    }
    printf("load rounds=%ld\n", number);
}

/* Writes noise all over side memory, which /dev/mem reaches as it would a device. */
static void scribble(long count)
{
    enum { WRITABLE = 4 << 20, SIZE = 6 << 20 };
    unsigned long noise = 88172645463325252;
    volatile unsigned long *side = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, open("/dev/mem", O_RDWR), 0xd0000000);
    CHECK(side != MAP_FAILED);
    unsigned long code = side[0];
    side[0] = ~code;
    printf("scribble code_changed=%d\n", side[0] != code);
    for (long round = 0; round < count; round++) {
        calls(20);
        /* The first round spares the heads of the rings. */
        for (long at = (WRITABLE + (round ? 0 : 4096)) / 8; at < SIZE / 8; at++) {
            noise ^= noise << 13, noise ^= noise >> 7, noise ^= noise << 17;
            side[at] = round % 2 ? noise % 3 : noise;
        }
        usleep(1000);
    }
}

static void crash(long count)
{
    int trigger = open("/proc/sysrq-trigger", O_WRONLY);
    calls(count);
    CHECK(write(trigger, "c", 1) == 1);
}

int main(int count, char **arguments)
{
    static const struct { const char *name; void (*run)(long); } parts[] = {
        { "calls", calls }, { "mixed", mixed }, { "load", load }, { "scribble", scribble }, { "crash", crash },
    };
    for (size_t part = 0; count == 3 && part < sizeof parts / sizeof *parts; part++)
        if (!strcmp(arguments[1], parts[part].name))
            return parts[part].run(atol(arguments[2])), 0;
    return 2;
}
