//! The programs that pass a signal on to their child's whole process group.
//!
//! Nothing shows that a process has been sent a signal, so they are known by name.

use std::fs;

use crate::entry::Entry;

pub fn signals_a_group(name: &str, entry: Entry) -> bool {
    let read =
        |file| String::from_utf8_lossy(&fs::read(entry.path(file)).unwrap_or_default()).into();
    is_set_to_signal_a_group(name, || [read("cmdline"), read("environ")])
}

/// Whether the program `name` is set up to signal a whole group. `settings` returns its arguments
/// and its environment, with a zero byte after each item.
fn is_set_to_signal_a_group(name: &str, settings: impl FnOnce() -> [String; 2]) -> bool {
    let is_tini = name == "tini" || name.starts_with("tini-") || name == "docker-init";
    if !is_tini && !["catatonit", "podman-init", "dumb-init", "timeout"].contains(&name) {
        return false;
    }
    let [arguments, variables] = settings();
    let is_own = |word: &&str| *word != "--" && (word.starts_with('-') || is_value(word));
    let options = || arguments.split('\0').skip(1).take_while(is_own);
    let has = |short, long| {
        options().any(|word| word == long || is_cluster(word) && word.contains(short))
    };
    let is_set = |start| variables.split('\0').any(|variable| variable.starts_with(start));
    match name {
        "dumb-init" => !has('c', "--single-child") && !is_set("DUMB_INIT_SETSID=0"),
        "timeout" => !has('f', "--foreground"),
        _ => has('g', "-g") || is_tini && is_set("TINI_KILL_PROCESS_GROUP="),
    }
}

fn is_cluster(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|letters| !letters.starts_with('-'))
}

/// Whether the word looks like an option's value, a number or a signal name, and not like a
/// command.
fn is_value(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_digit() || first.is_ascii_uppercase())
}

#[cfg(test)]
mod tests {
    fn signals(line: &str, variables: &str) -> bool {
        let name = line.split(' ').next().unwrap();
        super::is_set_to_signal_a_group(name, || [line.replace(' ', "\0"), variables.into()])
    }

    #[test]
    fn an_init_s_own_options_decide() {
        for line in
            ["tini -g -- sh", "tini -p SIGTERM -sg sh", "dumb-init sh -c x", "timeout 9 sh -f"]
        {
            assert!(signals(line, ""), "{line}");
        }
        for line in
            ["tini -- sh -g", "tini sh -g", "dumb-init -c sh", "timeout --foreground 9 sh", "sh -g"]
        {
            assert!(!signals(line, ""), "{line}");
        }
        assert!(signals("tini sh", "A=1\0TINI_KILL_PROCESS_GROUP=1\0"));
        assert!(!signals("dumb-init sh", "DUMB_INIT_SETSID=0\0"));
    }
}
