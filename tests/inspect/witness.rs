//! What `programs/holder.c` has copied from its guest's /proc.

use crate::target::Target;
use std::collections::BTreeMap;

pub const NAMES: [&str; 5] = ["many", "kinds", "boxed", "titled", "narrow"];

/// Each file's contents or link, by its path below /proc.
pub struct Witness(BTreeMap<String, String>);

impl Witness {
    pub fn of(target: &Target) -> Self {
        let pid = &target.process("holder")["pid"];
        let text = target.text(&format!("read witness 1M --raw --skip-absent --pid {pid}"));
        let records = text.split('\0').next().unwrap().split_terminator('\x1e');
        let pairs = records.map(|record| record.split_once('\x1f').unwrap());
        Self(pairs.map(|(path, text)| (path.into(), text.replace('\x1d', "\0"))).collect())
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> &str {
        self.0.get(path).unwrap_or_else(|| panic!("the witness has no {path}"))
    }

    /// The entries of a folder, by name.
    pub fn folder(&self, path: &str) -> BTreeMap<&str, &str> {
        let start = format!("{path}/");
        let later = self.0.range(start.clone()..);
        later.map_while(|(path, text)| Some((path.strip_prefix(&start)?, text.as_str()))).collect()
    }

    /// The value of a `key: value` line.
    #[track_caller]
    pub fn field(&self, path: &str, key: &str) -> &str {
        let value = self.get(path).lines().find_map(|line| line.strip_prefix(&format!("{key}:")));
        value.unwrap_or_else(|| panic!("no {key} in {path}")).trim()
    }

    /// The ids of the threads with this name, the process's own first.
    pub fn threads(&self, name: &str) -> Vec<u64> {
        let statuses = self.0.keys().filter(|path| path.ends_with("/status"));
        let named = statuses.filter(|path| self.field(path, "Name") == name);
        let mut ids: Vec<u64> =
            named.map(|path| self.field(path, "Pid").parse().unwrap()).collect();
        ids.sort_unstable();
        ids
    }

    pub fn pid(&self, name: &str) -> u64 {
        self.threads(name)[0]
    }

    pub fn has_text(&self, text: &str) -> bool {
        self.0.values().any(|contents| contents.contains(text))
    }
}
