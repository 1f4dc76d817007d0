#![allow(unsafe_code)]

use std::env;
use std::ffi::CString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use nix::sys::stat::fstat;
use nix::unistd::{self, Gid, Group, Uid};

/// The value of `--user`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    /// No group was given, so the user has all that `/etc/group` lists.
    has_own_groups: bool,
}

impl User {
    /// `UID[:GID]`, as numbers or names. The group defaults to the user's own, or to the same number.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let (user, group) = (user.trim(), group.trim());
        let unknown =
            |name| format!("{name:?} is not a known name or a number; write it like 1000:1000");
        // The highest id means "leave unchanged" to the kernel.
        let number = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);

        let uid = match number(user) {
            Some(id) => Uid::from_raw(id),
            None => unistd::User::from_name(user).ok().flatten().ok_or_else(|| unknown(user))?.uid,
        };
        let gid = match number(group) {
            Some(id) => Gid::from_raw(id),
            None if group.is_empty() => unistd::User::from_uid(uid)
                .ok()
                .flatten()
                .map_or(Gid::from_raw(uid.as_raw()), |entry| entry.gid),
            None => Group::from_name(group).ok().flatten().ok_or_else(|| unknown(group))?.gid,
        };
        Ok(Self { uid, gid, has_own_groups: group.is_empty() })
    }

    /// Makes the command run as this user, with its supplementary groups and `HOME`, as
    /// `docker run --user` does.
    pub fn apply(self, command: &mut Command) {
        let entry_of = |uid| unistd::User::from_uid(uid).ok().flatten();
        let (entry, own) = (entry_of(self.uid), unistd::geteuid());
        let name = entry.as_ref().and_then(|entry| CString::new(&*entry.name).ok());
        let groups = name.filter(|_| self.has_own_groups);
        let groups = groups.and_then(|name| unistd::getgrouplist(&name, self.gid).ok());
        let groups = groups.unwrap_or_default();

        // The container runtime has set `HOME` for the shim's user, unless the image or the
        // operator chose another.
        let home = env::var_os("HOME").filter(|home| !home.is_empty());
        if self.uid != own && home.is_none_or(|it| entry_of(own).is_some_and(|own| own.dir == it)) {
            command.env("HOME", entry.map_or("/".into(), |entry| entry.dir));
        }
        let change = move || {
            // Only root may set the groups, and not in every user namespace.
            let _ = unistd::setgroups(&groups);
            Ok(unistd::setgid(self.gid).and_then(|()| unistd::setuid(self.uid))?)
        };
        // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
        unsafe { command.pre_exec(change) };
    }

    /// Lets the user open `/dev/stdout` and the like. A file, or a terminal that is not a
    /// container's own, belongs to someone else and stays so.
    pub fn take_over_standard_streams(self) {
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            let is_pipe = fstat(stream).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFIFO);
            if is_pipe || process::id() == 1 && stream.is_terminal() {
                // Without `CAP_CHOWN` the user can still use the descriptor itself.
                let _ = unistd::fchown(stream, Some(self.uid), None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::User;

    #[test]
    fn users_as_people_type_them() {
        let ids = |text| User::parse(text).map(|user| (user.uid.as_raw(), user.gid.as_raw()));
        assert_eq!(ids(" 1000 : 50 "), Ok((1000, 50)));
        assert_eq!(ids("54321"), Ok((54321, 54321)));
        assert_eq!(ids("root:root"), Ok((0, 0)));
        for text in ["", "-1", "4294967295", "no-such-user", "0:no-such-group", "1:2:3"] {
            assert!(ids(text).is_err(), "{text}");
        }
    }
}
