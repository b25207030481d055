/*
 * A warm start. The VMM saves the machine at the first READY, and each run goes on from there with
 * a date, a seed and files of its own. The files are cpio archives, which src/image/warm.rs makes.
 */
#include "init.h"

#define RANDOM "/.guestscope/random"

enum { SEED_BYTES = 64, MAX_PATH = 4096 };
/* The fields of a `newc` header, each eight hex digits, after six bytes of magic. */
enum field { MODE = 1, TIME = 5, SIZE = 6, NAME_SIZE = 11 };
enum { HEADER_BYTES = 110 };

static char received[MAILBOX_MAX];
static u32 received_at, received_end;

/* The date comes in the same call as the seed. Without the reseed, every run would get the same numbers. */
static void set_clock_and_seed(void)
{
	struct {
		struct timespec now;
		int entropy_bits, seed_bytes;
		u8 seed[SEED_BYTES];
	} start;
	long error;

	for (u64 i = 0; i < sizeof start; i++)
		((volatile char *)&start)[i] = 0;
	if (mailbox(GET_DATE_AND_SEED, &start, sizeof start) != sizeof start)
		fail("read", "the date and the seed", -EINVAL);
	if ((error = sys(clock_settime, CLOCK_REALTIME, &start.now)) < 0)
		fail("set", "the clock", error);
	/* The kernel may have no devtmpfs. */
	sys(mknod, RANDOM, S_IFCHR | 0600, URANDOM_DEVICE);
	long device = sys(open, RANDOM, O_RDONLY);
	error = device < 0 ? device : sys(ioctl, device, RNDADDENTROPY, &start.entropy_bits);
	if (error < 0 || (error = sys(ioctl, device, RNDRESEEDCRNG)) < 0)
		fail("reseed", "the random generator", error);
	sys(close, device);
	sys(unlink, RANDOM);
}

static int has_more(void)
{
	if (received_at == received_end) {
		received_at = 0;
		received_end = mailbox(GET_FILES, received, sizeof received);
	}
	return received_at < received_end;
}

/* Passes on the next `length` bytes: to `memory` if there is any, else to `file`. */
static long take(u64 length, char *memory, long file)
{
	while (length > 0) {
		if (!has_more())
			fail("read", "the program's files", -EINVAL);
		long count = received_end - received_at < length ? received_end - received_at : length;
		if (memory)
			for (long i = 0; i < count; i++)
				*memory++ = ((volatile char *)received)[received_at + i];
		else if ((count = sys(write, file, received + received_at, count)) < 0)
			return count;
		received_at += count;
		length -= count;
	}
	return 0;
}

static void skip_padding(u64 length)
{
	char padding[4];
	take(-length % 4, padding, -1);
}

static u64 field(const char *header, enum field index)
{
	u64 value = 0;
	for (const char *digit = header + 6 + 8 * index; digit < header + 14 + 8 * index; digit++)
		value = value << 4 | (*digit <= '9' ? *digit - '0' : *digit - 'a' + 10);
	return value;
}

/* As when the kernel unpacks an initramfs, an entry replaces what is in its place. */
static long make(const char *path, u64 mode, u64 size)
{
	static char target[MAX_PATH];
	long error;

	if (sys(unlink, path) == -EISDIR && (mode & S_IFMT) != S_IFDIR)
		sys(rmdir, path);
	if ((mode & S_IFMT) == S_IFLNK) {
		if (size >= sizeof target)
			return -EINVAL;
		take(size, target, -1);
		target[size] = 0;
		return sys(symlink, target, path);
	}
	if ((mode & S_IFMT) == S_IFDIR) {
		sys(mkdir, path, 0700);
	} else {
		long file = sys(open, path, O_WRONLY | O_CREAT, 0600);
		if ((error = file < 0 ? file : take(size, 0, file)) < 0)
			return error;
		sys(close, file);
	}
	return sys(chmod, path, mode & ~S_IFMT);
}

static void unpack_entry(void)
{
	static char header[HEADER_BYTES], path[MAX_PATH] = "/";

	take(sizeof header, header, -1);
	u64 mode = field(header, MODE), size = field(header, SIZE), name_size = field(header, NAME_SIZE);
	if (name_size >= sizeof path)
		fail("unpack", "a file with so long a name", -EINVAL);
	take(name_size, path + 1, -1);
	skip_padding(sizeof header + name_size);
	/* The entry that ends an archive has no mode. */
	if (mode == 0)
		return;
	long error = make(path, mode, size);
	if (error < 0)
		fail("unpack", path, error);
	skip_padding(size);
	struct timespec times[2] = { { field(header, TIME), 0 }, { field(header, TIME), 0 } };
	sys(utimensat, AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

void start_warm(void)
{
	/* The VMM can write only to pages that are there. */
	for (u64 i = 0; i < sizeof received; i++)
		if (i % 4096 == 0 || i == sizeof received - 1)
			((volatile char *)received)[i] = 0;
	mailbox(READY, 0, 0);
	set_clock_and_seed();
	while (has_more())
		unpack_entry();
	/* A recording starts here. */
	mailbox(READY, 0, 0);
}
