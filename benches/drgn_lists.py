"""drgn's side of benches/inspect.rs: drgn_lists.py ps|files|sockets CORE VMLINUX."""

import sys
from collections.abc import Iterator

import drgn
from drgn.helpers.linux.fs import d_path, for_each_file
from drgn.helpers.linux.mm import cmdline, task_rss
from drgn.helpers.linux.pid import for_each_task

SOCKFS_MAGIC = 0x534F434B


def ps(task: drgn.Object) -> Iterator[list[object]]:
    row: list[object] = [int(task.real_parent.tgid), int(task.real_cred.uid.val), int(task.start_boottime)]
    if task.mm:
        row += [task_rss(task).total, d_path(task.mm.exe_file.f_path), cmdline(task)]
    yield row


def files(task: drgn.Object) -> Iterator[list[object]]:
    if task.mm:
        for path in task.mm.exe_file.f_path, task.fs.pwd, task.fs.root:
            yield [d_path(path)]
        for fd, file in for_each_file(task):
            yield [fd, int(file.f_flags), int(file.f_pos), d_path(file.f_path)]


def sockets(task: drgn.Object) -> Iterator[list[object]]:
    for fd, file in for_each_file(task):
        if file.f_inode.i_sb.s_magic == SOCKFS_MAGIC:
            sock = drgn.cast("struct socket *", file.private_data).sk.member_("__sk_common")
            members = "family", "state", "rcv_saddr", "num", "daddr", "dport"
            yield [fd, int(file.f_inode.i_ino), *(int(sock.member_(f"skc_{it}")) for it in members)]


question, core, vmlinux = sys.argv[1:]
program = drgn.Program()
program.set_core_dump(core)
program.load_debug_info([vmlinux])
rows = {"ps": ps, "files": files, "sockets": sockets}[question]
for task in for_each_task(program):
    if task.pid == task.tgid:
        for row in rows(task):
            print(int(task.pid), task.comm.string_(), *row)
