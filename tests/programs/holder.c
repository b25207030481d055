/* Processes for `inspect` to look at. Each takes hold of something and sleeps:
     many    10,000 descriptors
     kinds   every kind of object that the kernel names in its own way, sockets, and hidden pages
     boxed   a container, with a root, a network and ids of its own
     titled  unusual credentials, and a title over its arguments
     narrow  this program as /holder32, without address randomisation
   Their parent then copies what /proc says of them into `witness`, and the program returns.
   A record is a path below /proc, 0x1f, the contents or the link with 0x1d for each NUL, and 0x1e. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/dma-buf.h>
#include <linux/if_packet.h>
#include <linux/io_uring.h>
#include <linux/udmabuf.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define RW (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define MUST(call) ({ long result = (long)(call); if (result == -1) perror(#call), exit(1); result; })

char witness[1 << 20];
static size_t used;
volatile int marker;

/* Sleeps with known values in registers. */
__attribute__((noipa)) void *park(void *unused) {
    for (;;) {
        long number = SYS_pause;
#ifdef __x86_64__
        __asm__ volatile("mov $0x1212, %%r12; mov $0x5151, %%esi; movd %%esi, %%xmm7; syscall"
                         : "+a"(number) : : "r12", "rsi", "rcx", "r11", "xmm7", "memory");
#else
        __asm__ volatile("mov $0x5151, %%esi; movd %%esi, %%xmm7; int $0x80" : "+a"(number) : : "esi", "memory");
#endif
    }
    return unused;
}

static void write_file(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CREAT, 0644);
    if (file >= 0 && write(file, text, strlen(text)) >= 0)
        close(file);
}

static void *map(int file, int flags) { return mmap(NULL, PAGE, PROT_READ, flags, file, 0); }

static int many(void *unused) {
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){20000, 20000}));
    int pipes[2];
    for (int round = 0; round < 100; round++) {
        MUST(pipe(pipes));
        MUST(lseek(MUST(open("/holder", O_RDONLY | O_CLOEXEC)), round, SEEK_SET));
        for (int copy = 0; copy < 97; copy++)
            MUST(dup(pipes[0] + copy % 3));
    }
    MUST(dup2(0, 19999));
    return park(unused) != NULL;
}

/* What this kernel lacks fails, and the tests say so. */
static void named_objects(void) {
    sigset_t none = {0};
    MUST(eventfd(0, 0)), MUST(epoll_create1(0)), MUST(signalfd(-1, &none, 0));
    MUST(timerfd_create(CLOCK_MONOTONIC, 0)), MUST(inotify_init());
    MUST(syscall(SYS_pidfd_open, getpid(), 0)), MUST(syscall(SYS_fsopen, "tmpfs", 0));
    syscall(SYS_userfaultfd, 0);
    syscall(SYS_mq_open, "queue", O_RDWR | O_CREAT, 0600, NULL);
    map(syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}), MAP_SHARED);
    syscall(SYS_io_setup, 1, &(unsigned long){0});
    map(syscall(SYS_memfd_secret, 0), MAP_SHARED);
    MUST(map(MUST(memfd_create("a name", 0)), MAP_SHARED));
    MUST(shmat(MUST(shmget(0x1234, PAGE, IPC_CREAT | 0600)), NULL, 0));
    MUST(map(MUST(open("/dev/zero", O_RDONLY)), MAP_PRIVATE));
    mmap(NULL, 2 << 20, RW, ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0);
    for (int flags = MAP_SHARED; flags <= MAP_PRIVATE; flags++)
        prctl(PR_SET_VMA, PR_SET_VMA_ANON_NAME, map(-1, flags | MAP_ANONYMOUS), PAGE, "my name");
    MUST(open("/proc/self/ns/net", O_RDONLY)), MUST(open("/proc/self/ns/mnt", O_RDONLY));
    MUST(open("/proc/self/ns/pid_for_children", O_RDONLY));

    int packets = socket(AF_PACKET, SOCK_RAW, 0);
    struct tpacket_req ring = {PAGE, 1, PAGE, 1};
    setsockopt(packets, SOL_PACKET, PACKET_RX_RING, &ring, sizeof ring);
    map(packets, MAP_SHARED);

    struct udmabuf_create buffer = {.memfd = memfd_create("pages", MFD_ALLOW_SEALING), .size = PAGE};
    MUST(ftruncate(buffer.memfd, PAGE)), MUST(fcntl(buffer.memfd, F_ADD_SEALS, F_SEAL_SHRINK));
    int device = open("/dev/udmabuf", O_RDWR);
    ioctl(ioctl(device, UDMABUF_CREATE, &buffer), DMA_BUF_SET_NAME, "frame");
    map(ioctl(device, UDMABUF_CREATE, &buffer), MAP_SHARED);
}

static void unusual_paths(void) {
    MUST(mkdir("/kinds", 0755)), MUST(mount("tmpfs", "/kinds", "tmpfs", 0, NULL)), MUST(chdir("/kinds"));
    MUST(map(MUST(open("gone", O_RDWR | O_CREAT | O_APPEND, 0600)), MAP_SHARED)), MUST(unlink("gone"));
    MUST(open(".", O_RDWR | O_TMPFILE, 0600)), MUST(open("/", O_RDONLY | O_DIRECTORY));
    MUST(open("two\nlines \033[2J", O_WRONLY | O_CREAT, 0600));
    MUST(mkdir("folder", 0700)), MUST(open("folder", O_RDONLY)), MUST(rmdir("folder"));
    MUST(mkfifo("fifo", 0600)), MUST(open("fifo", O_RDWR | O_NONBLOCK));
    MUST(symlink("fifo", "link")), MUST(open("link", O_PATH | O_NOFOLLOW));
    write_file("uts", "");
    MUST(mount("/proc/self/ns/uts", "uts", NULL, MS_BIND, NULL)), MUST(open("uts", O_RDONLY));
    MUST(mkdir("detached", 0700)), MUST(mount("tmpfs", "detached", "tmpfs", 0, NULL));
    MUST(open("detached/file", O_RDWR | O_CREAT, 0600)), MUST(umount2("detached", MNT_DETACH));
    MUST(mkdir("inner", 0700)), MUST(mkdir("bound", 0700)), MUST(mount("inner", "bound", NULL, MS_BIND, NULL));
    MUST(open("bound/escaped", O_RDWR | O_CREAT, 0600)), MUST(rename("inner/escaped", "escaped"));
}

static void internet_sockets(int family, int port) {
    struct sockaddr_in four = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 six = {AF_INET6, htons(port), 0, IN6ADDR_LOOPBACK_INIT};
    struct sockaddr *address = family == AF_INET ? (void *)&four : (void *)&six;
    int listener = MUST(socket(family, SOCK_STREAM, 0));
    MUST(bind(listener, address, sizeof six)), MUST(listen(listener, 5));
    /* One connection is closed, one stays open, and one is never accepted. */
    for (int round = 0; round < 3; round++) {
        int client = socket(family, SOCK_STREAM, 0);
        MUST(connect(client, address, sizeof six));
        int server = round < 2 ? MUST(accept(listener, NULL, NULL)) : -1;
        if (round == 0)
            close(client), close(server);
    }
    MUST(bind(socket(family, SOCK_DGRAM, 0), address, sizeof six));
    MUST(connect(socket(family, SOCK_DGRAM, 0), address, sizeof six));
    MUST(socket(family, SOCK_STREAM, 0));
}

static void sockets(int port) {
    internet_sockets(AF_INET, port);
    internet_sockets(AF_INET6, port + 1);
    struct sockaddr_un named = {AF_UNIX, "a socket"}, abstract = {AF_UNIX, "\0in\0air"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), pair[2];
    MUST(bind(listener, (void *)&named, sizeof named)), MUST(listen(listener, 5));
    for (int round = 0; round < 2; round++)
        MUST(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&named, sizeof named));
    MUST(accept(listener, NULL, NULL));
    MUST(bind(socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&abstract, 9));
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair)), MUST(dup2(pair[0], 200)), MUST(dup2(pair[1], 201));
}

/* Four pages: PROT_NONE, never touched, plain, and one of a file that only the page cache has.
   A large page under PROT_NONE follows. */
static void hidden_pages(void) {
    char *pages = (char *)MUST(mmap((void *)0x60000000, 3 * PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0));
    strcpy(pages, "guarded"), strcpy(pages + 2 * PAGE, "plain");
    MUST(mprotect(pages, PAGE, PROT_NONE));
    write_file("cached", "from the cache");
    MUST(mmap(pages + 3 * PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, open("cached", O_RDONLY), 0));
    char *large = (char *)MUST(mmap((void *)0x60200000, 2 << 20, RW, ANONYMOUS | MAP_FIXED, -1, 0));
    madvise(large, 2 << 20, MADV_HUGEPAGE);
    strcpy(large + 0x123456, "large");
    MUST(mprotect(large, 2 << 20, PROT_NONE));
}

/* With several nodes, the kernel takes the pages of a busy process away to see who touches them. */
static void wait_for_numa_hints(void) {
    for (int round = 0; round < 300 && access("/sys/devices/system/node/node1", F_OK) == 0; round++) {
        char text[16384] = "";
        int file = open("/proc/vmstat", O_RDONLY);
        MUST(read(file, text, sizeof text - 1)), close(file);
        if (!strstr(text, "numa_pte_updates 0\n"))
            return;
        for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 10;)
            ;
    }
}

static void *with_own_files(void *unused) {
    MUST(unshare(CLONE_FILES)), MUST(dup2(0, 300));
    MUST(syscall(SYS_setresuid, -1, 77, -1));
    return park(unused);
}

static int kinds(void *unused) {
    pthread_t thread;
    marker = 64;
    named_objects(), unusual_paths(), sockets(4000), hidden_pages();
    pthread_create(&thread, NULL, park, NULL);
    wait_for_numa_hints();
    return park(unused) != NULL;
}

static int boxed(void *unused) {
    /* Where the kernel can, it gives the new network hash tables of its own. */
    write_file("/proc/sys/net/ipv4/tcp_child_ehash_entries", "128");
    write_file("/proc/sys/net/ipv4/udp_child_hash_entries", "128");
    MUST(unshare(CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWCGROUP));
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    MUST(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &loopback));
    MUST(mkdir("/box", 0755)), MUST(mount("tmpfs", "/box", "tmpfs", 0, NULL)), MUST(chdir("/box"));
    mkdir("lower", 0755), mkdir("upper", 0755), mkdir("work", 0755), mkdir("root", 0755);
    write_file("lower/library", "in a layer");
    if (mount("overlay", "root", "overlay", 0, "lowerdir=lower,upperdir=upper,workdir=work") != 0)
        MUST(mount("lower", "root", NULL, MS_BIND, NULL));
    MUST(chdir("root")), MUST(mount(".", "/", NULL, MS_MOVE, NULL)), MUST(chroot("."));
    MUST(map(MUST(open("library", O_RDONLY)), MAP_PRIVATE));
    sockets(5000);
    MUST(setresgid(2000, 2000, 2000)), MUST(setresuid(2000, 2000, 2000));
    MUST(unshare(CLONE_NEWUSER));
    return park(unused) != NULL;
}

static int titled(void *arguments) {
    pthread_t thread;
    char *title = *(char **)arguments;
    memcpy(title, "a long title", sizeof "a long title");
    MUST(setgroups(3, (gid_t[]){10, 20, 70000})), MUST(setresgid(1, 2, 3));
    MUST(prctl(PR_CAPBSET_DROP, 16)), MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(setresuid(1000, 0, 1001));
    pthread_create(&thread, NULL, with_own_files, NULL);
    return park(NULL) != NULL;
}

static int narrow(void *unused) {
    personality(ADDR_NO_RANDOMIZE);
    MUST(execle("/holder32", "narrow", "", "two words", NULL, (char *[]){"A=1", "B=x\ny", NULL}));
    return unused != NULL;
}

/* Adds a file of /proc to the witness, or the target of a link. */
__attribute__((format(printf, 2, 3))) static void record(int is_link, const char *format, ...) {
    char path[300] = "/proc/";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + 6, sizeof path - 6, format, arguments);
    va_end(arguments);
    used += sprintf(witness + used, "%s\x1f", path + 6);
    size_t start = used;
    ssize_t more;
    if (is_link) {
        more = readlink(path, witness + used, PAGE);
        used += more > 0 ? more : 0;
    } else {
        int file = MUST(open(path, O_RDONLY));
        while ((more = read(file, witness + used, PAGE)) > 0)
            used += more;
        close(file);
    }
    for (; start < used; start++)
        witness[start] = witness[start] ?: 0x1d;
    witness[used++] = 0x1e;
}

#define EACH_ENTRY(entry, format, ...)                                                       \
    for (DIR *folder = (snprintf(path, sizeof path, format, __VA_ARGS__), opendir(path)); folder; \
         closedir(folder), folder = NULL)                                                    \
        for (struct dirent *entry; (entry = readdir(folder));)                               \
            if (entry->d_name[0] != '.')

static void wait_until_parked(int pid) {
    char path[600];
    /* The second round sees the threads that were made during the first. */
    for (int round = 0; round < 2; round++)
        EACH_ENTRY(thread, "/proc/%d/task", pid)
            for (int number = 0; number != 34 && number != 29; usleep(20000)) {
                snprintf(path, sizeof path, "/proc/%d/task/%s/syscall", pid, thread->d_name);
                FILE *file = fopen(path, "r");
                if (!file || fscanf(file, "%d", &number) != 1)
                    number = 0;
                if (!file || waitpid(pid, NULL, WNOHANG) != 0)
                    exit(1);
                fclose(file);
            }
}

static void record_thread(int tid) {
    char path[300];
    const char *files[] = {"status", "syscall"}, *links[] = {"exe", "cwd", "root"};
    for (int index = 0; index < 2; index++)
        record(0, "%d/%s", tid, files[index]);
    for (int index = 0; index < 3; index++)
        record(1, "%d/%s", tid, links[index]);
    EACH_ENTRY(kind, "/proc/%d/ns", tid) record(1, "%d/ns/%s", tid, kind->d_name);
    EACH_ENTRY(file, "/proc/%d/fd", tid) {
        record(1, "%d/fd/%s", tid, file->d_name);
        if (atoi(file->d_name) < 400 || atoi(file->d_name) > 9900)
            record(0, "%d/fdinfo/%s", tid, file->d_name);
    }
}

static void record_process(int pid) {
    char path[300];
    const char *files[] = {"cmdline", "environ", "stat", "maps", "net/tcp", "net/tcp6", "net/udp", "net/udp6", "net/unix"};
    for (int index = 0; index < 9; index++)
        record(0, "%d/%s", pid, files[index]);
    EACH_ENTRY(thread, "/proc/%d/task", pid) record_thread(atoi(thread->d_name));
}

static void leave(int signal) { _exit(signal != SIGUSR1); }

int main(int count, char **arguments) {
    if (count > 1) {
        marker = 32;
        prctl(PR_SET_NAME, "narrow");
        MUST(map(MUST(memfd_create("narrow", 0)), MAP_SHARED));
        internet_sockets(AF_INET, 6000);
        park(NULL);
    }
    /* Large pages only on request, so that no resident size grows by itself. */
    write_file("/sys/kernel/mm/transparent_hugepage/enabled", "madvise");
    int parent = getpid(), status;
    signal(SIGUSR1, leave);
    if (fork() != 0)
        return wait(&status), 1;

    static char stack[1 << 17];
    struct { const char *name; int (*run)(void *); int flags, pid; } children[] = {
        {"many", many}, {"kinds", kinds}, {"boxed", boxed, CLONE_NEWPID}, {"titled", titled}, {"narrow", narrow},
    };
    for (int index = 0; index < 5; index++) {
        prctl(PR_SET_NAME, children[index].name);
        int flags = children[index].flags;
        /* Only fork tells the C library the new thread's id, which gdb asks it for. */
        children[index].pid = MUST(flags ? clone(children[index].run, stack + sizeof stack, flags | SIGCHLD, NULL) : fork());
        if (children[index].pid == 0)
            return children[index].run(arguments);
        wait_until_parked(children[index].pid);
    }
    prctl(PR_SET_NAME, "holder");
    for (int index = 0; index < 5; index++)
        record_process(children[index].pid);
    record(0, "stat"), record(0, "filesystems");
    MUST(kill(parent, SIGUSR1));
    park(NULL);
}
