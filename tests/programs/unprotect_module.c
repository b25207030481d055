/* A kernel module that switches CR0.WP and CR4.SMEP off with its own `mov`, sleeps, and switches them
   on again. It uses no kernel headers: load_module.c links it. It fails, so that it can be loaded again. */
typedef unsigned long word;

void msleep(unsigned);
static int start(void);

static struct { int (*init)(void); char list[16], name[56], rest[4016]; } this_module
    __attribute__((section(".gnu.linkonce.this_module"), aligned(64), used)) = {start, "", "unprotect"};
static const char information[] __attribute__((section(".modinfo"), used)) = "license=GPL\0name=unprotect";

#define READ(from) ({ word value; __asm__ volatile("mov %%" from ", %0" : "=r"(value)); value; })
#define WRITE(to, value) __asm__ volatile("mov %0, %%" to : : "r"(value) : "memory")

static int start(void) {
    word cr0 = READ("cr0"), cr4 = READ("cr4");

    WRITE("cr0", cr0 & ~(1ul << 16));
    WRITE("cr4", cr4 & ~(1ul << 20));
    msleep(50);
    WRITE("cr0", cr0);
    WRITE("cr4", cr4);
    return -19;
}
