/* The little of Linux's x86-64 system-call interface that init needs, in place of a libc. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

enum {
	SYS_read = 0, SYS_write = 1, SYS_open = 2, SYS_close = 3, SYS_stat = 4, SYS_fstat = 5,
	SYS_poll = 7, SYS_mmap = 9, SYS_rt_sigprocmask = 14, SYS_ioctl = 16, SYS_access = 21,
	SYS_dup2 = 33, SYS_socket = 41, SYS_fork = 57, SYS_execve = 59, SYS_exit = 60,
	SYS_wait4 = 61, SYS_kill = 62, SYS_fcntl = 72, SYS_chdir = 80, SYS_mkdir = 83,
	SYS_symlink = 88, SYS_setsid = 112, SYS_chroot = 161, SYS_sync = 162, SYS_mount = 165,
	SYS_umount2 = 166, SYS_sethostname = 170, SYS_ioperm = 173, SYS_getdents64 = 217,
	SYS_signalfd4 = 289, SYS_pipe2 = 293, SYS_finit_module = 313,
	SYS_getpid = 39, SYS_sendfile = 40, SYS_fsync = 74, SYS_rmdir = 84, SYS_unlink = 87,
	SYS_readlink = 89, SYS_setpgid = 109, SYS_rt_sigtimedwait = 128,
	SYS_chmod = 90, SYS_mknod = 133, SYS_clock_settime = 227, SYS_utimensat = 280,
};
enum { ENOENT = 2, EAGAIN = 11, EEXIST = 17, ENODEV = 19, EISDIR = 21, EINVAL = 22 };
enum {
	O_RDONLY = 0, O_WRONLY = 1, O_RDWR = 2, O_CREAT = 0100, O_NONBLOCK = 04000,
	O_DIRECTORY = 0200000, O_CLOEXEC = 02000000,
};
enum { S_IFMT = 0170000, S_IFCHR = 0020000, S_IFDIR = 0040000, S_IFLNK = 0120000 };
enum { DT_DIR = 4, DT_REG = 8 };
enum { SIGKILL = 9, SIGPIPE = 13, SIGCHLD = 17, SIG_SETMASK = 2, WNOHANG = 1 };
enum { POLLIN = 1, POLLOUT = 4, F_SETFL = 4, PROT_READ = 1, MAP_PRIVATE = 2 };
enum { MS_RDONLY = 1, MS_REMOUNT = 32, MS_BIND = 4096, MS_MOVE = 8192, MS_SILENT = 32768 };
enum { TIOCSCTTY = 0x540e, FIONREAD = 0x541b, SIOCSIFFLAGS = 0x8914 };
enum { AF_INET = 2, SOCK_DGRAM = 2, IFF_UP = 1 };
enum { O_NOCTTY = 0400, MNT_DETACH = 2, SIGTERM = 15, SIGTTOU = 22, SIG_BLOCK = 0 };
enum { TCSBRK = 0x5409, TIOCSPGRP = 0x5410, TIOCSWINSZ = 0x5414 };
enum { AT_FDCWD = -100, AT_SYMLINK_NOFOLLOW = 0x100, CLOCK_REALTIME = 0 };
enum { URANDOM_DEVICE = 1 << 8 | 9, RNDADDENTROPY = 0x40085203, RNDRESEEDCRNG = 0x5207 };

struct winsize { u16 rows, columns, pixels[2]; };
struct timespec { long seconds, nanoseconds; };
struct pollfd { int fd; short events, revents; };
struct stat { u64 dev, ino, nlink; u32 mode, uid, gid, pad; u64 rdev, size, rest[11]; };
struct dirent { u64 ino, off; u16 length; u8 type; char name[]; };
struct ifreq { char name[16]; short flags; char rest[22]; };

static inline long syscall6(long number, long a, long b, long c, long d, long e, long f)
{
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return number;
}

/* sys(open, path, flags) gives the result, or minus the errno. */
#define sys(...) SYS_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define SYS_PADDED(name, a, b, c, d, e, f, ...) \
	syscall6(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

static inline u64 length_of(const char *text)
{
	u64 length = 0;
	while (text[length])
		length++;
	return length;
}
