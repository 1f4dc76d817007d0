//! Tells the machine what happens, and carries out what it decides. All of it runs on one thread.

mod adoption;
mod clients;
mod directory;
mod identity;
mod listeners;
mod orders;
pub mod orphans;
mod servers;
mod shims;
mod store;
mod trial;

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_mps::gpus::Card;
use mps_shim_mps::usage;
use mps_shim_protocol::Gpu;
use mps_shim_serve::notify;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{MissedTickBehavior, interval, sleep};

use self::clients::Followed;
use self::directory::Root;
use self::listeners::Listener;
use self::servers::{LogWatch, Running};
use self::shims::Link;
use self::store::Store;
use crate::machine::{Action, ClientId, Event, Group, Machine, ServerId, ShimId, Time};
use crate::options::Rules;

const MEND_INTERVAL: Duration = Duration::from_secs(1);

pub struct Host {
    pub rules: Rules,
    machine: RefCell<Machine>,
    root: Root,
    store: RefCell<Store>,
    servers: RefCell<BTreeMap<ServerId, Running>>,
    clients: RefCell<BTreeMap<ClientId, Followed>>,
    shims: RefCell<BTreeMap<ShimId, Link>>,
    listeners: RefCell<Vec<Listener>>,
    logs: LogWatch,
    shims_met: Cell<u64>,
    epoch: (Instant, Time),
    stepped: Notify,
    sampled: Notify,
    is_sampler_failing: Cell<bool>,
    /// Why no GPU can be served.
    failure: RefCell<Option<String>>,
    has_ended: Cell<bool>,
}

impl Host {
    pub async fn new(
        path: &Path,
        groups: Vec<Vec<Card>>,
        rules: Rules,
    ) -> Result<Rc<Self>, Failure> {
        let root = Root::claim(path, groups.clone())?;
        let found = adoption::find(&root);
        root.lay_out(&found.iter().map(|(it, _)| it).collect::<Vec<_>>()).await?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let groups = (0..).zip(groups).map(|(index, cards)| Group::new(cards, root.pipes(index)));
        // Should the directory be deleted and taken by another daemon, its servers get other names.
        let first_server = 100_000 + (RandomState::new().hash_one(()) % 800_000) as u32;
        let (store, stored) = Store::open(root.path());
        let host = Rc::new(Self {
            rules,
            machine: Machine::new(rules, groups.collect(), first_server, now).into(),
            store: store.into(),
            root,
            servers: RefCell::default(),
            clients: RefCell::default(),
            shims: RefCell::default(),
            listeners: RefCell::default(),
            logs: LogWatch::new(),
            shims_met: Cell::default(),
            epoch: (Instant::now(), now),
            stepped: Notify::new(),
            sampled: Notify::new(),
            is_sampler_failing: Cell::default(),
            failure: RefCell::default(),
            has_ended: Cell::default(),
        });
        let adopted = found.into_iter().map(|(server, daemon)| host.adopt(server, daemon));
        let adopted = adopted.collect::<Result<_, _>>()?;
        host.machine.borrow_mut().restore(stored, adopted);
        Ok(host)
    }

    pub async fn run(self: Rc<Self>) -> Outcome {
        self.listen().map_err(|error| Failure::new(Exit::WrongSettings, error))?;
        let mut mending = interval(MEND_INTERVAL);
        mending.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.has_ended.get() {
            let wait = self.machine().wake_at().map(|time| time.saturating_sub(self.now()));
            tokio::select! {
                () = sleep(wait.unwrap_or_default()), if wait.is_some() => self.step(self.read_logs()),
                () = self.logs.changed() => match self.read_logs() {
                    events if events.is_empty() => {}
                    events => self.step(events),
                },
                _ = mending.tick() => self.mend(),
                () = self.stepped.notified() => {}
            }
        }
        self.stop_listening();
        self.failure
            .take()
            .map_or(Ok(Exit::SUCCESS), |why| Err(Failure::new(Exit::MpsUnavailable, why)))
    }

    pub fn machine(&self) -> Ref<'_, Machine> {
        self.machine.borrow()
    }

    pub fn now(&self) -> Time {
        self.epoch.1 + self.epoch.0.elapsed()
    }

    /// The logs come first, since they tell what led up to the event.
    pub fn handle(self: &Rc<Self>, event: Event) {
        let mut events = self.read_logs();
        events.push(event);
        self.step(events);
    }

    fn step(self: &Rc<Self>, mut events: Vec<Event>) {
        loop {
            let actions = self.machine.borrow_mut().step(mem::take(&mut events), self.now());
            actions.into_iter().for_each(|action| self.carry_out(action, &mut events));
            if events.is_empty() {
                break;
            }
        }
        self.store.borrow_mut().save(self.machine().stored(), || self.root.is_ours());
        self.discard_logs();
        self.stepped.notify_one();
    }

    /// What follows at once is added to `events`.
    fn carry_out(self: &Rc<Self>, action: Action, events: &mut Vec<Event>) {
        match action {
            Action::Start { server, place } => events.push(self.start(server, &place)),
            Action::Link { server, place } => events.push(match self.root.link(server, &place) {
                Ok(()) => Event::Linked(server),
                Err(error) => Event::Failed { server, why: error.to_string() },
            }),
            Action::Unlink(place) => self.root.unlink(&place),
            Action::Check(server) => self.check(server),
            Action::Try { server, uid } => self.try_attach(server, uid),
            Action::Watch { server, pid } => self.watch(server, pid),
            Action::End(server) => self.end(server),
            Action::Follow { client, pid, started } => events.push(self.find(client, pid, started)),
            Action::Cover(client) => self.cover(client),
            Action::Examine(client) => events.extend(self.examine(client)),
            Action::Evict(client) => events.extend(self.evict(client)),
            Action::Release(client) => self.release(client),
            Action::Tell(shim, directive) => self.tell(shim, &directive),
            Action::Sample(gpus) => drop(spawn_local(self.clone().sample(gpus))),
            Action::AnnounceReady => notify::send("READY=1"),
            Action::Exit(Ok(())) => self.has_ended.set(true),
            Action::Exit(Err(why)) => {
                self.failure.replace(Some(why));
                events.push(Event::Stop);
            }
        }
    }

    async fn sample(self: Rc<Self>, gpus: Vec<Gpu>) {
        let (mut usage, mut failure) = (Vec::new(), None);
        for gpu in gpus {
            match usage::Reader::new(gpu).read().await {
                Ok(mut read) => {
                    read.users.retain(|user| !user.is_server);
                    usage.extend((!read.gpu.0.starts_with("MIG-")).then_some(read));
                }
                Err(error) => failure = Some(error),
            }
        }
        let was_failing = self.is_sampler_failing.replace(failure.is_some());
        if let (Some(error), false) = (failure, was_failing) {
            tracing::warn!(cause = error.to_string(), "cannot read the GPUs' memory");
        }
        self.handle(Event::Sampled(usage));
        self.sampled.notify_waiters();
    }

    /// Puts back whatever has been removed from the directory.
    pub fn mend(self: &Rc<Self>) {
        if self.has_ended.get() {
            return;
        }
        // Whatever keeps these from being made keeps a server from starting too, which is reported.
        if self.root.mend().is_ok() {
            let _ = self.listen();
            self.store.borrow_mut().notice_removal();
        }
        let displaced: Vec<_> = (self.machine().current_servers())
            .filter(|&(server, place)| !self.root.leads_to(server, place))
            .map(|(server, _)| Event::Displaced(server))
            .collect();
        let mut events = self.read_logs();
        events.extend(displaced);
        self.step(events);
    }
}
