use std::time::{Duration, Instant};

use mps_shim_console::exit::{Exit, Failure, Outcome};
use mps_shim_console::values::{duration, printable};
use mps_shim_protocol::host::LONGEST_REASON;
use mps_shim_protocol::operator::Order;
use mps_shim_protocol::status::host::{Card, Client, Cordon, Tenant, qualified};
use mps_shim_serve::operator::Daemon;
use mps_shim_serve::text::listed;
use tokio::time::sleep;

use super::{block_on, print};
use crate::naming::chosen_gpus;

const POLL: Duration = Duration::from_millis(50);
/// A server's start and its trial client each have a deadline within this.
const SERVER_PATIENCE: Duration = Duration::from_secs(60);
/// For a client with no shim to leave by itself, or for its shim to register with a new daemon.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Make new tenants wait; running ones run on
    Cordon {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        why: Why,
    },
    /// End a cordon or an evacuation, so that waiting tenants start
    Uncordon(Which),
    /// Cordon the GPU, stop its tenants safely and end its MPS servers; exit 0 once it is free, or else 1
    Evacuate {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        why: Why,
        /// How long to wait for the GPU to be free; the evacuation goes on afterwards [default: as long as its tenants may take to stop]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Send new tenants to a new MPS server; running tenants stay on the old one
    Replace(Which),
}

#[derive(clap::Args)]
struct Which {
    /// An index, a UUID or its beginning, several with commas, or `all`
    gpu: String,
}

#[derive(clap::Args)]
struct Why {
    /// Shown by `ps`, and in the log of each tenant that has to wait or stop
    #[arg(long, env = "MPS_SHIM_REASON", value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
}

fn reason(text: &str) -> Result<String, String> {
    match text.trim() {
        text if text.len() <= LONGEST_REASON => Ok(text.into()),
        _ => Err(format!("it is longer than {LONGEST_REASON} bytes; shorten it")),
    }
}

impl Verb {
    fn order(&self, gpu: String) -> Order {
        let reason = |why: &Why| why.reason.clone().filter(|reason| !reason.is_empty());
        match self {
            Self::Cordon { why, .. } | Self::Evacuate { why, .. } => {
                match (reason(why), matches!(self, Self::Evacuate { .. })) {
                    (Some(reason), is_evacuation) => Order::Close { gpu, is_evacuation, reason },
                    (None, true) => Order::Evacuate(gpu),
                    (None, false) => Order::Cordon(gpu),
                }
            }
            Self::Uncordon(_) => Order::Uncordon(gpu),
            Self::Replace(_) => Order::Replace(gpu),
        }
    }
}

pub fn run(Args { verb, daemon }: Args) -> Outcome {
    block_on(async {
        let (Verb::Cordon { which, .. }
        | Verb::Uncordon(which)
        | Verb::Evacuate { which, .. }
        | Verb::Replace(which)) = &verb;
        // One GPU's trouble must not leave the others without their order.
        let (mut ordered, mut failures) = (Vec::new(), Vec::new());
        for card in chosen_gpus(daemon.list().await?.gpus, &which.gpu)? {
            match give_order(&daemon, &card, &verb).await {
                Ok(()) => ordered.push(card),
                Err(failure) => failures.push(about(&card, failure)),
            }
        }
        let (began, mut all_done) = (Instant::now(), true);
        for card in &ordered {
            let is_done = match verb {
                Verb::Cordon { .. } => say(card, "is cordoned").map(|()| true),
                Verb::Uncordon(_) => open(&daemon, card).await,
                Verb::Evacuate { timeout, .. } => evacuate(&daemon, card, began, timeout).await,
                Verb::Replace(_) => replace(&daemon, card).await,
            };
            match is_done {
                Ok(is_done) => all_done &= is_done,
                Err(failure) => failures.push(about(card, failure)),
            }
        }
        let reported = failures.into_iter().map(Failure::report).reduce(|first, _| first);
        Ok(reported.unwrap_or(if all_done { Exit::SUCCESS } else { Exit::NEGATIVE }))
    })
}

async fn give_order(daemon: &Daemon, card: &Card, verb: &Verb) -> Result<(), Failure> {
    if card.uuid.is_empty() {
        let message = "it has been lost since before the daemon's start, so its UUID is unknown; \
            give the order again once `mps-shim ps` shows one";
        return Err(Failure::new(Exit::WrongSettings, message));
    }
    daemon.order(verb.order(card.uuid.clone())).await
}

fn about(card: &Card, failure: Failure) -> Failure {
    Failure::new(failure.exit, format!("GPU {}: {}", card.alias(), failure.message))
}

fn say(card: &Card, words: &str) -> Result<(), Failure> {
    print(&format!("GPU {} {}\n", card.alias(), printable(words))).map(drop)
}

async fn list_again(daemon: &Daemon, card: &Card) -> Result<Card, Failure> {
    let gone = || Failure::new(Exit::MpsUnavailable, "the daemon no longer serves that GPU");
    daemon.list().await?.gpus.into_iter().find(|it| it.uuid == card.uuid).ok_or_else(gone)
}

fn current_server(card: &Card) -> Option<u32> {
    card.servers.iter().find(|it| it.current && it.cell.is_none()).map(|server| server.id)
}

/// Waits for a current server other than `old`, and says why if none comes.
async fn has_server(daemon: &Daemon, card: &Card, old: Option<u32>) -> Result<bool, Failure> {
    let began = Instant::now();
    loop {
        let card = list_again(daemon, card).await?;
        let is_broken = card.is_broken();
        // An older reading may be from before the operator reset the card.
        let is_fresh =
            card.memory_age_seconds.is_none_or(|age| age <= began.elapsed().as_secs_f64());
        if is_broken && (is_fresh || began.elapsed() > SERVER_PATIENCE) {
            let why = card.detail.as_deref().unwrap_or_default();
            return say(&card, &format!("takes no tenants: {why}")).map(|()| false);
        }
        if !is_broken && current_server(&card).is_some_and(|current| Some(current) != old) {
            return Ok(true);
        }
        let late = (began.elapsed() > SERVER_PATIENCE).then(|| "see the daemon's log".into());
        if let Some(why) = card.start_failure.clone().filter(|_| !card.replacing).or(late) {
            return say(&card, &format!("has no new server: {why}")).map(|()| false);
        }
        sleep(POLL).await;
    }
}

async fn open(daemon: &Daemon, card: &Card) -> Result<bool, Failure> {
    let is_open = has_server(daemon, card, None).await?;
    is_open.then(|| say(card, "admits tenants")).transpose().map(|_| is_open)
}

async fn replace(daemon: &Daemon, card: &Card) -> Result<bool, Failure> {
    let is_replaced = has_server(daemon, card, current_server(card)).await?;
    let done = || say(card, "has a new server; the old one ends after its last client");
    is_replaced.then(done).transpose().map(|_| is_replaced)
}

async fn evacuate(
    daemon: &Daemon,
    card: &Card,
    began: Instant,
    timeout: Option<Duration>,
) -> Result<bool, Failure> {
    let longest = card.tenants.iter().filter_map(|it| it.stop_timeout_seconds).fold(0.0, f64::max);
    let longest = Duration::try_from_secs_f64(longest).unwrap_or_default();
    let (mut said, mut last_progress) = (None, Instant::now());
    loop {
        let card = list_again(daemon, card).await?;
        match (card.cordon, &card.detail) {
            (Some(Cordon::Evacuated), None) => return say(&card, "is free").map(|()| true),
            (Some(Cordon::Evacuated), Some(doubt)) => {
                return say(&card, &format!("may not be free: {doubt}")).map(|()| false);
            }
            (Some(Cordon::Evacuating), _) => {}
            _ => return say(&card, "has been uncordoned").map(|()| false),
        }
        let left = card.tenants.iter().filter(|tenant| tenant.waiting.is_none());
        let outsiders = card
            .outsiders
            .iter()
            .map(|it| format!("{}, outside the daemon's servers", process(it)));
        let list = listed(left.clone().map(tenant).chain(outsiders));
        if list != said {
            list.iter().try_for_each(|list| say(&card, &format!("still has {list}")))?;
            said = list;
        }
        if said.is_none() || left.clone().any(|tenant| tenant.shim) {
            last_progress = Instant::now();
        }
        let needs_the_operator = timeout.is_none() && last_progress.elapsed() > STRAGGLER_PATIENCE;
        if needs_the_operator
            || began.elapsed() >= timeout.unwrap_or(longest.saturating_add(SERVER_PATIENCE))
        {
            let advice =
                "is not free; it stays cordoned, and its servers end after their last client";
            return say(&card, advice).map(|()| false);
        }
        sleep(POLL).await;
    }
}

fn tenant(tenant: &Tenant) -> String {
    let name = qualified(&tenant.name, tenant.project.as_deref());
    match listed(tenant.clients.iter().map(process)).filter(|_| !tenant.shim) {
        Some(clients) => format!("{name} (no shim, so stop it yourself: {clients})"),
        None => format!("{name} (stopping)"),
    }
}

fn process(client: &Client) -> String {
    format!("pid {} {}", client.pid, client.command)
}
