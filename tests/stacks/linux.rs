//! `chains.c` in stock Linux. A boot is slow, so each one serves several tests.

use super::{Shell, assert_nearly_all, chain, hex};
use serde_json::Value;
use std::sync::LazyLock;

/// Each build of the program, with its width.
const BUILDS: [(&str, u64); 4] =
    [("dynamic64", 64), ("static64", 64), ("dynamic32", 32), ("static32", 32)];
const BUILD: &str = "
mkdir -p root/p
build() { name=$1; shift; cc -O2 -g -fomit-frame-pointer \"$@\" $SOURCES/chains.c -o root/p/$name; }
build dynamic64 -pie -fPIE; build static64 -static
build dynamic32 -m32 -pie -fPIE; build static32 -m32 -static
";
const CALLERS: &str = "middle outer main ";

pub struct Recording {
    pub shell: Shell,
    pub samples: Vec<Value>,
}

impl Recording {
    pub fn make(prepare: &str, arguments: &str) -> Self {
        let shell = Shell::new();
        shell.run(&format!("{BUILD}{prepare}"));
        shell.record(arguments);
        Self { samples: shell.script("-e sample"), shell }
    }

    /// The samples of the process `name` that were taken in `function`.
    fn in_function<'a>(
        &'a self,
        name: &'a str,
        function: &'a str,
    ) -> impl Iterator<Item = &'a Value> {
        self.samples
            .iter()
            .filter(move |sample| sample["name"] == name && sample["symbol"] == function)
    }

    #[track_caller]
    pub fn assert_whole_chains(&self, name: &str, bits: u64) {
        let in_program =
            self.samples.iter().filter(|sample| sample["name"] == name && sample["mode"] == "user");
        let (all, in_leaf) = (in_program.count(), self.in_function(name, "leaf").count());
        // The others are in the start-up code, which an emulator has to translate first.
        assert!(in_leaf >= 30, "{name}: only {in_leaf} of {all} samples are named leaf");
        assert_nearly_all(name, self.in_function(name, "leaf"), |sample| {
            let whole = chain(sample).starts_with(&format!("leaf {CALLERS}"))
                && chain(sample).ends_with(" _start");
            whole && sample["stack_cut"] == false && sample["bits"] == bits
        });
    }
}

/// Programs of the host, packed by guestscope. A link gives each run a name of its own.
pub static DWARF: LazyLock<Recording> = LazyLock::new(|| {
    let prepare = "
build unpacked -DUNPACKED -Os -Wl,--hash-style=sysv; gzip root/p/unpacked
build full -Wl,--hash-style=both; mkdir -p symfs/some/where; strip root/p/full -o root/p/stripped; mv root/p/full symfs/some/where
build nameless -pie -fPIE -Wl,--build-id=0x0123456789abcdef; mkdir later; cp root/p/nameless later; strip root/p/nameless
build huge -Wl,--build-id=0xfedcba9876543210; cp root/p/huge later; gzip root/p/huge
build mangled -Dmiddle=_ZN5space6middleEi -Douter=_RNvNtC4tool4part5outer
for name in alpha beta; do build $name.out -Dmiddle=$name -Wl,--build-id=none; done
cat > root/p/run <<'END'
cd /p; gunzip unpacked.gz
for program in dynamic64 static64 dynamic32 static32 unpacked stripped; do ./$program leaf 400; done
ln -s static64 reader64; ./reader64 reader 400
ln -s dynamic32 reader32; ./reader32 reader 400
for mode in clocks filler raiser smashed absent vectors; do ln -s dynamic64 $mode; ./$mode $mode 400; done
for name in alpha beta; do cp $name.out a.out; ./a.out leaf 200; done
./mangled leaf 200
./nameless leaf 200
gunzip huge.gz; truncate -s 16M huge; ./huge leaf 200
ln -s static64 split; ./split split 1500
END";
    let registers = "--user-regs r12,rsi,rip,cs --intr-regs rip,r12,lstar,xmm5,ymm5,st0";
    let files = "--copy root/p:/p --copy /lib32/libc.so.6 --copy /lib/ld-linux.so.2 --symfs symfs --module dummy";
    Recording::make(
        prepare,
        &format!("-F 400 --call-graph dwarf -e probe:ether_setup {registers} {files} -- sh /p/run"),
    )
});

#[test]
fn programs_without_frame_pointers_have_whole_chains() {
    BUILDS.iter().for_each(|&(name, bits)| DWARF.assert_whole_chains(name, bits));
}

#[test]
fn programs_in_a_users_compressed_initrd_need_no_copy_on_the_host() {
    let prepare = "
cat > init.c <<'END'
#include <sys/reboot.h>
#include <sys/wait.h>
#include <unistd.h>
int main(void) {
    char *programs[] = {\"/p/dynamic64\", \"/p/static64\", \"/p/dynamic32\", \"/p/static32\"};
    for (int index = 0; index < 4; index++, wait(0))
        if (!fork()) return execl(programs[index], programs[index], \"leaf\", \"400\", NULL);
    return reboot(RB_POWER_OFF);
}
END
cc -static init.c -o root/init
cp --parents -L $(ldd root/p/dynamic* | grep -o '/lib[^ ]*' | sort -u) root
(cd root; find . | cpio -o -H newc | gzip -1) > initrd.gz; rm -r root";
    let kernel = super::common::stock_kernel();
    let recording = Recording::make(
        prepare,
        &format!(
            "-F 400 --call-graph dwarf --kernel {kernel} --initrd initrd.gz --cmdline pti=on --cpus 2"
        ),
    );
    BUILDS.iter().for_each(|&(name, bits)| recording.assert_whole_chains(name, bits));
}

#[test]
fn a_file_is_found_in_guest_memory_or_by_build_id_in_symfs() {
    DWARF.assert_whole_chains("unpacked", 64);
    DWARF.assert_whole_chains("stripped", 64);
}

#[test]
fn a_replaced_program_without_a_build_id_has_its_own_names() {
    let mut callers: Vec<_> =
        DWARF.in_function("a.out", "leaf").map(|sample| &sample["stack"][1]["symbol"]).collect();
    callers.dedup();
    assert_eq!(callers, ["alpha", "beta"]);
}

#[test]
fn cpp_and_rust_names_are_demangled() {
    assert_nearly_all("mangled", DWARF.in_function("mangled", "leaf"), |sample| {
        chain(sample).starts_with("leaf space::middle")
            && chain(sample).contains(" tool::part::outer main ")
    });
}

#[test]
fn a_system_call_has_kernel_frames_then_user_frames_and_the_users_registers() {
    let cases = [
        ("reader64", 64, "r12", 0x1122_3344_5566_7788, 0x33),
        ("reader32", 32, "rsi", 0x1122_3344, 0x23),
    ];
    for (name, bits, register, mark, cs) in cases {
        let in_read = DWARF
            .samples
            .iter()
            .filter(|sample| sample["name"] == name && chain(sample).contains("read_zero "));
        assert_nearly_all(name, in_read, |sample| {
            let frames = sample["stack"].as_array().unwrap();
            let (kernel, user) = frames
                .split_at(frames.iter().take_while(|frame| frame["mode"] == "kernel").count());
            let (saved, names) = (&sample["user_regs"], chain(sample));
            names.contains(" vfs_read ksys_read ")
                && kernel.last().unwrap()["symbol"].as_str().unwrap().contains("entry_")
                && user.iter().all(|frame| frame["mode"] == "user")
                && names.contains(&format!(" reader {CALLERS}"))
                && (hex(&saved[register]), hex(&saved["cs"]), &saved["rip"])
                    == (mark, cs, &user[0]["ip"])
                && (bits == 32 || sample["regs"]["r12"] != saved["r12"])
                && sample["bits"] == bits
        });
    }
}

#[test]
fn a_kernel_thread_has_a_chain_and_no_user_registers() {
    let own = DWARF.samples.iter().filter(|sample| {
        chain(sample).ends_with(" kernel_init ret_from_fork") && chain(sample).contains("initcall")
    });
    assert_nearly_all("kernel_init", own, |sample| {
        sample["user_regs"].is_null() && sample["stack_cut"] == false
    });
}

#[test]
fn a_chain_passes_through_a_module() {
    let hits = DWARF.shell.script("-e probe");
    let names = hits.iter().map(chain).find(|names| names.contains("dummy_setup")).unwrap();
    assert!(names.starts_with("ether_setup dummy_setup alloc_netdev_mqs "), "{names}");
    assert!(
        names.contains(" do_one_initcall do_init_module ") && names.contains(" do_syscall_64 "),
        "{names}"
    );
}

#[test]
fn libraries_the_vdso_and_signal_handlers_are_named_and_unwound() {
    let in_object = |name: &'static str, object: &'static str, function: &'static str| {
        DWARF.samples.iter().filter(move |sample| {
            let text = |key: &str| sample[key].as_str().unwrap_or_default();
            text("name") == name
                && text("object").ends_with(object)
                && text("symbol").contains(function)
        })
    };
    assert_nearly_all("vdso", in_object("clocks", "[vdso]", "clock_gettime"), |sample| {
        chain(sample).contains(&format!("clock_gettime clocks {CALLERS}"))
    });
    // The C library's `memset` has a name only with its debug package; `clock_gettime` is exported.
    let in_libc = DWARF
        .samples
        .iter()
        .filter(|sample| sample["name"] == "filler" && sample["mode"] == "user");
    assert!(
        in_libc.filter(|sample| chain(sample).contains(&format!(" filler {CALLERS}"))).count()
            >= 10
    );
    assert!(in_object("clocks", "/libc.so.6", "clock_gettime").count() > 0);
    assert_nearly_all("signal", DWARF.in_function("raiser", "leaf"), |sample| {
        chain(sample).starts_with("leaf handler ")
            && chain(sample).contains(&format!(" raise raiser {CALLERS}"))
    });
}

#[test]
fn frames_have_the_lines_of_the_source() {
    let source = include_str!("../programs/chains.c");
    let line = |function: &str| {
        1 + source
            .lines()
            .position(|line| line.contains(&format!("the line of {function}")))
            .unwrap()
    };
    assert_nearly_all("lines", DWARF.in_function("dynamic32", "leaf"), |sample| {
        let outer = &sample["stack"][2];
        sample["line"] == line("leaf")
            && outer["line"] == line("outer")
            && outer["file"].as_str().unwrap().ends_with("/chains.c")
    });
}

#[test]
fn a_corrupt_stack_or_an_absent_page_cuts_the_chain() {
    for name in ["smashed", "absent"] {
        // A few samples come before the damage is done.
        let damaged = DWARF
            .in_function(name, name)
            .skip_while(|sample| sample["stack_cut"] == false)
            .take(20);
        assert_nearly_all(name, damaged, |sample| {
            chain(sample) == name && sample["stack_cut"] == true
        });
    }
}

#[test]
fn vector_registers_and_msrs_hold_what_the_guest_put_there() {
    let entry =
        DWARF.samples.iter().find(|sample| chain(sample).contains("entry_SYSCALL_64")).unwrap();
    let frames = entry["stack"].as_array().unwrap();
    let entry = hex(&frames.iter().rfind(|frame| frame["mode"] == "kernel").unwrap()["ip"]);
    assert_nearly_all(
        "vectors",
        DWARF.in_function("vectors", "vectors").skip(3).take(20),
        |sample| {
            let regs = &sample["regs"];
            let low = "22220000000000001111";
            regs["xmm5"] == format!("0x{low}")
            // The upper half is there if the guest has AVX.
            && [format!("0x{low}"), format!("0x44440000000000003333000000000000{low}")].iter().any(|value| regs["ymm5"] == *value)
            && regs["st0"] == "0x3fff8000000000000000"
            && entry - hex(&regs["lstar"]) < 0x200
        },
    );
}

#[test]
fn time_split_three_to_one_is_reported_so() {
    let report = DWARF.shell.report("--sort symbol --comm split");
    let row = |name: &str| {
        report["symbols"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["symbol"] == name && row["event"] == "timer")
            .unwrap()
    };
    let own = |name| row(name)["self_samples"].as_f64().unwrap();
    let (all, share) = (own("hot") + own("cold"), own("hot") / (own("hot") + own("cold")));
    // Four standard deviations of a binomial share.
    assert!(
        all >= 100.0 && (share - 0.75).abs() < 4.0 * (0.75 * 0.25 / all).sqrt(),
        "{share} of {all}"
    );
    assert_eq!(row("hot")["callers"][0]["symbol"], "split");
    assert!(row("outer")["total_samples"].as_f64().unwrap() >= all);
}

#[test]
fn frame_pointers_and_steps_work_in_a_linux_program() {
    let prepare = "
build framed64 -static -fno-omit-frame-pointer; build framed32 -static -m32 -fno-omit-frame-pointer
cat > stepped.c <<'END'
#include <unistd.h>
__attribute__((noipa)) long sum(long n) {
    long total = 0;
    for (; n; n--) {
        long pid = 39;
        __asm__ volatile(\"syscall\" : \"+a\"(pid) : : \"rcx\", \"r11\");
        __asm__ volatile(\"xor %%eax, %%eax; cpuid; cpuid; cpuid\" : : : \"rax\", \"rbx\", \"rcx\", \"rdx\");
        total += n;
    }
    return total;
}
void _start(void) { _exit(sum(100) != 5050); }
END
cc -O1 -static -nostartfiles stepped.c -o root/p/stepped; rm root/p/static* root/p/dynamic*";
    let script = "/p/framed64 leaf 400; /p/framed32 leaf 400; /p/stepped";
    let recording = Recording::make(
        prepare,
        &format!("--warm -F 400 -g -e step:sum --copy root/p:/p -- sh -c '{script}'"),
    );
    for name in ["framed64", "framed32"] {
        assert_nearly_all(name, recording.in_function(name, "leaf"), |sample| {
            chain(sample).starts_with(&format!("leaf {CALLERS}"))
        });
    }
    let steps = recording.shell.script("-e step");
    assert!(steps.iter().all(|step| step["name"] == "stepped" && step["symbol"] == "sum"));
    assert_eq!(steps.iter().filter(|step| step["instruction"] == "syscall").count(), 100);
    // KVM emulates this one, and has to be kept from handing its trap to the guest.
    assert_eq!(steps.iter().filter(|step| step["instruction"] == "cpuid").count(), 300);
    let last = steps.last().unwrap();
    assert_eq!((last["instruction"].as_str(), hex(&last["regs"]["rax"])), (Some("ret"), 5050));
}
