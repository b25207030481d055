/* Calls getppid, or passes a byte to and fro through two pipes, as often as the second argument
   says. Prints the nanoseconds that one call or one round trip took. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(int count, char **arguments)
{
    int there[2], back[2];
    char byte = 0;
    if (count != 3 || pipe(there) != 0 || pipe(back) != 0)
        return 1;
    int pipes = !strcmp(arguments[1], "pipe");
    long rounds = atol(arguments[2]), start = 0;
    if (pipes && fork() == 0) {
        close(there[1]);
        while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1)
            continue;
        return 0;
    }
    /* In the first rounds, the emulator translates the code. */
    for (long round = -20; round < rounds; round++) {
        if (round == 0)
            start = now();
        if (!pipes)
            getppid();
        else if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
            return 1;
    }
    printf("%ld\n", (now() - start) / rounds);
    close(there[1]);
    wait(NULL);
    return 0;
}
