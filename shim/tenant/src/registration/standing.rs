//! What a tenant does while there is no daemon to ask, by the orders that the last one left.

use std::fs;

use mps_shim_protocol::host::{Admission, Hello, RestrictedTenant};
use mps_shim_protocol::share::Terms;
use mps_shim_serve::orders::Orders;

/// The answers that daemons have given this shim. They are needed because a daemon of the first
/// release leaves no orders in a file.
#[derive(Clone, Default)]
pub struct PastAnswers {
    pub has_any: bool,
    /// The reason, if the last answer was `Cordoned`.
    pub cordon: Option<String>,
    /// The cell that the last grant gave, if any.
    pub cell_directory: Option<String>,
    /// Why the tenant is isolated, if the last grant said that it is.
    pub isolation: Option<String>,
    /// The terms of the last grant.
    pub terms: Option<Terms>,
}

impl PastAnswers {
    pub fn record(&mut self, answer: &Admission) {
        (self.has_any, self.cordon) = (true, None);
        match answer {
            Admission::Cordoned { reason } => self.cordon = Some(reason.clone()),
            Admission::Granted { directory, isolation, terms, .. } => {
                self.terms = terms.as_deref().cloned();
                (self.cell_directory, self.isolation) = (directory.clone(), isolation.clone());
            }
            Admission::Wait { .. } | Admission::Refused { .. } => {}
        }
    }
}

/// What the shim can find out about its own tenant, to tell whether a standing order names it.
pub struct Identity {
    name: Option<String>,
    host_name: String,
    /// The daemon prefers Docker's name for a container to its host name.
    is_in_docker: bool,
    /// Text that has the id of its own container: its cgroups, and the sources of its mounts.
    container_traces: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    Maybe,
    Sure,
}

impl Identity {
    pub fn of_this_process(hello: &Hello) -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::new(hello, &read("/proc/self/mountinfo"), &read("/proc/self/cgroup"))
    }

    fn new(hello: &Hello, mountinfo: &str, cgroups: &str) -> Self {
        // Not the mount points: a process on the host sees every container's id among those.
        let sources = || mountinfo.lines().filter_map(|line| line.split(' ').nth(3));
        let is_docker_s = |source: &str| {
            let parts: Vec<_> = source.rsplit('/').collect();
            matches!(parts[..], ["hostname", _, "containers", ..])
        };
        Self {
            name: hello.name.as_deref().map(str::trim).filter(|it| !it.is_empty()).map(Into::into),
            host_name: hello.host_name.clone(),
            is_in_docker: sources().any(is_docker_s),
            container_traces: sources().chain([cgroups]).collect::<Vec<_>>().join("\n"),
        }
    }

    fn matches(&self, order: &RestrictedTenant) -> Match {
        let is_ours = |id: &String| !id.is_empty() && self.container_traces.contains(id);
        if order.containers.iter().any(is_ours) {
            return Match::Sure;
        }
        let may_have_docker_s_name = self.name.is_none() && self.is_in_docker;
        let name = self.name.as_ref().unwrap_or(&self.host_name);
        // Containers may share a host name, as those on the host's network do.
        let is_same_name =
            *name == order.name && (!may_have_docker_s_name || order.containers.is_empty());
        match &order.project {
            None if is_same_name => Match::Sure,
            Some(project) if *name == format!("{project}/{}", order.name) => Match::Sure,
            _ if is_same_name || may_have_docker_s_name => Match::Maybe,
            _ => Match::No,
        }
    }
}

/// What the orders tell a tenant to do. Each string is the reason, for the log.
#[derive(Debug, PartialEq)]
pub enum Ruling {
    /// Start, in the cell of the last grant if that gave one.
    Start,
    Refused(String),
    Cordoned(String),
    /// Wait for a daemon, up to the start timeout.
    NeedsDaemon(String),
    /// Wait briefly for a daemon, and then start.
    Doubtful(String),
}

pub fn cordon<'a>(orders: &'a Orders, past: &'a PastAnswers) -> Option<&'a String> {
    orders.as_ref().ok().and_then(|orders| orders.cordon.as_ref()).or(past.cordon.as_ref())
}

/// Applies the standing orders. `cell` is the value of `--cell`, and `identity` is called only if
/// some tenant is restricted.
pub fn rule(
    orders: &Orders,
    past: &PastAnswers,
    cell: Option<&str>,
    identity: impl Fn() -> Identity,
) -> Ruling {
    let identity = std::cell::LazyCell::new(identity);
    let is_last_grant = |order: &RestrictedTenant| {
        order.cell_directory.is_some() && order.cell_directory == past.cell_directory
    };
    let fit = |order| if is_last_grant(order) { Match::Sure } else { identity.matches(order) };
    let restricted = orders.iter().flat_map(|orders| &orders.restricted);
    // Of the orders that fit equally well a refusal counts most, and then one already obeyed.
    let closest = restricted
        .map(|order| (fit(order), order))
        .max_by_key(|(fit, order)| (*fit, order.cell_directory.is_none(), is_last_grant(order)));

    match (closest, cordon(orders, past), cell) {
        (Some((Match::Sure, order)), ..) if order.cell_directory.is_none() => {
            Ruling::Refused(order.reason.clone())
        }
        (_, Some(reason), _) => Ruling::Cordoned(reason.clone()),
        (Some((Match::Sure, order)), ..) if is_last_grant(order) => Ruling::Start,
        (Some((Match::Sure, order)), ..) => Ruling::NeedsDaemon(format!(
            "this tenant is isolated, and only the daemon can give it its server ({})",
            order.reason
        )),
        (.., Some(cell)) if past.cell_directory.is_none() => Ruling::NeedsDaemon(format!(
            "only the daemon can give the cell {cell:?} that --cell asks for"
        )),
        (Some((Match::Maybe, order)), ..) => Ruling::Doubtful(format!(
            "an order about the tenant {:?} may be meant for this one",
            order.name
        )),
        _ => orders.as_ref().map_or_else(|why| Ruling::Doubtful(why.clone()), |_| Ruling::Start),
    }
}

#[cfg(test)]
mod tests {
    use mps_shim_protocol::host::StandingOrders;

    use super::Ruling::{Cordoned, Doubtful, NeedsDaemon, Refused, Start};
    use super::*;

    const ON_HOST: &str = "30 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
        90 30 0:50 / /var/lib/docker/containers/abc123/mounts/shm rw - tmpfs shm rw";
    const IN_DOCKER: &str =
        "91 80 8:1 /var/lib/docker/containers/abc123/hostname /etc/hostname rw - ext4 /dev/sda1 rw";

    fn refused(name: &str, project: Option<&str>, containers: &[&str]) -> RestrictedTenant {
        RestrictedTenant {
            name: name.into(),
            project: project.map(Into::into),
            containers: containers.iter().map(|&id| id.into()).collect(),
            cell_directory: None,
            reason: "why".into(),
        }
    }

    fn isolated(name: &str) -> RestrictedTenant {
        RestrictedTenant { cell_directory: Some("c1".into()), ..refused(name, None, &[]) }
    }

    fn orders(cordon: Option<&str>, restricted: &[RestrictedTenant]) -> Orders {
        Ok(StandingOrders {
            cordon: cordon.map(Into::into),
            restricted: restricted.into(),
            has_default_budget: false,
        })
    }

    fn identity(name: Option<&str>, mountinfo: &str) -> Identity {
        let hello =
            Hello { name: name.map(Into::into), host_name: "box".into(), ..Hello::default() };
        Identity::new(&hello, mountinfo, "0::/kubepods/cri-containerd-def456.scope")
    }

    /// For a tenant called `web`.
    fn ruling(orders: Orders, answers: &[Admission], cell: Option<&str>) -> Ruling {
        let mut past = PastAnswers::default();
        answers.iter().for_each(|answer| past.record(answer));
        rule(&orders, &past, cell, || identity(Some("web"), ON_HOST))
    }

    fn granted(cell: &str) -> Admission {
        Admission::Granted {
            directory: Some(cell.into()),
            has_room: true,
            isolation: None,
            terms: None,
        }
    }

    #[test]
    fn an_order_is_matched_by_name_or_by_container() {
        use Match::{Maybe, No, Sure};
        for (name, mounts, order, expected) in [
            (Some("web"), IN_DOCKER, refused("web", None, &["other"]), Sure),
            (Some("web"), IN_DOCKER, refused("db", None, &["other", ""]), No),
            (Some("web"), ON_HOST, refused("box", None, &[]), No),
            (Some("web"), IN_DOCKER, refused("web", Some("shop"), &["other"]), Maybe),
            (Some("web"), IN_DOCKER, refused("web", Some("shop"), &["abc123"]), Sure),
            (Some("shop/web"), ON_HOST, refused("web", Some("shop"), &[]), Sure),
            (Some("blog/web"), ON_HOST, refused("web", Some("shop"), &[]), No),
            (None, ON_HOST, refused("box", None, &["other"]), Sure),
            (None, ON_HOST, refused("db", None, &["abc123"]), No),
            (None, ON_HOST, refused("db", None, &["def456"]), Sure),
            (None, IN_DOCKER, refused("db", None, &["abc123"]), Sure),
            (None, IN_DOCKER, refused("db", None, &["other"]), Maybe),
            (None, IN_DOCKER, refused("box", None, &["other"]), Maybe),
            (None, IN_DOCKER, refused("box", None, &[]), Sure),
        ] {
            assert_eq!(identity(name, mounts).matches(&order), expected, "{name:?}, {order:?}");
        }
    }

    #[test]
    fn an_ordinary_tenant_starts_even_if_it_was_told_to_wait() {
        let (wait, cordoned) =
            (Admission::Wait { reason: "".into() }, Admission::Cordoned { reason: "".into() });
        assert_eq!(ruling(orders(None, &[]), &[cordoned, wait], None), Start);
        assert_eq!(ruling(orders(None, &[isolated("db")]), &[], None), Start);
    }

    #[test]
    fn a_refusal_comes_before_a_cordon_and_a_cordon_before_the_rest() {
        let both = [isolated("web"), refused("web", None, &[])];
        assert_eq!(ruling(orders(Some("x"), &both), &[granted("c1")], None), Refused("why".into()));
        let cordoned = Cordoned("x".into());
        assert_eq!(ruling(orders(Some("x"), &both[..1]), &[granted("c1")], None), cordoned);
        let told = [Admission::Cordoned { reason: "x".into() }];
        assert_eq!(ruling(orders(None, &[]), &told, Some("own")), cordoned);
        assert_eq!(ruling(Err("garbled".into()), &told, None), cordoned);
    }

    #[test]
    fn only_a_cell_that_was_granted_is_entered_with_no_daemon() {
        let isolation = || orders(None, &[isolated("web")]);
        let wait = Admission::Wait { reason: "".into() };
        assert!(matches!(ruling(isolation(), &[], None), NeedsDaemon(_)));
        assert!(matches!(ruling(isolation(), &[granted("c2")], Some("own")), NeedsDaemon(_)));
        assert_eq!(ruling(isolation(), &[granted("c1"), wait], None), Start);
        assert!(matches!(ruling(Err("garbled".into()), &[], Some("own")), NeedsDaemon(_)));
        assert_eq!(ruling(orders(None, &[]), &[granted("c2")], Some("own")), Start);
    }

    #[test]
    fn a_doubt_yields_to_a_certainty() {
        let doubt = refused("web", Some("shop"), &[]);
        assert!(matches!(ruling(Err("garbled".into()), &[], None), Doubtful(_)));
        let both = [doubt, isolated("web")];
        assert!(matches!(ruling(orders(None, &both[..1]), &[], None), Doubtful(_)));
        assert!(matches!(ruling(orders(None, &both), &[], None), NeedsDaemon(_)));
    }
}
