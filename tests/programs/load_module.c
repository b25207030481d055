/* Loads a test module into whichever kernel runs it, by linking it against /proc/kallsyms and the
   kernel's BTF. Before that it prints the tests' witnesses as KEY=VALUE and "ready", and waits for a line. */
#define _GNU_SOURCE
#include <elf.h>
#include <linux/btf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

static struct btf_header *btf;
static char *kallsyms;
static pid_t victim;

static void *slurp(const char *path) {
    size_t room = 32 << 20;
    char *bytes = calloc(room, 1);
    FILE *file = fopen(path, "r");
    if (!file || !fread(bytes, 1, room - 1, file))
        perror(path), exit(1);
    return bytes;
}

/* The offset of a member, or without one the size of the structure. */
static long layout(const char *structure, const char *member) {
    static const int fixed[20] = {[1] = 4, [3] = 12, [14] = 4, [17] = 4};
    static const int each[20] = {[4] = 12, [5] = 12, [6] = 8, [13] = 8, [15] = 12, [19] = 12};
    char *at = (char *)btf + btf->hdr_len + btf->type_off, *end = at + btf->type_len;
    char *names = (char *)btf + btf->hdr_len + btf->str_off;
    while (at < end) {
        struct btf_type *type = (struct btf_type *)at;
        struct btf_member *members = (struct btf_member *)(type + 1);
        int kind = BTF_INFO_KIND(type->info), count = BTF_INFO_VLEN(type->info);
        if (kind == BTF_KIND_STRUCT && !strcmp(names + type->name_off, structure)) {
            if (!member)
                return type->size;
            for (int index = 0; index < count; index++)
                if (!strcmp(names + members[index].name_off, member))
                    return BTF_MEMBER_BIT_OFFSET(members[index].offset) / 8;
        }
        at += sizeof *type + fixed[kind] + count * each[kind];
    }
    fprintf(stderr, "no struct %s with that member\n", structure);
    exit(1);
}

static unsigned long resolve(const char *name) {
    char structure[64], pattern[128];
    const char *split = strstr(name, "__");
    if (!strcmp(name, "victim_pid"))
        return victim;
    if (split) {
        sprintf(structure, "%.*s", (int)(split - name), name);
        return layout(structure, split + 2);
    }
    sprintf(pattern, " %s\n", name);
    char *found = strstr(kallsyms, pattern);
    if (!found)
        fprintf(stderr, "no symbol %s\n", name), exit(1);
    return strtoul(found - 18, NULL, 16);
}

/* Returns the file's length. */
static size_t link_module(char *file) {
    Elf64_Ehdr *header = (Elf64_Ehdr *)file;
    Elf64_Shdr *sections = (Elf64_Shdr *)(file + header->e_shoff);
    for (Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        char *name = file + sections[header->e_shstrndx].sh_offset + section->sh_name;
        void *data = file + section->sh_offset;
        if (!strcmp(name, ".gnu.linkonce.this_module"))
            section->sh_size = layout("module", NULL);
        if (!strcmp(name, ".rela.gnu.linkonce.this_module"))
            ((Elf64_Rela *)data)->r_offset = layout("module", "init");
        if (section->sh_type != SHT_SYMTAB)
            continue;
        for (Elf64_Sym *symbol = (Elf64_Sym *)data + 1; (void *)symbol < data + section->sh_size; symbol++)
            if (symbol->st_shndx == SHN_UNDEF) {
                symbol->st_value = resolve(file + sections[section->sh_link].sh_offset + symbol->st_name);
                symbol->st_shndx = SHN_ABS;
            }
    }
    return header->e_shoff + header->e_shnum * sizeof *sections;
}

int main(int count, char **arguments) {
    struct utsname system;
    prctl(PR_SET_NAME, "victim");
    if ((victim = fork()) == 0)
        for (;;)
            pause();
    prctl(PR_SET_NAME, "loader");
    btf = slurp("/sys/kernel/btf/vmlinux");
    kallsyms = slurp("/proc/kallsyms");
    char *module = slurp(arguments[count - 1]);
    size_t length = link_module(module);

    uname(&system);
    printf("victim=%d\nloader=%d\nrelease=%s\n", victim, getpid(), system.release);
    printf("arguments=%lu\ninit_task=%#lx\n", (unsigned long)arguments[0], resolve("init_task"));
    printf("task_size=%ld\ncomm_offset=%ld\n", layout("task_struct", NULL), layout("task_struct", "comm"));
    puts("ready");
    fflush(stdout);
    getchar();
    syscall(SYS_init_module, module, length, "");
    perror("init_module");
    return 1;
}
