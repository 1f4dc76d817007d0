//! A `docker run` command line, read as Docker reads it.

use std::fmt::Display;
use std::slice::Iter;

use super::Error;
use super::flags::{Flag, Kind, kind, usual_name};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// The command is `docker create`, and not `docker run`.
    pub only_creates: bool,
    pub flags: Vec<Flag>,
    /// The whole entrypoint, although `--entrypoint` has room for only its first word.
    pub entrypoint: Vec<String>,
    pub image: String,
    pub command: Vec<String>,
}

impl Run {
    /// `None` if the arguments ask for help.
    pub fn parse(arguments: &[String]) -> Result<Option<Self>, Error> {
        let mut run = Self::default();
        let mut words = arguments.iter();
        let image = loop {
            let Some(word) = words.next() else { break None };
            if word == "--" {
                break words.next();
            } else if let Some(long) = word.strip_prefix("--") {
                run.read_long(long, &mut words)?;
            } else if let Some(letters) = word.strip_prefix('-') {
                run.read_short(letters, &mut words)?;
            } else {
                break Some(word);
            }
        };
        if run.last("help").is_some_and(Flag::is_on) {
            return Ok(None);
        }
        let image = image.filter(|name| !name.is_empty() && !name.starts_with('-'));
        run.image = image.ok_or(Error::NoImage)?.clone();
        run.command = words.cloned().collect();
        Ok(Some(run))
    }

    fn read_long(&mut self, option: &str, words: &mut Iter<String>) -> Result<(), Error> {
        let (name, value) = option.split_once('=').map_or((option, None), |(a, b)| (a, Some(b)));
        self.read(usual_name(name).filter(|_| name.len() > 1).unwrap_or(name), value, words)
    }

    /// `-it`, `-p80`, `-p=80`, or `-itp 80`.
    fn read_short(&mut self, letters: &str, words: &mut Iter<String>) -> Result<(), Error> {
        let unknown = || Error::UnknownFlag(format!("-{letters}"));
        let (letter, rest) = letters.split_at_checked(1).ok_or_else(unknown)?;
        let name = usual_name(letter).ok_or_else(unknown)?;
        match (rest, rest.strip_prefix('=')) {
            ("", _) => self.read(name, None, words),
            (_, Some(value)) => self.read(name, Some(value), words),
            (more, None) if kind(name) == Some(Kind::Switch) => {
                self.add(name, "true");
                self.read_short(more, words)
            }
            (value, None) => self.read(name, Some(value), words),
        }
    }

    fn read(
        &mut self,
        name: &str,
        attached: Option<&str>,
        words: &mut Iter<String>,
    ) -> Result<(), Error> {
        let value = match (kind(name), attached) {
            (Some(Kind::Switch), None | Some("1" | "t" | "T" | "true" | "True" | "TRUE")) => "true",
            (Some(Kind::Switch), Some("0" | "f" | "F" | "false" | "False" | "FALSE")) => "false",
            (Some(Kind::Switch), Some(value)) => {
                return Err(Flag { name: name.into(), value: value.into() }.not_like("true"));
            }
            (_, Some(value)) => value,
            (Some(_), None) => words.next().ok_or(Error::NoValue(name.into()))?,
            (None, None) => return Err(Error::UnknownFlag(format!("--{name}"))),
        };
        self.add(name, value);
        Ok(())
    }

    pub fn add(&mut self, name: &str, value: impl ToString) {
        self.flags.push(Flag { name: name.into(), value: value.to_string() });
    }

    pub fn set_variable(&mut self, name: &str, value: impl Display) {
        self.unset_variable(name);
        self.add("env", format!("{name}={value}"));
    }

    pub fn unset_variable(&mut self, name: &str) {
        self.flags.retain(|flag| flag.name != "env" || flag.pair().0 != name);
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &Flag> {
        self.flags.iter().filter(move |flag| flag.name == name)
    }

    /// The last use of an option, which is the one that counts if the option takes a single value.
    pub fn last(&self, name: &str) -> Option<&Flag> {
        self.all(name).last()
    }

    pub fn take(&mut self, name: &str) -> Vec<Flag> {
        self.flags.extract_if(.., |flag| flag.name == name).collect()
    }

    /// The words that follow `docker run`, grouped as they would be on lines.
    pub fn lines(&self) -> Vec<Vec<String>> {
        let mut lines: Vec<_> = self.flags.iter().map(Flag::words).collect();
        let mut last = vec![self.image.clone()];
        if let Some((program, arguments)) = self.entrypoint.split_first() {
            lines.push(vec!["--entrypoint".into(), program.clone()]);
            last.extend_from_slice(arguments);
        }
        last.extend_from_slice(&self.command);
        lines.push(last);
        lines
    }

    pub fn verb(&self) -> &'static str {
        if self.only_creates { "create" } else { "run" }
    }

    /// For a service, a job or a pod: the container's name, or else the image's.
    pub fn title(&self) -> String {
        let image = self.image.split('@').next().and_then(|name| name.rsplit('/').next());
        let name =
            self.name().or(image.and_then(|name| name.split(':').next())).unwrap_or("tenant");
        name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c), "-")
    }

    pub fn name(&self) -> Option<&str> {
        self.last("name").map(|flag| flag.value.as_str()).filter(|name| !name.is_empty())
    }

    pub fn arguments(&self) -> Vec<String> {
        [vec![self.verb().into()], self.lines().concat()].concat()
    }
}

#[cfg(test)]
impl Run {
    pub fn from_line(line: &str) -> Result<Self, Error> {
        Ok(Self::parse(&shlex::split(line).unwrap())?.unwrap())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_spelling_of_an_option_is_read() {
        for (typed, meant) in [
            ("-it img", "--interactive --tty img"),
            ("-dp80:80 -eA=b -u=7 img", "--detach --publish 80:80 --env A=b --user 7 img"),
            ("-ith box img", "--interactive --tty --hostname box img"),
            ("--net=host --init=0 -t=false img", "--network host --init=false --tty=false img"),
            ("--name --rm img", "--name --rm img"),
            ("--brand-new=1 img", "--brand-new=1 img"),
            ("--rm -- img -it --help -- x", "--rm img -it --help -- x"),
        ] {
            assert_eq!(Run::from_line(typed).unwrap().lines().concat().join(" "), meant);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (typed, complaint) in [
            ("--rmm img", "\"--rmm\" is no known option"),
            ("-iz img", "\"-z\" is no known option"),
            ("-ip", "--publish needs a value"),
            ("--rm=maybe img", "--rm \"maybe\" is not understood"),
            ("--name img", "no image"),
        ] {
            let error = Run::from_line(typed).unwrap_err().to_string();
            assert!(error.contains(complaint), "{typed}: {error}");
        }
    }

    proptest! {
        #[test]
        fn what_is_written_reads_back(words in prop::collection::vec("-{0,2}(rm|env|[itepé=]{0,4})=?.?", 0..6)) {
            if let Ok(Some(run)) = Run::parse(&words) {
                prop_assert_eq!(Run::parse(&run.lines().concat()).unwrap(), Some(run));
            }
        }
    }
}
