//! Tells the machine what happens, and carries out what it decides. All of it runs on one thread.

mod adoption;
mod cards;
mod clients;
mod directory;
mod identity;
mod keepers;
mod listeners;
mod orders;
pub mod orphans;
mod servers;
mod shims;
mod store;
mod trial;
mod watch;

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_linux::process::Process;
use mps_shim_mps::gpus::Card;
use mps_shim_mps::usage::Reader;
use mps_shim_protocol::Gpu;
use mps_shim_serve::notify;
use tokio::sync::Notify;
use tokio::time::sleep;

use self::clients::Followed;
use self::directory::{Error, Root, wrong_settings};
use self::listeners::{Callers, Listener};
use self::servers::Running;
use self::shims::Link;
use self::store::Store;
use self::watch::{Change, Watch};
use crate::machine::{
    Action, ClientId, Event, Machine, ServerId, ShimId, Stored, StoredHistory, Time,
};
use crate::options::Rules;

/// How often the directory is repaired, to catch changes that inotify does not report.
const REPAIR_INTERVAL: Duration = Duration::from_secs(1);
/// How long a repair waits after inotify reports a change. This lets an `rm -r` finish, and keeps a
/// tenant that makes constant changes from occupying the daemon.
const REPAIR_DELAY: Duration = Duration::from_millis(10);
/// The least time between two writes of the history. A SIGKILL loses what came since the last.
const HISTORY_INTERVAL: Duration = Duration::from_millis(900);
/// How often a server's log is read if inotify cannot watch it.
const LOG_POLL: Duration = Duration::from_millis(20);

pub struct Host {
    pub rules: Rules,
    machine: RefCell<Machine>,
    root: Root,
    store: RefCell<Store<Stored>>,
    history_store: RefCell<Store<StoredHistory>>,
    servers: RefCell<BTreeMap<ServerId, Running>>,
    clients: RefCell<BTreeMap<ClientId, Followed>>,
    keepers: RefCell<BTreeMap<ClientId, Rc<Process>>>,
    shims: RefCell<BTreeMap<ShimId, Link>>,
    readers: RefCell<BTreeMap<Gpu, Reader>>,
    listeners: RefCell<BTreeMap<Callers, Listener>>,
    watch: Watch,
    connections_accepted: Cell<u64>,
    /// When the daemon started, on the monotonic clock and since the Unix epoch.
    epoch: (Instant, Time),
    stepped: Notify,
    card_read: Notify,
    /// What the last repair of the directory could not do. Each is logged when it is new.
    directory_troubles: RefCell<BTreeSet<String>>,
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
        let root = Root::claim(path, &groups)?;
        root.check_for_foreign_daemons(&groups.concat()).await.map_err(wrong_settings)?;
        let Stored { ledger, servers, claims } = Store::load(&root);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // Server ids start at random, so that they are unlikely to clash with those of another
        // daemon if the directory is deleted and then reused.
        let first_server = 100_000 + (RandomState::new().hash_one(()) % 800_000) as u32;
        let host = Rc::new(Self {
            rules,
            machine: Machine::new(rules, ledger, Store::load(&root), first_server, now).into(),
            root,
            store: RefCell::default(),
            history_store: RefCell::default(),
            servers: RefCell::default(),
            clients: RefCell::default(),
            keepers: RefCell::default(),
            shims: RefCell::default(),
            readers: RefCell::default(),
            listeners: RefCell::default(),
            watch: Watch::new(),
            connections_accepted: Cell::default(),
            epoch: (Instant::now(), now),
            stepped: Notify::new(),
            card_read: Notify::new(),
            directory_troubles: RefCell::default(),
            failure: RefCell::default(),
            has_ended: Cell::default(),
        });
        let (adopted, cleared) = host.serve_groups(groups, servers);
        cleared.map_err(wrong_settings)?;
        host.step(
            adopted.into_iter().chain([Event::Inherited(claims)]).chain(host.read_logs()).collect(),
        );
        Ok(host)
    }

    pub async fn run(self: Rc<Self>) -> Outcome {
        self.listen_for_operators().map_err(wrong_settings)?;
        let (mut repair_at, mut history_saved) = (Time::ZERO, Time::ZERO);
        while !self.has_ended.get() {
            if self.now() >= repair_at {
                self.repair_directory();
                if self.now() >= history_saved + HISTORY_INTERVAL {
                    self.save_history();
                    history_saved = self.now();
                }
                repair_at = self.now() + REPAIR_INTERVAL;
                continue;
            }
            let until = |time: Time| sleep(time.saturating_sub(self.now()));
            let wake_at = self.machine().wake_at();
            tokio::select! {
                () = until(wake_at.unwrap_or_default()), if wake_at.is_some() => self.step(self.read_logs()),
                () = until(repair_at) => {}
                () = self.stepped.notified() => {}
                () = sleep(LOG_POLL), if self.has_unwatched_log() => self.process_logs(),
                change = self.watch.changed() => {
                    self.process_logs();
                    if change? == Change::Directory {
                        repair_at = repair_at.min(self.now() + REPAIR_DELAY);
                    }
                }
            }
        }
        self.stop_listening();
        self.save_history();
        let failure = self.failure.take().map(|why| Failure::new(Exit::MpsUnavailable, why));
        failure.map_or(Ok(Exit::SUCCESS), Err)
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

    fn process_logs(self: &Rc<Self>) {
        let events = self.read_logs();
        if !events.is_empty() {
            self.step(events);
        }
    }

    fn step(self: &Rc<Self>, mut events: Vec<Event>) {
        loop {
            let actions = self.machine.borrow_mut().step(mem::take(&mut events), self.now());
            // A reservation or a place in the queue is saved before its tenant is told of it, so
            // that a crash cannot lose it.
            if actions.iter().any(Action::answers_a_request) {
                self.save();
            }
            actions.into_iter().for_each(|action| self.carry_out(action, &mut events));
            if events.is_empty() {
                break;
            }
        }
        self.save();
        self.discard_logs();
        self.stepped.notify_one();
    }

    fn save(&self) {
        let (machine, mut store) = (self.machine(), self.store.borrow_mut());
        let stored = machine.stored();
        if store.written().is_none_or(|written| written.ledger != stored.ledger) {
            for group in 0..self.root.group_count() {
                self.root.set_orders(group, &machine.standing_orders(group));
            }
            // The next repair tries again, and reports a failure.
            let _ = self.root.post_orders();
        }
        store.save(stored, &self.root);
    }

    fn save_history(&self) {
        let mut store = self.history_store.borrow_mut();
        store.notice_removal(&self.root);
        store.save(self.machine().stored_history(), &self.root);
    }

    /// Any immediate result of the action is added to `events`.
    fn carry_out(self: &Rc<Self>, action: Action, events: &mut Vec<Event>) {
        match action {
            Action::Start { server, place } => self.start(server, &place, events),
            Action::Link { server, place } => events.push(match self.root.link(server, &place) {
                Ok(()) => Event::Linked(server),
                Err(error) => Event::Failed { server, why: error.to_string() },
            }),
            Action::Unlink(place) => self.root.unlink(&place),
            Action::SetLimits(server) => self.set_limits(server),
            Action::Check(server) => self.check(server),
            Action::Try { server, uid } => self.try_attach(server, uid),
            Action::Watch { server, pid } => self.watch_mps_server(server, pid),
            Action::End(server) => self.end(server),
            Action::Follow { client, pid, started } => {
                events.push(self.identify(client, pid, started))
            }
            Action::CopyUvmDescriptors(client) => self.copy_uvm_descriptors(client),
            Action::Examine(client) => events.extend(self.examine(client)),
            Action::Evict(client) => events.extend(self.evict(client)),
            Action::StartKeeper { client, servers } => {
                events.extend(self.start_keeper(client, &servers))
            }
            Action::FollowKeeper { client, keeper } => {
                events.extend(self.follow_keeper(client, keeper))
            }
            Action::Release(client) => self.release(client),
            Action::Tell(shim, directive) => self.tell(shim, &directive),
            Action::FollowShim { pid, started } => self.follow_shim(pid, started),
            Action::ReadCard(gpu) => self.read_card(gpu),
            Action::CloseCard(gpu) => self.close_card(gpu),
            Action::AnnounceReady => notify::send("READY=1"),
            Action::Exit(Ok(())) => self.has_ended.set(true),
            Action::Exit(Err(why)) => {
                self.failure.replace(Some(why));
                events.push(Event::Stop);
            }
        }
    }

    /// Puts back whatever has been removed or replaced. One GPU's trouble stops no other's repair.
    fn repair_directory(self: &Rc<Self>) {
        let mut results = vec![self.root.reclaim().map_err(|error| error.to_string())];
        if results[0].is_ok() {
            let common = [self.root.repair_aliases(), self.listen_for_operators()];
            results.extend(common.map(|result| result.map_err(|error| error.to_string())));
            results.extend((0..self.root.group_count()).map(|group| self.repair_group(group)));
            self.store.borrow_mut().notice_removal(&self.root);
        }
        let troubles: BTreeSet<_> = results.into_iter().filter_map(Result::err).collect();
        for cause in troubles.difference(&self.directory_troubles.replace(troubles.clone())) {
            tracing::warn!(cause, "cannot repair the directory, and will try again");
        }
        let mut events = self.read_logs();
        events.extend(self.root.displaced_servers().into_iter().map(Event::Displaced));
        self.step(events);
    }

    fn repair_group(self: &Rc<Self>, group: usize) -> Result<(), String> {
        let (repaired, listening) = (self.root.repair_pipes(group), self.listen_for_shims(group));
        let directories = listening.and(repaired).map_err(|error: Error| error.to_string())?;
        let mut watched = directories.iter().map(|it| self.watch.add_directory(&it.path()));
        watched.try_for_each(|result| result).map_err(|errno| {
            let (path, cause) = (self.root.pipes_path(group), errno.desc());
            format!("cannot watch {path:?} ({cause}), so it is looked at once a second")
        })
    }
}
