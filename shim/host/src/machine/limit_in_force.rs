//! Which of the memory limits on a tenant's processes is the one that binds, for `ps`.

use mps_shim_preflight::memory_limit::on_gpu;
use mps_shim_protocol::Gpu;
use mps_shim_protocol::host::ClientLimit;
use mps_shim_protocol::status::host::Tenant;

/// `tenant.memory_limit` is what its shim was started with. That stands in for a client that has not
/// told its own. `ordinal` is the GPU's position in its group.
pub fn describe(
    tenant: &Tenant,
    of_clients: &[Option<ClientLimit>],
    (ordinal, gpu): (usize, &Gpu),
    of_daemon: Option<u64>,
) -> Option<String> {
    let bytes = |text: &Option<String>, ordinal| on_gpu(text.as_ref()?, ordinal, Some(gpu));
    let of_shim = bytes(&tenant.memory_limit, ordinal);
    let in_force = |told: &Option<ClientLimit>| {
        let own = match told {
            Some(it) => {
                [bytes(&it.text, it.gpus.iter().position(|it| it == gpu).unwrap_or(ordinal)), None]
            }
            None => [of_shim, tenant.budget_bytes],
        };
        let at_attach = told.as_ref().and_then(|it| it.daemon_limit);
        own.into_iter().chain([at_attach.map_or(of_daemon, |it| it.bytes)]).flatten().min()
    };
    let clients = if of_clients.is_empty() { &[None] } else { of_clients };
    let mut limits: Vec<_> = clients.iter().map(in_force).collect();
    limits.sort();
    limits.dedup();
    match limits[..] {
        [None] => None,
        [only] if only == of_shim => tenant.memory_limit.clone(),
        _ => {
            let text =
                |it: &Option<u64>| it.map_or("none".into(), |bytes| format!("{}M", bytes >> 20));
            Some(limits.iter().map(text).collect::<Vec<_>>().join("/"))
        }
    }
}
