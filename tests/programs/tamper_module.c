/* A kernel module that makes each change that `inspect check` looks for, and then spins with
   interrupts off, so that Linux can undo none of them. It uses no kernel headers: load_module.c
   fills in the kernel's symbols, and each STRUCT__MEMBER with that member's offset. */
typedef unsigned long word;
struct link { struct link *next, *previous; };

extern char task_struct__tasks[], module__list[], victim_pid[];
extern word sys_call_table[], idt_table[], init_top_pgt[];
void *find_vpid(int), *pid_task(void *, int);
word *lookup_address(void *, unsigned *), slow_virt_to_phys(void *);

enum { GETPID = 39, VECTOR = 200 };
static word root[512] __attribute__((aligned(4096))), page[512] __attribute__((aligned(4096)));
static int start(void);

/* The loader gives it its real size, and moves `init` to its real place. */
static struct { int (*init)(void); char list[16], name[56], rest[4016]; } this_module
    __attribute__((section(".gnu.linkonce.this_module"), aligned(64), used)) = {start, "", "tamper"};
static const char information[] __attribute__((section(".modinfo"), used)) = "license=GPL\0name=tamper";

static void hook(void) {}

static void unlink(char *structure, char *offset) {
    struct link *link = (struct link *)(structure + (word)offset);
    link->previous->next = link->next;
    link->next->previous = link->previous;
}

#define READ(from) ({ word value; __asm__ volatile("mov %%" from ", %0" : "=r"(value)); value; })
#define WRITE(to, value) __asm__ volatile("mov %0, %%" to : : "r"(value) : "memory")

static int start(void) {
    word address = (word)hook, physical_root = slow_virt_to_phys(root);
    unsigned level;

    __asm__ volatile("cli");
    unlink(pid_task(find_vpid((word)victim_pid), 0), task_struct__tasks);
    unlink((char *)&this_module, module__list);
    *lookup_address(page, &level) &= ~(1ul << 63);

    /* SMEP and SMAP; and CET, with which WP cannot be cleared. */
    WRITE("cr4", READ("cr4") & ~(1ul << 20 | 1ul << 21 | 1ul << 23));
    WRITE("cr0", READ("cr0") & ~(1ul << 16));
    sys_call_table[GETPID] = address;
    idt_table[2 * VECTOR] &= 0xffffffff0000;
    idt_table[2 * VECTOR] |= (address & 0xffff) | address >> 16 << 48;
    idt_table[2 * VECTOR + 1] = address >> 32;
    __asm__ volatile("wrmsr" : : "c"(0xc0000082), "a"(address), "d"(address >> 32));
    for (int index = 256; index < 512; index++)
        ((volatile word *)root)[index] = init_top_pgt[index];
    WRITE("cr3", physical_root);

    /* Without NXE no data can be touched, so the test finds what to expect in R12 to R15. */
    __asm__ volatile("mov %0, %%r12; mov %1, %%r13; mov %2, %%r14; mov %3, %%r15;"
                     "mov $0xc0000080, %%ecx; rdmsr; btr $11, %%eax; wrmsr; 1: pause; jmp 1b"
                     : : "r"(address), "r"(page), "r"(physical_root), "r"(&this_module)
                     : "rax", "rcx", "rdx", "r12", "r13", "r14", "r15", "memory");
    return 0;
}
