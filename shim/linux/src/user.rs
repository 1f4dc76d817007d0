use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{self, Gid, Group, Uid};

/// The value of `--user`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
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
        Ok(Self { uid, gid })
    }

    /// Also drops supplementary groups, where this process may.
    pub fn apply(self, command: &mut Command) {
        command.uid(self.uid.as_raw()).gid(self.gid.as_raw());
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
