use mps_shim_protocol::status::host::Restriction;

use super::*;
use crate::machine::facts::{ClientId, ShimId, TenantId};
use crate::machine::tests::{Clock, EPOCH, gpu};

struct Bench {
    blame: Blame,
    clock: Clock,
}

/// `project/name` or `name`.
fn name(text: &str) -> TenantName {
    let (project, name) = text.split_once('/').map_or((None, text), |(it, name)| (Some(it), name));
    TenantName { name: name.into(), project: project.map(Into::into) }
}

fn attached(pid: i32, tenant: &str) -> Involved {
    Involved {
        client: ClientId(pid as u64),
        pid,
        tenant: Some((TenantId::WithShim(ShimId(pid as u64)), name(tenant))),
        gpus: Some([gpu(1)].into()),
        arrived: Time::ZERO,
        is_attached: true,
        has_descriptors: true,
        poisoned: None,
        exposure: None,
    }
}

/// Its memory went this long before the bench's first fault.
fn dead(pid: i32, tenant: &str, millis_ago: u64) -> Involved {
    let unmapped = EPOCH - Duration::from_millis(millis_ago);
    Involved { is_attached: false, exposure: Some(unmapped..=unmapped), ..attached(pid, tenant) }
}

impl Bench {
    fn new() -> Self {
        let blame = Blame::new(BTreeMap::new(), VecDeque::new());
        Self { blame, clock: Clock::new("--on-culprit isolate") }
    }

    /// GPU 1 faults, and the log names the first client.
    fn fault(&mut self, clients: &[Involved]) -> Fault {
        let (place, named_pid) = (Place::common(1), Some(clients[0].pid));
        let fault = ServerFault { server: 1, place, named_pid, was_unwatched: false };
        self.clock.turn(|turn| self.blame.open_inquiry(clients, fault, turn));
        self.blame.locate_fault(1, Some(&[gpu(1)].into()));
        self.clock.advance(250).turn(|turn| self.blame.settle(|_| clients.into(), turn));
        self.blame.faults().pop().expect("it has been judged")
    }

    fn make_culprit(&mut self, tenant: &str) {
        (0..2).for_each(|_| _ = self.fault(&[attached(1, tenant)]));
    }

    fn are_isolated<const N: usize>(&self, tenants: [&str; N]) -> [bool; N] {
        let how = |tenant| self.blame.restriction(&name(tenant)).map(|it| it.how);
        tenants.map(|tenant| how(tenant) == Some(Restriction::Isolated))
    }
}

#[test]
fn the_log_is_believed_only_if_no_other_tenant_s_death_could_explain_the_fault() {
    let on_the_other_gpu = Involved { gpus: Some([gpu(2)].into()), ..dead(2, "dead", 100) };
    let cancelled_earlier = Involved { poisoned: Some(Time::ZERO), ..dead(2, "dead", 100) };
    let its_own = Involved { tenant: attached(1, "named").tenant, ..dead(2, "named", 100) };
    for (other, is_believed) in [
        (attached(2, "victim"), true),
        (dead(2, "dead", 600), true),
        (on_the_other_gpu, true),
        (cancelled_earlier, true),
        (its_own, true),
        (dead(2, "dead", 100), false),
        (dead(2, "named", 100), false),
        (Involved { tenant: None, ..dead(2, "", 100) }, false),
    ] {
        let fault = Bench::new().fault(&[attached(1, "named"), other.clone()]);
        assert_eq!(fault.culprit.as_deref(), is_believed.then_some("named"), "{other:?}");
    }
}

#[test]
fn a_suspect_gets_no_record() {
    let mut bench = Bench::new();
    assert_eq!(
        bench.fault(&[attached(1, "named"), dead(2, "lab/idle", 100)]).suspects,
        ["lab/idle"]
    );
    assert!(bench.blame.culprits().is_empty());
}

#[test]
fn a_project_s_blame_is_its_own_and_the_bare_name_stays_in_its_field() {
    let mut bench = Bench::new();
    let fault = bench.fault(&[attached(1, "alpha/worker"), attached(2, "beta/worker")]);
    assert_eq!(
        (fault.culprit.as_deref(), fault.project.as_deref()),
        (Some("worker"), Some("alpha"))
    );
    assert_eq!(
        (fault.victims, fault.victims_with_projects),
        (vec!["worker".into()], vec!["beta/worker".into()])
    );
    bench.fault(&[attached(1, "beta/worker")]);
    assert_eq!(bench.are_isolated(["alpha/worker", "beta/worker"]), [false, false]);
    bench.make_culprit("alpha/worker");
    assert_eq!(bench.are_isolated(["alpha/worker", "beta/worker", "worker"]), [true, false, false]);
}

#[test]
fn a_culprit_with_no_project_does_not_take_the_projects_with_it() {
    let mut bench = Bench::new();
    bench.make_culprit("worker");
    assert_eq!(bench.are_isolated(["worker", "alpha/worker"]), [true, false]);
}

#[test]
fn an_order_for_a_bare_name_covers_every_project() {
    let mut bench = Bench::new();
    bench.make_culprit("alpha/worker");
    bench.blame.isolate("worker");
    assert_eq!(bench.are_isolated(["alpha/worker", "beta/worker", "worker"]), [true; 3]);
    let objection = bench.blame.objection_to_releasing("beta/worker").unwrap();
    assert!(objection.contains("`mps-shim tenant release worker`"), "{objection}");
    bench.blame.release("worker");
    assert!(bench.blame.culprits().is_empty());
}

#[test]
fn the_standing_orders_give_a_restricted_tenant_s_containers() {
    let mut bench = Bench::new();
    let (alpha, beta) = (name("alpha/worker"), name("beta/worker"));
    bench.blame.isolate(" alpha/worker ");
    bench.blame.remember_containers([(&alpha, "a1"), (&beta, "b1"), (&alpha, "a1")].into_iter());
    let [order] = &bench.blame.restricted_tenants()[..] else { panic!() };
    assert_eq!((&order.name, &order.project), (&alpha.name, &alpha.project));
    assert_eq!(order.containers, ["a1"]);
}

#[test]
fn the_way_back_can_be_typed_as_it_is_shown() {
    let advice = records::remedy("-my job");
    assert!(advice.contains("`mps-shim tenant release -- '-my job'`"), "{advice}");
}
