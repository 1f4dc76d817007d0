use serde::Serialize;

/// How a victim ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// SIGTERM
    #[value(alias = "sigterm")]
    Stop,
    /// SIGKILL to the victim
    #[value(alias = "sigkill")]
    Kill,
    /// SIGKILL to the first process of the victim's pid namespace
    Container,
    /// The same, where the victim has a forked child
    ContainerFork,
    /// A bad write in host code
    Segfault,
    /// exit(0) without waiting for the GPU
    Exit,
}

impl Way {
    pub fn label(self) -> &'static str {
        match self {
            Self::Stop => "stop (SIGTERM)",
            Self::Kill => "SIGKILL",
            Self::Container => "container killed",
            Self::ContainerFork => "container killed, forked child",
            Self::Segfault => "segfault",
            Self::Exit => "exit(0)",
        }
    }

    pub fn needs_container(self) -> bool {
        matches!(self, Self::Container | Self::ContainerFork)
    }
}
