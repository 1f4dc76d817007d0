//! Reads the cards, and begins to serve each group of them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use mps_shim_mps::gpus::{self, Card, LostCard};
use mps_shim_mps::usage::Reader;
use mps_shim_protocol::Gpu;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::directory::Error;
use super::{Host, adoption};
use crate::machine::{Event, Group, ServerId, StoredServer};

/// How often the daemon looks for cards that were already lost when it started.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);

impl Host {
    /// Registers the groups, and adopts their running servers. Returns events that the machine must
    /// get in its very next step.
    pub(super) fn serve_groups(
        self: &Rc<Self>,
        groups: Vec<Vec<Card>>,
        mut stored: BTreeMap<ServerId, StoredServer>,
    ) -> (Vec<Event>, Result<(), Error>) {
        let first = self.root.group_count();
        self.root.add_groups(groups.clone());
        for (index, cards) in (first..).zip(groups) {
            let group = Group { cards, directory: self.root.pipes_path(index) };
            self.machine.borrow_mut().add_group(group);
            self.root.set_orders(index, &self.machine().standing_orders(index));
        }
        let (running, mut events) = (adoption::running(&self.root), Vec::new());
        let ids = running.keys().chain(self.servers.borrow().keys()).copied().collect();
        for (id, found) in running {
            let server = adoption::describe(&self.root, id, &found, stored.remove(&id));
            if let Some(server) = server.filter(|server| server.place.group >= first) {
                events.extend(self.adopt(server, found.daemon));
            }
        }
        (events, self.root.clear_leftovers(&ids))
    }

    /// Serves these cards once the driver lists them again. `wanted` has the values of `--gpu`.
    pub async fn await_lost_cards(self: Rc<Self>, mut lost: Vec<LostCard>, wanted: Vec<String>) {
        self.handle(Event::CardsUnlisted(lost.clone()));
        while !lost.is_empty() {
            sleep(SEARCH_INTERVAL).await;
            // A listing opens every card, which would make the reset of an evacuated one fail.
            if self.machine().has_evacuation() {
                continue;
            }
            let inventory = gpus::inventory().await;
            let Ok((mut groups, still_lost)) = inventory.and_then(|it| gpus::groups(&it, &wanted))
            else {
                continue;
            };
            let served = self.root.cards();
            groups.retain(|group| {
                served.iter().all(|it| group.iter().all(|new| new.uuid != it.uuid))
            });
            lost = still_lost;
            lost.retain(|card| served.iter().all(|it| it.index != card.index));
            let mut events = vec![Event::CardsUnlisted(lost.clone())];
            if !groups.is_empty() {
                // An error in clearing leftovers also makes the directory's repair fail, which
                // reports it.
                events.extend(self.serve_groups(groups, BTreeMap::new()).0);
            }
            events.extend(self.read_logs());
            self.step(events);
            self.repair_directory();
        }
    }

    /// The machine has at most one request open for each card, so the task can take the card's
    /// reader out of the map.
    fn with_reader(
        self: &Rc<Self>,
        gpu: Gpu,
        task: impl AsyncFnOnce(&mut Reader, Gpu) -> Event + 'static,
    ) {
        let (host, reader) = (self.clone(), self.readers.borrow_mut().remove(&gpu));
        let mut reader = reader.unwrap_or_else(|| Reader::new(gpu.clone()));
        spawn_local(async move {
            let event = task(&mut reader, gpu.clone()).await;
            host.readers.borrow_mut().insert(gpu, reader);
            host.handle(event);
            host.card_read.notify_waiters();
        });
    }

    pub(super) fn read_card(self: &Rc<Self>, gpu: Gpu) {
        self.with_reader(gpu, async |reader, gpu| Event::CardRead {
            gpu,
            usage: reader.read().await,
        });
    }

    pub(super) fn close_card(self: &Rc<Self>, gpu: Gpu) {
        self.with_reader(gpu, async |reader, gpu| {
            let is_closed = reader.close().await;
            Event::CardClosed { gpu, is_closed }
        });
    }
}
