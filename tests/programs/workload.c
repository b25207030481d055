/* Things for a Linux guest to do, each of which prints the kernel's own account of it as lines of
   `WHAT key=value ...`. The arguments name the parts to run. As init, it powers off afterwards. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/klog.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#define CHECK(done) do { if (!(done)) { perror(#done); exit(99); } } while (0)
#define TRACING "/sys/kernel/tracing/"

static char *self;

/* Counts down with the caller's pid in RSP, where every sample shows it. */
extern char spin_start[], spin_end[];
void spin(long pid, long rounds);
__asm__(".text\nspin: mov %rsp, %rax; mov %rdi, %rsp\n"
        "spin_start: dec %rsi; jnz spin_start\n"
        "spin_end: mov %rax, %rsp; ret");

static char *slurp(const char *format, int pid)
{
    static char text[1 << 14];
    char path[128];
    snprintf(path, sizeof path, format, pid);
    int fd = open(path, O_RDONLY);
    ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    close(fd);
    text[length < 0 ? 0 : length] = 0;
    return text;
}

/* The number after `label`, or -1 on a kernel that does not keep it. */
static long field(const char *text, const char *label)
{
    const char *at = strstr(text, label);
    return at ? atol(strchr(at, ':') + 1) : -1;
}

static int try_put(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY), done = fd >= 0 && write(fd, text, strlen(text)) > 0;
    close(fd);
    return done;
}

static int child(const char *name)
{
    int pid = fork();
    CHECK(pid >= 0);
    if (pid == 0)
        prctl(PR_SET_NAME, name);
    return pid;
}

static void pin(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

static _Noreturn void block_forever(void)
{
    for (;;)
        pause();
}

/* /proc/PID/syscall names a call only once the task is off its CPU. */
static void account(const char *what, int pid)
{
    while (atoi(slurp("/proc/%d/syscall", pid)) != SYS_pause)
        usleep(100000);
    long cpu = -1, wait = -1;
    sscanf(slurp("/proc/%d/schedstat", pid), "%ld %ld", &cpu, &wait);
    long migrations = field(slurp("/proc/%d/sched", pid), "se.nr_migrations");
    char *status = slurp("/proc/%d/status", pid);
    long switches = field(status, "\nvoluntary_ctxt") + field(status, "nonvoluntary_ctxt");
    printf("%s pid=%d switches=%ld cpu=%ld wait=%ld migrations=%ld\n", what, pid, switches, cpu, wait, migrations);
}

static void pingpong_rounds(int rounds)
{
    int there[2], back[2], pids[2];
    char byte = 0;
    CHECK(pipe(there) == 0 && pipe(back) == 0);
    for (int side = 0; side < 2; side++)
        if ((pids[side] = child(side ? "pong" : "ping")) == 0) {
            for (int round = 0; round < rounds; round++)
                CHECK(side ? read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1
                           : write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1);
            block_forever();
        }
    account("pingpong", pids[0]);
    account("pingpong", pids[1]);
}

static void pingpong(void)
{
    pingpong_rounds(2000);
}

static void short_pingpong(void)
{
    pingpong_rounds(200);
}

/* Two processes that burn CPU at 3 to 1, with junk in their GS base. */
static void burn(void)
{
    int pids[2];
    for (int light = 0; light < 2; light++)
        if ((pids[light] = child(light ? "light" : "heavy")) == 0) {
            CHECK(syscall(SYS_arch_prctl, ARCH_SET_GS, 0x7eadbeef000) == 0);
            for (int round = 0; round < (light ? 400 : 1200); round++)
                spin(syscall(SYS_getpid), 700000);
            block_forever();
        }
    account("burn", pids[0]);
    account("burn", pids[1]);
}

/* Two at a time, so that each root is soon another's. */
static void storm(void)
{
    for (int index = 0; index <= 1000; index++) {
        int status, pid = index < 1000 ? fork() : -1;
        if (pid == 0) {
            spin(syscall(SYS_getpid), index % 2 ? 400000 : 1);
            _exit(index % 251);
        }
        if (index > 0 && (pid = wait(&status)) > 0)
            printf("storm pid=%d ppid=%d code=%d\n", pid, getpid(), WEXITSTATUS(status));
    }
}

static void *worker(void *name)
{
    prctl(PR_SET_NAME, name);
    printf("thread pid=%d tid=%d\n", getpid(), gettid());
    return NULL;
}

static void *replace_program(void *unused)
{
    execl(self, "second life", "exit42", "two words", "", NULL);
    return unused;
}

static void ended(const char *what, int pid)
{
    int status;
    CHECK(waitpid(pid, &status, 0) == pid);
    printf("%s pid=%d ppid=%d code=%d signal=%d\n", what, pid, getpid(),
           WIFEXITED(status) ? WEXITSTATUS(status) : -1, WIFSIGNALED(status) ? WTERMSIG(status) : -1);
}

static void lifetimes(void)
{
    pthread_t thread;
    int pid;
    if ((pid = child("threads")) == 0) {
        for (int index = 0; index < 3; index++)
            CHECK(!pthread_create(&thread, NULL, worker, "worker") && !pthread_join(thread, NULL));
        exit(3);
    }
    ended("threads", pid);
    if ((pid = child("first life")) == 0) {
        CHECK(!pthread_create(&thread, NULL, replace_program, NULL));
        block_forever();
    }
    ended("replaced", pid);
    if ((pid = child("\033[2J\n\xff</b>")) == 0)
        raise(SIGUSR1);
    ended("hostile", pid);
    if ((pid = child("uring")) == 0) {
        struct io_uring_params polled = { .flags = IORING_SETUP_SQPOLL };
        CHECK(syscall(SYS_io_uring_setup, 4, &polled) >= 0);
        usleep(50000);
        _exit(7);
    }
    ended("uring", pid);
    if ((pid = child("container")) == 0) {
        CHECK(unshare(CLONE_NEWPID) == 0);
        if ((pid = child("contained")) == 0)
            _exit(syscall(SYS_getpid));
        ended("contained", pid);
        exit(0);
    }
    ended("container", pid);
    if ((pid = child("migrator")) == 0) {
        for (int hop = 0; hop < 20; hop++)
            pin(hop % 2);
        block_forever();
    }
    account("migrator", pid);
}

static long switch_count(void)
{
    const char *line = strstr(slurp("/proc/stat", 0), "ctxt ");
    CHECK(line);
    return atol(line + 5);
}

/* The kernel's own record of each switch, while its function tracer runs in what we probe too. */
static void ftrace(void)
{
    CHECK(mount("none", TRACING, "tracefs", 0, NULL) == 0 || access(TRACING "trace", F_OK) == 0);
    const char *functions = getenv("FTRACE_FILTER"), *wanted = getenv("FTRACE_SWITCHES");
    int traced = access(TRACING "set_ftrace_filter", F_OK) == 0;
    if (traced && functions)
        CHECK(try_put(TRACING "set_ftrace_filter", functions));
    CHECK(!traced || try_put(TRACING "current_tracer", "function"));
    CHECK(mkdir(TRACING "instances/switches", 0700) == 0 && chdir(TRACING "instances/switches") == 0);
    CHECK(try_put("buffer_size_kb", wanted ? "16384" : "4096") && try_put("options/context-info", "0") && try_put("events/sched/sched_switch/enable", "1"));
    long before = switch_count();
    do
        pingpong_rounds(5100);
    while (wanted && switch_count() - before < atol(wanted));
    CHECK(try_put("tracing_on", "0"));
    int lines = 0;
    for (char *at = slurp(TRACING "trace", 0); (at = strstr(at, "<-")); at++)
        lines++;
    CHECK(!traced || try_put(TRACING "current_tracer", "nop"));
    printf("ftrace function_tracer=%d lines=%d\n", traced, lines);
    for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++) {
        char path[64], line[256];
        snprintf(path, sizeof path, "per_cpu/cpu%d/trace_pipe", cpu);
        FILE *file = fdopen(open(path, O_RDONLY | O_NONBLOCK), "r");
        CHECK(file);
        while (fgets(line, sizeof line, file)) {
            char *prev = strstr(line, "prev_pid="), *next = strstr(line, "next_pid=");
            CHECK(prev && next);
            printf("switch cpu=%d prev=%d next=%d\n", cpu, atoi(prev + 9), atoi(next + 9));
        }
    }
}

/* A debugger's breakpoint instruction and single step. */
static void debugger(void)
{
    int pid = child("debugged"), status, stops = 0;
    if (pid == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        __asm__ volatile("int3; nop; nop; nop; nop; nop");
        _exit(0);
    }
    struct user_regs_struct regs, first;
    for (; stops < 5 && waitpid(pid, &status, 0) == pid && WSTOPSIG(status) == SIGTRAP; stops++) {
        ptrace(PTRACE_GETREGS, pid, 0, stops ? &regs : &first);
        ptrace(stops < 4 ? PTRACE_SINGLESTEP : PTRACE_CONT, pid, 0, 0);
    }
    waitpid(pid, &status, 0);
    printf("debugger stops=%d advanced=%lld\n", stops, regs.rip - first.rip);
}

static void faults(void)
{
    volatile char *pages = mmap(NULL, 2 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pages[8] = pages[4096 + 16];
    printf("faults pid=%d read=%ld write=%ld\n", getpid(), (long)pages + 4096 + 16, (long)pages + 8);
}

/* A kprobe on each instruction at the start of a function that is probed from outside. */
static void kprobes(void)
{
    int placed = 0;
    mount("none", TRACING, "tracefs", 0, NULL);
    int events = open(TRACING "kprobe_events", O_WRONLY | O_APPEND);
    for (int offset = 1; offset < 16; offset++)
        placed += dprintf(events, "p:at%d __set_task_comm+%d\n", offset, offset) > 0;
    CHECK(!placed || try_put(TRACING "events/kprobes/enable", "1"));
    for (int round = 0; round < 5; round++)
        prctl(PR_SET_NAME, "kprobed"), usleep(20000);
    long hits = 0;
    sscanf(slurp(TRACING "kprobe_profile", 0), "%*s %ld", &hits);
    printf("kprobes placed=%d hits=%ld\n", placed, hits);
}

/* The second CPU goes through a reset. */
static void hotplug(void)
{
    const char *online = "/sys/devices/system/cpu/cpu1/online";
    CHECK(try_put(online, "0") && try_put(online, "1"));
}

/* Stands still until a line comes in. */
static void await(void)
{
    puts("waiting"), fflush(stdout);
    for (int key = 0; key != '\n';)
        if ((key = getchar()) == EOF)
            block_forever();
}

/* Starts /kernel, whose init in /initrd is this program. */
static void kexec(void)
{
    static const char arguments[] = "console=ttyS0 quiet cryptomgr.notests -- pingpong await";
    int kernel = open("/kernel", O_RDONLY), initrd = open("/initrd", O_RDONLY);
    CHECK(syscall(SYS_kexec_file_load, kernel, initrd, sizeof arguments, arguments, 0) == 0);
    CHECK(reboot(RB_KEXEC) == 0);
}

static void machine(void)
{
    static char log[1 << 20];
    int warnings = 0;
    klogctl(3, log, sizeof log - 1);
    for (char *line = strtok(log, "\n"); line; line = strtok(NULL, "\n"))
        if (strstr(line, "] WARNING:") || strstr(line, "BUG:") || strstr(line, "ftrace failed"))
            warnings++, puts(line);
    char *cpu = slurp("/proc/cpuinfo", 0);
    int pti = !!strstr(cpu, " pti "), la57 = strstr(cpu, " la57 ") || strstr(cpu, " la57\n");
    long kib = field(slurp("/proc/meminfo", 0), "MemTotal");
    printf("machine cpus=%ld mib=%ld pti=%d la57=%d warnings=%d spin_start=%ld spin_end=%ld\n",
           sysconf(_SC_NPROCESSORS_ONLN), kib / 1024, pti, la57, warnings, (long)spin_start, (long)spin_end);
}

int main(int count, char **arguments)
{
    static const struct { const char *name; void (*run)(void); } parts[] = {
        { "pingpong", pingpong }, { "burn", burn }, { "storm", storm }, { "lifetimes", lifetimes }, { "ftrace", ftrace },
        { "debugger", debugger }, { "faults", faults }, { "kprobes", kprobes }, { "hotplug", hotplug },
        { "await", await }, { "kexec", kexec }, { "machine", machine }, { "short_pingpong", short_pingpong },
    };
    if (count > 1 && !strcmp(arguments[1], "exit42"))
        return 42;
    if (getpid() == 1) {
        mkdir("/proc", 0755), mkdir("/sys", 0755);
        CHECK(mount("proc", "/proc", "proc", 0, NULL) == 0 && mount("sys", "/sys", "sysfs", 0, NULL) == 0);
    }
    CHECK((self = realpath("/proc/self/exe", NULL)));
    for (int index = 1; index < count; index++)
        for (size_t part = 0; part < sizeof parts / sizeof *parts; part++)
            if (!strcmp(arguments[index], parts[part].name)) {
                /* A child that calls exit() must not print its parent's lines again. */
                setvbuf(stdout, NULL, parts[part].run == lifetimes ? _IOLBF : _IOFBF, 0);
                parts[part].run();
                fflush(stdout);
            }
    if (getpid() == 1)
        tcdrain(1), reboot(RB_POWER_OFF);
    return 0;
}
