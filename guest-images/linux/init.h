/* What the parts of init share. */
#pragma once
#include "sys.h"

/* The VMM's mailbox device carries the program's streams, so the kernel needs no driver. */
enum { MAILBOX_PORT = 0x0e80, MAILBOX_MAX = 65536 };
enum operation {
	PUT_STDOUT = 1, PUT_STDERR, GET_STDIN, PROGRAM_ENDED, PUT_RESULTS, GET_REQUESTS,
	READY, GET_DATE_AND_SEED, GET_FILES,
};
#define NO_INPUT_YET 0xffffffffu

/* The buffer must be resident: the VMM walks the page tables and cannot take a fault. */
static inline u32 mailbox(enum operation operation, const void *buffer, u64 length)
{
	u32 result;
	__asm__ volatile("inl %%dx, %%eax"
			 : "=a"(result)
			 : "d"(MAILBOX_PORT), "D"((u64)operation), "S"(buffer), "c"(length)
			 : "memory");
	return result;
}

/* Exit statuses, as a shell and guestscope itself use them. */
enum { STILL_RUNNING = -1, SETUP_FAILED = 125, CANNOT_RUN = 126, NOT_FOUND = 127 };

enum order {
	MODULE = 'm', PROGRAM = 'x', ARGUMENT = 'a', VARIABLE = 'e', FOLDER = 'c', RESULTS = 'r',
	ON_CONSOLE = 't', DISK = 'd', KEEP = 'k', AS_INIT = 'i', SHARE = 's', HOST_ROOT = 'h',
	FOLLOW_WINDOW = 'T', OFFER_RESULTS = 'R', WRITES_KEPT = 'W', WARM = 'w',
};

/* init.c. `order` gives the next one of its kind after `previous`, or the first. */
const char *order(enum order kind, const char *previous);
_Noreturn void fail(const char *what, const char *name, long error);
/* relay.c */
int relay(long child, int input, int output, int errors);
/* disk.c */
#define NEW_ROOT "/.guestscope/root"
void mount_disk(void);
void switch_root(void);
void settle_disk(void);
/* host.c */
enum { HOST_POLL_MS = 250 };
int follows_host(void);
int host_wants_results(void);
void follow_host_in_background(void);
long open_terminal(void);
void enter_foreground(long terminal);
/* shares.c */
void mount_host_root(void);
void mount_shares(void);
/* warm.c */
void start_warm(void);
/* files.c */
void send_results(const char *folder);
