/*
 * Process 1 of the `linux` image. It mounts the usual file systems, loads modules, runs one
 * command and tells the VMM how that ended.
 *
 * Its orders are in /.guestscope/orders: strings ended by NUL, each starting with a letter.
 * src/image/linux.rs writes them.
 */
#include "init.h"

static const char *orders, *orders_end;

const char *order(enum order kind, const char *previous)
{
	const char *at = previous ? previous + length_of(previous) + 1 : orders;
	for (; at < orders_end; at += length_of(at) + 1)
		if (*at == (char)kind)
			return at + 1;
	return 0;
}

static u64 describe(char line[static 512], const char *what, const char *name, long error)
{
	static const char *const meanings[] = {
		[2] = " (no such file)", [8] = " (not in a format that this kernel runs)",
		[12] = " (out of memory)", [13] = " (permission denied)", [19] = " (no such device)",
		[22] = " (invalid)", [28] = " (no space left)", [30] = " (read-only)",
		[38] = " (not in this kernel)",
	};
	u64 code = -error;
	const char *meaning = code < sizeof meanings / sizeof *meanings ? meanings[code] : 0;
	char number[] = { '0' + code / 100 % 10, '0' + code / 10 % 10, '0' + code % 10, 0 };
	const char *parts[] = {
		"guestscope: in the guest, cannot ", what, " ", name,
		": errno ", number + (code < 100) + (code < 10), meaning ? meaning : "",
	};
	u64 length = 0;
	for (u64 i = 0; i < sizeof parts / sizeof *parts; i++)
		for (const char *c = parts[i]; *c && length < 511; c++)
			line[length++] = *c;
	line[length++] = '\n';
	return length;
}

_Noreturn void fail(const char *what, const char *name, long error)
{
	char line[512];
	mailbox(PUT_STDERR, line, describe(line, what, name, error));
	for (;;)
		mailbox(PROGRAM_ENDED, 0, SETUP_FAILED);
}

static void read_orders(void)
{
	static const char path[] = "/.guestscope/orders";
	struct stat status;
	long file = sys(open, path, O_RDONLY), error = file < 0 ? file : sys(fstat, file, &status);
	if (error < 0)
		fail("read", path, error);
	long address = sys(mmap, 0, status.size, PROT_READ, MAP_PRIVATE, file, 0);
	if (address < 0)
		fail("map", path, address);
	orders = (const char *)address;
	orders_end = orders + status.size;
	sys(close, file);
}

/* A kernel may be built without any of these, and a program may well run without them. */
static void mount_system(void)
{
	static const char *const mounts[][2] = {
		{ "proc", "/proc" }, { "sysfs", "/sys" }, { "devtmpfs", "/dev" },
		{ "devpts", "/dev/pts" }, { "tmpfs", "/dev/shm" },
	};
	static const char *const links[][2] = {
		{ "/proc/self/fd", "/dev/fd" }, { "fd/0", "/dev/stdin" },
		{ "fd/1", "/dev/stdout" }, { "fd/2", "/dev/stderr" },
	};

	for (u64 i = 0; i < sizeof mounts / sizeof *mounts; i++) {
		sys(mkdir, mounts[i][1], 0755);
		sys(mount, mounts[i][0], mounts[i][1], mounts[i][0]);
	}
	for (u64 i = 0; i < sizeof links / sizeof *links; i++)
		sys(symlink, links[i][0], links[i][1]);
}

static void start_network(void)
{
	static struct ifreq loopback = { .name = "lo", .flags = IFF_UP };
	long socket = sys(socket, AF_INET, SOCK_DGRAM);

	sys(sethostname, "guest", 5);
	sys(ioctl, socket, SIOCSIFFLAGS, &loopback);
	sys(close, socket);
}

static void load_modules(void)
{
	for (const char *path = 0; (path = order(MODULE, path));) {
		long file = sys(open, path, O_RDONLY);
		long error = file < 0 ? file : sys(finit_module, file, "", 0);
		if (error < 0 && error != -EEXIST)
			fail("load the module", path, error);
		sys(close, file);
	}
}

static u64 collect(enum order kind, const char **list)
{
	u64 count = 0;
	for (const char *text = 0; (text = order(kind, text)); count++)
		if (list)
			list[count] = text;
	if (list)
		list[count] = 0;
	return count;
}

static _Noreturn void become_program(void)
{
	const char *arguments[collect(ARGUMENT, 0) + 1], *variables[collect(VARIABLE, 0) + 1];
	long error = -ENOENT;
	u64 no_signals = 0;
	char line[512];

	collect(ARGUMENT, arguments);
	collect(VARIABLE, variables);
	sys(ioperm, MAILBOX_PORT, 4, 0);
	sys(rt_sigprocmask, SIG_SETMASK, &no_signals, 0, sizeof no_signals);
	if (!order(AS_INIT, 0))
		sys(chdir, order(FOLDER, 0));
	/* As a shell does for PATH, try each place; `access` keeps failed execs out of the trace. */
	for (const char *path = 0; error == -ENOENT && (path = order(PROGRAM, path));)
		if (sys(access, path, 0) == 0)
			error = sys(execve, path, arguments, variables);
	if (order(AS_INIT, 0)) {
		sys(ioperm, MAILBOX_PORT, 4, 1);
		fail("run the disk's", arguments[0], error);
	}
	sys(write, 2, line, describe(line, "run", arguments[0], error));
	for (;;)
		sys(exit, error == -ENOENT ? NOT_FOUND : CANNOT_RUN);
}

static int run_program(void)
{
	int on_console = order(ON_CONSOLE, 0) != 0, pipes[3][2] = { { -1, -1 }, { -1, -1 }, { -1, -1 } };
	u64 blocked = 1ul << (SIGCHLD - 1) | 1ul << (SIGPIPE - 1);
	long error;

	sys(rt_sigprocmask, SIG_SETMASK, &blocked, 0, sizeof blocked);
	for (int i = 0; i < 3 && !on_console; i++)
		if ((error = sys(pipe2, pipes[i], O_CLOEXEC)) < 0)
			fail("make", "a pipe", error);
	long terminal = on_console ? open_terminal() : -1;
	if (follows_host() && host_wants_results())
		return STILL_RUNNING;
	long child = sys(fork);
	if (child < 0)
		fail("start", "the program", child);
	if (child == 0) {
		if (on_console)
			enter_foreground(terminal);
		else
			sys(setsid);
		for (int i = 0; i < 3; i++)
			sys(dup2, on_console ? terminal : pipes[i][i != 0], i);
		become_program();
	}
	for (int i = 0; i < 3; i++)
		sys(close, pipes[i][i != 0]);
	int status = relay(child, pipes[0][1], pipes[1][0], pipes[2][0]);
	/* This is tcdrain. */
	if (on_console && status != STILL_RUNNING)
		sys(ioctl, terminal, TCSBRK, 1);
	return status;
}

__attribute__((force_align_arg_pointer)) _Noreturn void _start(void)
{
	static const char no_ports[] = "guestscope: this kernel needs CONFIG_X86_IOPL_IOPERM\n";
	long error;

	/* Keep descriptors 0 to 2 taken even if the kernel found no console. */
	for (long file = 0; file >= 0 && file < 2;)
		file = sys(open, "/", O_RDONLY | O_CLOEXEC);
	if (sys(ioperm, MAILBOX_PORT, 4, 1) < 0) {
		sys(write, 2, no_ports, sizeof no_ports - 1);
		sys(exit, SETUP_FAILED);
	}
	read_orders();
	mount_system();
	start_network();
	load_modules();
	if (order(WARM, 0)) {
		start_warm();
		read_orders();
	}
	if (order(HOST_ROOT, 0))
		mount_host_root();
	if (order(DISK, 0))
		mount_disk();
	if (order(HOST_ROOT, 0) || order(DISK, 0)) {
		switch_root();
		mount_system();
	}
	mount_shares();
	if (order(HOST_ROOT, 0) && (error = sys(chdir, order(FOLDER, 0))) < 0)
		fail("start in", order(FOLDER, 0), error);
	if (order(AS_INIT, 0) && follows_host())
		follow_host_in_background();
	if (order(AS_INIT, 0))
		become_program();
	int status = run_program();
	send_results(order(RESULTS, 0));
	/* A dump at the timeout should still have the program in it. */
	if (order(WRITES_KEPT, 0) || (order(DISK, 0) && status != STILL_RUNNING))
		settle_disk();
	for (;;)
		mailbox(PROGRAM_ENDED, 0, status);
}
