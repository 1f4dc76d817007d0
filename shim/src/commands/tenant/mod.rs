mod stop;

use mps_shim_console::exit::{Exit, Outcome};
use mps_shim_protocol::operator::Order;
use mps_shim_protocol::status::host::qualified;
use mps_shim_serve::operator::Daemon;

use super::{block_on, print};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Stop a tenant safely through its shim, and wait until it has ended
    Stop {
        /// As `ps` shows it, or else its container's or allocation's id
        name: String,
    },
    /// From its next start, give a tenant an MPS server of its own, so that its faults reach nobody else
    Isolate {
        /// As `ps` shows it; a service's name without its project means that service in every project
        name: String,
    },
    /// From its next start, put a tenant back with the others, and forget the faults that it caused
    Release {
        /// As `ps` shows it; a service's name without its project means that service in every project
        name: String,
    },
}

pub fn run(Args { verb, daemon }: Args) -> Outcome {
    block_on(async {
        match verb {
            Verb::Stop { name } => return stop::run(&daemon, &name).await,
            Verb::Isolate { name } => {
                let (name, listing) = (name.trim(), daemon.list().await?);
                let is_named = |bare: &String, project: &Option<String>| {
                    bare == name || qualified(bare, project.as_deref()) == name
                };
                let mut running = listing.gpus.iter().flat_map(|gpu| &gpu.tenants);
                let is_culprit = listing.culprits.iter().any(|it| is_named(&it.name, &it.project));
                let caveat = match running.find(|it| is_named(&it.name, &it.project)) {
                    Some(tenant) if !tenant.shim => ", once it runs under a shim of this release",
                    None if !is_culprit => "; no tenant has that name now",
                    _ => "",
                };
                daemon.order(Order::Isolate(name.into())).await?;
                print(&format!("{name:?} gets a cell of its own from its next start{caveat}\n"))?
            }
            Verb::Release { name } => {
                daemon.order(Order::Release(name.clone())).await?;
                print(&format!("{:?} joins the others from its next start\n", name.trim()))?
            }
        };
        Ok(Exit::SUCCESS)
    })
}
