//! Puts the modules' views together, for `status`, `ps`, `history` and the metrics.

use std::collections::BTreeSet;

use mps_shim_mps::gpus;
use mps_shim_protocol::share::Priority;
use mps_shim_protocol::status::daemon::{self, ControlDaemon, State};
use mps_shim_protocol::status::host::{self, Blindness, Card, Cordon, History, Listing, Tenant};

use super::facts::{ClientId, Place, ShimId, TenantName, Time, seconds};
use super::{Machine, limit_in_force};

impl Machine {
    pub fn stop_deadline(&self) -> Option<Time> {
        self.life.stop_deadline()
    }

    pub fn has_evacuation(&self) -> bool {
        self.groups.iter().any(|group| self.admission.is_evacuating(group))
    }

    /// Whether a claim inherited from the previous daemon still waits for the shim with this pid.
    pub fn awaits_shim(&self, pid: i32) -> bool {
        self.admission.awaits_shim(pid)
    }

    /// The client that a shim calls by this number, while it is attached.
    pub fn attached_as(&self, shim: ShimId, number: u64) -> Option<ClientId> {
        self.tenants.attached_as(shim, number)
    }

    /// Whether each card that is open has been read since this time.
    pub fn has_figures_since(&self, time: Time) -> bool {
        self.capacity.has_figures_since(time)
    }

    /// How many clients have left, by GPU and by kind of departure.
    pub fn departure_counts(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        let counts = self.tenants.departure_counts();
        counts.map(|(group, how, count)| (self.groups[group].uuid(), how, count))
    }

    /// Why `health` fails, apart from a stop.
    pub fn troubles(&self) -> Vec<String> {
        let served = (0..self.groups.len()).filter_map(|group| {
            let (state, _) = self.condition(group);
            let gpu = self.groups[group].uuid();
            (!state.is_healthy()).then(|| format!("the control daemon of {gpu} is {state}"))
        });
        let lost = self.capacity.unlisted().iter().map(|it| format!("GPU {} is lost", it.index));
        served.chain(lost).collect()
    }

    pub fn control_daemons(&self) -> Vec<ControlDaemon> {
        (0..self.groups.len()).map(|group| self.control_daemon(group)).collect()
    }

    fn control_daemon(&self, group: usize) -> ControlDaemon {
        let (state, detail) = self.condition(group);
        let (faults, blamed_pid) = self.blame.tally(group);
        ControlDaemon {
            gpus: self.groups[group].gpus().cloned().collect(),
            directory: self.groups[group].directory.clone(),
            pid: self.servers.control_pid(&Place::common(group)),
            state,
            detail,
            servers: self.servers.answers(group, |pid| self.tenants.command_of(pid)),
            blamed_pid,
            faults,
            evictions: self.tenants.evictions(group),
            replacements: self.servers.replacements(group),
        }
    }

    /// The group's state as a newcomer would find it, and all that there is to say about it.
    fn condition(&self, group: usize) -> (State, Option<String>) {
        let blind_spots = self.groups[group].cards[0].blind_spots();
        let has_server = self.servers.current(&Place::common(group)).is_some();
        if self.admission.is_evacuating(&self.groups[group]) && !has_server {
            let is_mig = self.groups[group].cards[0].mig.is_some();
            let doubt = blind_spots
                .filter(|_| is_mig)
                .or(self.capacity.why_evacuation_is_unconfirmed(group));
            return (State::Evacuated, doubt.filter(|_| self.capacity.is_evacuated(group)));
        }
        if let Some(breakdown) = self.capacity.breakdown(group) {
            return (breakdown.state, Some(breakdown.reason));
        }
        let (state, notes) = self.servers.condition(group, &self.rules);
        let blindness = self.blindness(group).into_iter().map(|it| it.detail);
        let notes = notes.into_iter().chain(blindness).chain(blind_spots);
        (state, notes.reduce(|all, note| format!("{all}; {note}")))
    }

    fn blindness(&self, group: usize) -> Vec<Blindness> {
        self.servers.blindness(group).into_iter().chain(self.capacity.blindness(group)).collect()
    }

    pub fn history(&self) -> History {
        History {
            faults: self.blame.faults(),
            departures: self.tenants.departures(),
            runs: self.journal.runs(),
        }
    }

    pub fn listing(&self, now: Time) -> Listing {
        let known_pids = self.tenants.known_pids();
        let mut gpus = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            gpus.extend(group.cards.iter().map(|card| self.card(index, card, &known_pids, now)));
        }
        gpus.extend(self.capacity.unlisted().iter().map(|lost| Card {
            index: lost.index,
            state: State::Lost.to_string(),
            detail: Some(lost.cause.clone()),
            ..Card::default()
        }));
        gpus.sort_by_key(|card| (card.index, card.mig_device));
        Listing { gpus, culprits: self.blame.culprits() }
    }

    fn card(&self, group: usize, card: &gpus::Card, known_pids: &BTreeSet<i32>, now: Time) -> Card {
        let (state, detail) = self.condition(group);
        let cordon = match self.admission.cordon(&self.groups[group]) {
            Some(Cordon::Evacuating) if self.capacity.is_evacuated(group) => {
                Some(Cordon::Evacuated)
            }
            cordon => cordon,
        };
        let note = self.admission.cordon_note(&self.groups[group]);
        let stopping = self.stop_deadline().map(|_| daemon::Phase::Stopping.to_string());
        let usage = self.capacity.usage(&card.uuid);
        // The figures don't say who started an MPS server. So a server counts as an outsider only
        // when we have none on the group.
        let has_server = self.servers.has_any(group);
        let outsiders = usage.iter().flat_map(|usage| &usage.users).filter(|user| {
            if user.is_server { !has_server } else { !known_pids.contains(&user.pid) }
        });
        let outsiders = outsiders.map(|user| host::Client {
            pid: user.pid,
            command: user.program.clone(),
            memory_bytes: user.bytes,
            ..host::Client::default()
        });
        let (replacing, start_failure) = self.servers.succession(&Place::common(group));
        let default_budget = self.rules.default_budget;
        Card {
            index: card.index,
            mig_device: card.mig.map(|mig| mig.device),
            uuid: card.uuid.0.clone(),
            group: self.groups[group].uuid().into(),
            model: card.name.clone(),
            driver: card.driver.clone(),
            state: cordon.map(|it| it.to_string()).or(stopping).unwrap_or(state.to_string()),
            detail,
            cordon,
            cordon_reason: note.and_then(|it| it.reason.clone()),
            cordon_age_seconds: note.map(|it| seconds(Time::from_secs(it.since), now)),
            blind: self.blindness(group),
            memory_used_bytes: usage.and_then(|usage| usage.used_bytes),
            memory_total_bytes: usage.and_then(|usage| usage.total_bytes),
            memory_reserved_bytes: self.admission.reserved_bytes(group, &self.groups),
            memory_available_bytes: self.available_bytes(group, &card.uuid, now),
            share_percent: self.admission.share_percent(group),
            waiting: self.admission.waiting(group, default_budget, now),
            memory_age_seconds: self.capacity.read_at(&card.uuid).map(|time| seconds(time, now)),
            split_seconds: self.servers.split_since(group).map(|time| seconds(time, now)),
            servers: self.servers.rows(group, |server| self.tenants.visible_clients(server)),
            replacing,
            start_failure: self.capacity.breakdown(group).map(|it| it.reason).or(start_failure),
            holds: self.tenants.holds(group),
            stuck: self.tenants.stuck_rows(group, &card.uuid, &self.rules, now),
            tenants: self.tenant_rows(group, card, now),
            outsiders: outsiders.collect(),
        }
    }

    fn tenant_rows(&self, group: usize, card: &gpus::Card, now: Time) -> Vec<Tenant> {
        let cell_of = |server| self.servers.place_of(server)?.cell;
        let daemon_limit = self.rules.limits.memory_limit_bytes();
        let ordinal = self.groups[group].gpus().position(|it| *it == card.uuid).unwrap_or(0);
        let mut rows = Vec::new();
        for row in self.tenants.rows(group, self.capacity.usage(&card.uuid), cell_of) {
            let (mut tenant, shim) = (row.tenant, row.shim);
            let name = TenantName { name: tenant.name.clone(), project: tenant.project.clone() };
            let lease = shim.and_then(|shim| self.admission.place_of(shim));
            if lease.as_ref().is_some_and(|it| it.cell.is_none())
                && tenant.priority == Priority::High
            {
                tenant.priority = Priority::Normal;
            }
            tenant.budget_bytes =
                shim.and_then(|it| self.admission.budget_of(it, self.rules.default_budget));
            tenant.wait_seconds = tenant.wait_seconds.filter(|_| !tenant.clients.is_empty());
            tenant.cell = lease.filter(|it| it.group == group).map_or(tenant.cell, |it| it.cell);
            tenant.waiting = shim.and_then(|shim| self.admission.why_waiting(shim));
            tenant.memory_limit =
                limit_in_force::describe(&tenant, &row.limits, (ordinal, &card.uuid), daemon_limit);
            tenant.faults_blamed = self.blame.faults_of(&name);
            tenant.age_seconds = seconds(row.born, now);
            rows.push(tenant);
        }
        let introduced = rows.iter().flat_map(|it| &it.clients).filter(|it| it.pid == 0).count();
        let strangers = self.servers.unseen_clients(group).saturating_sub(introduced);
        rows.extend((strangers > 0).then(|| Tenant {
            name: "(outside the daemon's pid namespace)".into(),
            clients: vec![host::Client::default(); strangers],
            ..Tenant::default()
        }));
        rows
    }
}
